"""Gives commands the options of `RunOptions`, so that each is declared once."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fsz.errors import InputError, flag
from fsz.settings.request import Interval, RunOptions

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output even if fsz did not write it.")
]
Baseline = Annotated[str | None, typer.Option(help="The method to pair the others with.")]
Title = Annotated[str | None, typer.Option(help="The report's title.")]
IntervalOption = Annotated[
    Interval,
    typer.Option(
        help="What ± covers. cautious also counts the images where they are few.",
        rich_help_panel="Output",
    ),
]


def in_panel(panel: str, help: str) -> Any:
    return typer.Option(help=help, rich_help_panel=panel)


Datasets = Annotated[list[str] | None, in_panel("Data", "A name or a path. Repeat for each.")]
Ways = Annotated[str | None, in_panel("Episodes", "Such as 5,20,50.")]
Shots = Annotated[str | None, in_panel("Episodes", "Such as 1,5.")]
Ray = Annotated[
    str | None, in_panel("Training", "Run on this Ray cluster, or alone on a local one.")
]
GpuShare = Annotated[float, in_panel("Training", "Of a GPU, for each Ray task.")]


class Command(TyperCommand):
    """Refuses an option that is given twice, where the first value would silently be lost."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1:
                raise InputError(f"{option.opts[0]} is given twice, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


def with_run_options[F: Callable[..., None]](
    *names: str, first: str = "", hidden: tuple[str, ...] = ()
) -> Callable[[F], F]:
    """Replace a command's `**options` by these options, or by all that it lacks.

    The help starts with the panel of its own option `first`. `hidden` ones are only refused.
    """

    def decorate(command: F) -> F:
        own = dict(inspect.signature(command).parameters)
        del own["options"]
        parameters = [own.pop(first)] if first else []
        for option in fields(RunOptions):
            if option.name in own:
                parameters.append(own.pop(option.name))
            elif option.name in names or not names:
                about = option.metadata
                spec = typer.Option(
                    flag(option.name),
                    help=about["help"],
                    rich_help_panel=about["panel"],
                    hidden=option.name in hidden,
                )
                kind = about["typed_as"] or option.type
                annotation = Annotated[kind, spec]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(
                        option.name,
                        inspect.Parameter.KEYWORD_ONLY,
                        default=option.default,
                        annotation=annotation,
                    )
                )
        keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in (*parameters, *own.values())]
        command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in keywords}
        return command

    return decorate


def for_api(options: dict[str, Any]) -> dict[str, Any]:
    """Options as the Python API takes them."""
    from fsz.settings.options import parse_assignments

    given = {name: value for name, value in options.items() if value not in (None, [])}
    return given | {"set": parse_assignments(given["set"])} if "set" in given else given


def for_a_grid(options: dict[str, Any], context: typer.Context) -> dict[str, Any]:
    """Each axis as a list. Only what was typed, so that a grid's file keeps the rest."""
    sources = {name: context.get_parameter_source(name) for name in options}
    typed = for_api(
        {n: v for n, v in options.items() if getattr(sources[n], "name", "") != "DEFAULT"}
    )
    for name in typed.keys() & {"ways", "shots"}:
        typed[name] = typed[name].split(",")
    for name in typed.keys() & {"dataset", "train_dataset"}:
        typed[f"{name}s"] = [each for text in typed.pop(name) for each in _datasets_in(text)]
    return typed


def _datasets_in(text: str) -> list[str]:
    """Commas separate them, but for those of a path that exists."""
    return [text] if Path(text).expanduser().exists() else [t.strip() for t in text.split(",")]
