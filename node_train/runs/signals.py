"""Holds back the signals that end a job until training has saved its state."""

import os
import signal
import threading
from typing import Any


def _stop_signals() -> list[int]:
    """Slurm warns of a time-out with a user signal: SIGUSR2 under submitit, or as the job asks."""
    warnings = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]

    def is_meant(number: int) -> bool:
        # Elsewhere, what looks like no handler may be `faulthandler`, which must not end the run.
        handler = signal.getsignal(number)
        return callable(handler) or (handler == signal.SIG_DFL and "SLURM_JOB_ID" in os.environ)

    return [signal.SIGINT, signal.SIGTERM, *filter(is_meant, warnings)]


class StopSignals:
    """While entered, a signal is only noted. The same one again acts at once."""

    def __init__(self) -> None:
        # Slurm sends two different signals together when it preempts a job.
        self._pending: list[int] = []
        self._previous: dict[int, Any] = {}

    @property
    def received(self) -> int:
        """The earliest signal that is still held back, or 0."""
        return next(iter(self._pending), 0)

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in _stop_signals():
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if number in self._pending:
            self.deliver(number)
        self._pending.append(number)

    def deliver(self, number: int) -> None:
        """Let the signal take its course. This returns if the program's own handler does."""
        if number in self._pending:
            self._pending.remove(number)
        handler = self._previous.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, None)
