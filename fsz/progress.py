"""Progress bars on stderr, which appear only inside `showing()`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Advance = Callable[..., None]

_SECONDS_BETWEEN_LOG_LINES = 20
_bars: ContextVar[Progress | None] = ContextVar("bars", default=None)
_said: WeakKeyDictionary[Progress, set[str]] = WeakKeyDictionary()


def plain(text: object) -> str:
    """Text without the control characters that would drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def new_bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        transient=True,
        redirect_stdout=False,
    )


@contextmanager
def reporting_to(bars: Progress) -> Iterator[None]:
    token = _bars.set(bars)
    try:
        yield
    finally:
        _bars.reset(token)


@contextmanager
def showing(enabled: bool = True) -> Iterator[None]:
    if not enabled or _bars.get():
        yield
        return
    bars = new_bars()
    bars.disable = not (bars.console.is_terminal or bars.console.is_jupyter)
    with bars, reporting_to(bars):
        yield


def say(message: str) -> None:
    """Once for a command, however many runs it has."""
    bars = _bars.get()
    if bars and message not in _said.setdefault(bars, set()):
        _said[bars].add(message)
        bars.console.print(plain(message), style="dim", soft_wrap=True)


@contextmanager
def track(title: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(count, status="")`. Without a terminal, long jobs log a line at intervals."""
    bars = _bars.get()
    if bars is None:
        yield lambda count, status="": None
        return
    task = bars.add_task(plain(title), total=total, completed=done, status="")
    logs, logged = not bars.console.is_terminal, time.monotonic()

    def advance(count: int, status: str = "") -> None:
        nonlocal done, logged
        done += count
        bars.update(task, completed=done, status=status)
        if logs and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            say(f"{title} {done}{f'/{total}' if total else ''} {status}")

    try:
        yield advance
    finally:
        bars.remove_task(task)
