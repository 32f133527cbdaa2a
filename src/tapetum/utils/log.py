"""The `tapetum` logger prints to stderr, unless the program has set up its own."""

import logging
import os
import re
import sys

from tapetum.errors import printable


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(printable(self.format(record)), file=sys.stderr)  # looked up now: the progress bar stands in for it
        except OSError as error:  # the terminal or the pipe has gone, and saving must still be able to log
            silence(2)
            if isinstance(error, BrokenPipeError):
                raise


def silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class WarnOnce:
    """Warns once for each kind, and of at most `limit` kinds."""

    def __init__(self, limit: int = 50) -> None:
        self._limit = limit
        self._seen: set[str] = set()

    def about_error(self, message: str) -> None:
        """Errors that differ only in the values that they quote are one kind."""
        self(re.sub(r"'[^']*'|(?<!line )\b\d+", "", message), message)

    def __call__(self, kind: str, message: str) -> None:
        if kind not in self._seen and len(self._seen) < self._limit:
            self._seen.add(kind)
            logging.getLogger("tapetum").warning("%s", printable(message))


def show_log() -> None:
    log = logging.getLogger("tapetum")
    if not log.hasHandlers():
        log.addHandler(_ToStderr())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
