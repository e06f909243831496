"""`fsz cache`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from fsz.cli.output import AsJson, console, line, print_json, table
from fsz.runtime.files import cache_root
from fsz.runtime.housekeeping import SECTIONS, cache_usage, clear_cache


def cache(
    clear: Annotated[
        list[str] | None, typer.Option(help=f"Free all, or one of: {', '.join(SECTIONS)}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the cache holds, and free space. Runs and your own files are never touched."""
    if clear:
        clear_cache(SECTIONS if "all" in clear else clear)
    usage = cache_usage()
    if as_json:
        print_json({"path": str(cache_root()), **usage})
        return
    line(cache_root(), "bold")
    rows = ((name, of["files"], decimal(of["bytes"])) for name, of in usage.items())
    console.print(table(("Section", "Files", "Size"), rows))
