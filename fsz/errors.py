"""The errors that fsz reports without a traceback, and helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple


class FszError(Exception):
    """A failure with a known cause, such as a diverged run or a full disk."""

    exit_status = 1


class Remedy(NamedTuple):
    """A change to a run's options. The planner tries it, and shows it only if it works."""

    changes: dict[str, Any]
    """By the options' Python names. None leaves one out, and `set` adds to the run's own."""
    purpose: str = ""
    """Ends the sentence, as in "to test on all classes"."""

    def __str__(self) -> str:
        given, dropped = [], []
        for name, value in self.changes.items():
            if value is None:
                dropped.append(flag(name))
            elif name == "set":
                given += [f"--set {key}={str(each).lower()}" for key, each in value.items()]
            else:
                given.append(flag(name) if value is True else f"{flag(name)} {value}")
        steps = [f"pass {' '.join(given)}"] if given else []
        steps += [f"leave out {', '.join(dropped)}"] if dropped else []
        return " and ".join(steps) + (f", {self.purpose}" if self.purpose else "")


class InputError(FszError, ValueError):
    """Bad input. The message names the cause, and it or else `remedies` say what to do."""

    exit_status = 2

    def __init__(self, message: str, remedies: Iterable[Remedy] = (), otherwise: str = "") -> None:
        """`otherwise` is the advice where no remedy works."""
        super().__init__(message)
        self.remedies, self.otherwise = list(remedies), otherwise

    def __str__(self) -> str:
        advice = f"Instead, {'; or '.join(map(str, self.remedies))}." if self.remedies else ""
        return f"{self.args[0]} {advice or self.otherwise}".rstrip()


class BrokenPluginError(InputError):
    """A part exists, but its code does not load."""


def flag(name: str) -> str:
    """An option as the command line spells it."""
    return "--plugin" if name == "plugins" else "--" + name.replace("_", "-")


def listed(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the closest one as a suggestion."""
    names = sorted(known)
    close = get_close_matches(name.lower(), names, n=1)
    suggestion = f" Did you mean '{close[0]}'?" if close else ""
    choices = f"Choose from: {listed(names, 30)}." if names else "There are none."
    return InputError(f"Unknown {what} '{name}'.{suggestion} {choices}")


def require_within(name: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not value >= least:
        raise InputError(f"{name} must be at least {least:,}, not {value}.")
    if value is not None and value > most:
        raise InputError(f"{name} must be at most {most:,}, not {value:,}.")


def encodable(text: str) -> str:
    """A file name's stray bytes become escapes, so that UTF-8 can hold it."""
    return text.encode(errors="backslashreplace").decode()
