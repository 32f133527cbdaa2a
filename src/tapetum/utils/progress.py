"""How far a command has come through its rows, on stderr."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINE_SECONDS = 10


@contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts rows as done. A terminal gets a bar, and anything else a line now and then."""
    if (console := Console(stderr=True)).is_terminal:
        columns = TextColumn(doing), MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn()
        with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False, transient=True) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda rows: bar.advance(task, rows)
        return
    done = 0
    shown = monotonic() - _LINE_SECONDS

    def advance(rows: int) -> None:
        nonlocal done, shown
        done += rows
        if done == total or monotonic() - shown >= _LINE_SECONDS:
            shown = monotonic()
            logging.getLogger("tapetum").info("%s %d/%d rows", doing, done, total)

    yield advance
