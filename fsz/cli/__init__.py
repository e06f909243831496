"""The command line: a thin layer over the Python API, which it imports only when needed."""

import sys
from itertools import pairwise

import typer

from fsz.cli import (
    cache,
    comparing,
    data,
    fitting,
    listing,
    plugin,
    predicting,
    reporting,
    running,
    tuning,
)
from fsz.cli.options import Command
from fsz.cli.output import errors
from fsz.errors import FszError
from fsz.progress import plain
from fsz.runtime.threads import share_cores

app = typer.Typer(
    help="Classify photos from a few examples, and train, evaluate and compare the methods.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=Command)(fitting.fit)
app.command(cls=Command)(predicting.predict)
app.command(cls=Command)(predicting.export)
app.command(cls=Command)(running.run)
app.command(cls=Command)(tuning.tune)
app.command(cls=Command)(comparing.compare)
app.command(cls=Command)(reporting.report)
app.command("list", cls=Command)(listing.list_entries)
app.command(cls=Command)(cache.cache)
app.add_typer(data.app, name="data")
app.add_typer(plugin.app, name="plugin")


def _with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no options whose value may be left out."""
    return [
        "--ray=local" if word == "--ray" and (after[:1] == "-" or after.endswith(".toml")) else word
        for word, after in pairwise([*arguments, "-"])
    ]


def main() -> None:
    share_cores()
    try:
        app(_with_ray_address(sys.argv[1:]), prog_name="fsz")
    except (FszError, OSError) as error:
        errors.print("Error:", style="bold red", end=" ")
        errors.print(plain(error), soft_wrap=True)
        sys.exit(getattr(error, "exit_status", 1))
