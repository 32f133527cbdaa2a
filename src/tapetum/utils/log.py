"""The `tapetum` logger prints to stderr, unless the program has set up its own."""

import logging
import sys

from tapetum.errors import printable


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)  # looked up now, since the progress bar stands in for it


def show_log() -> None:
    log = logging.getLogger("tapetum")
    if not log.hasHandlers():
        log.addHandler(_ToStderr())
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
