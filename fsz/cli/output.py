"""Prints to the terminal. Users' text is never read as markup."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fsz.progress import plain

console = Console(markup=False, highlight=False, emoji=False)
errors = Console(stderr=True, markup=False, highlight=False, emoji=False)

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON value.", rich_help_panel="Output")
]


def line(text: object, style: str | None = None) -> None:
    console.print(plain(text), style=style, soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        built.add_column(Text(plain(title)), overflow="fold")
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row))
    return built


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def stdout_kept_clean() -> AbstractContextManager[Any]:
    """Whatever a plugin prints goes to stderr, so that --json stays JSON."""
    return redirect_stdout(sys.stderr)


def speaks() -> bool:
    """Under torchrun, the first process speaks for all."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ
