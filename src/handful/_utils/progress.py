"""Progress bars on standard error."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_is_enabled: ContextVar[bool] = ContextVar("progress_shown", default=False)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    token = _is_enabled.set(enabled)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def track_progress(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    """Yield `items`, with a bar if progress is on."""
    if not _is_enabled.get():
        yield from items
        return
    random_state = random.getstate()  # Importing rich advances it.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    random.setstate(random_state)
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield from items
        return
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        # Results for the same terminal scroll above the bar; piped results are not redirected.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar:
        yield from bar.track(items, total=total, description=description)
