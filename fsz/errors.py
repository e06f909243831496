"""The errors that fsz reports without a traceback, and helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches


class FszError(Exception):
    """A failure with a known cause, such as a diverged run or a full disk."""

    exit_status = 1


class InputError(FszError, ValueError):
    """Bad input. The message names the cause and the remedy."""

    exit_status = 2


class BrokenPluginError(InputError):
    """A part exists, but its code does not load."""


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
