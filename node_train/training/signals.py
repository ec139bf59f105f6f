"""Holds back SIGINT and SIGTERM until training has saved its state."""

import signal
import threading
from typing import Any


class StopSignals:
    """While entered, the first signal is only noted in `received`. A second acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if self.received:
            self.deliver(number)
        self.received = number

    def deliver(self, number: int) -> None:
        """Let the signal take its course. This returns if the program's own handler does."""
        self.received = 0
        handler = self._previous.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, None)
