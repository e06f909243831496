"""Gives commands the options of `RunOptions`, so that each is declared once."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fsz.errors import InputError
from fsz.settings.request import RunOptions, flag

Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the output even if fsz did not write it.")
]


class Command(TyperCommand):
    """Refuses an option that is given twice, where the first value would silently be lost."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            takes_one = not (option.multiple or getattr(option, "is_flag", False))
            if takes_one and given.count(option) > 1:
                raise InputError(f"{option.opts[0]} is given twice, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


def with_run_options[F: Callable[..., None]](*names: str) -> Callable[[F], F]:
    """Replace a command's `**options` by these options, or by all that it lacks."""

    def decorate(command: F) -> F:
        own = dict(inspect.signature(command).parameters)
        del own["options"]
        parameters = []
        for option in fields(RunOptions):
            if option.name in own:
                parameters.append(own.pop(option.name))
            elif option.name in names or not names:
                about = option.metadata
                spec = typer.Option(
                    flag(option.name), help=about["help"], rich_help_panel=about["panel"]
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
