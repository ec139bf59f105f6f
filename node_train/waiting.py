"""Reports progress, and says what is going on during a long wait."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

_INTERVAL_S = 7.0


class _BesideProgressLine(logging.Handler):
    """Writes to standard error without breaking the progress line."""

    def emit(self, record: logging.LogRecord) -> None:
        # A job's output often goes to the disk that has just filled up.
        with contextlib.suppress(OSError):
            tqdm.write(self.format(record), file=sys.stderr)


# Progress is shown by default, and only once however the root logger is set up.
_logger = logging.getLogger("node_train")
_logger.addHandler(_BesideProgressLine())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False


def say(message: str) -> None:
    """Report progress through the logger "node_train"."""
    _logger.info("%s", message)


@contextlib.contextmanager
def waiting(doing: str, *, is_shown: bool, is_announced: bool = True) -> Iterator[None]:
    """Names what the block is `doing` as it starts, and every few seconds while it lasts."""
    if not is_shown:
        yield
        return
    started, has_ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not has_ended.wait(_INTERVAL_S):
            say(f"Still {doing}, for {time.monotonic() - started:.0f} s now.")

    if is_announced:
        say(f"{doing.capitalize()}.")
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
