"""Gives commands the options of `RunOptions`, so that each is declared once."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import typer

from fsz.request import RunOptions, flag

Command = TypeVar("Command", bound=Callable[..., None])


def with_run_options(*names: str) -> Callable[[Command], Command]:
    """Replace a command's `**options` by these options, or by all that it lacks."""

    def decorate(command: Command) -> Command:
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
    from fsz.options import parse_assignments

    given = {name: value for name, value in options.items() if value not in (None, [])}
    return given | {"set": parse_assignments(given["set"])} if "set" in given else given
