"""Measures training's peak on a card, apart from planning's."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_POLL_S = 2e-4


class CardMeter:
    """The allocator has one peak counter, which cannot be reset and which autotuning raises too.

    So a rise in it counts for whichever phase it happened in. Training that stays below the
    counter is measured by watching the bytes in use during the warm-up calls.
    """

    # The allocator keeps nothing between calls that counts as in use.
    warm_up_peak_bytes = None

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._counter_bytes = self._peak_bytes = 0
        self._is_training = False
        self.planning_peak_bytes: int | None = None

    def _read(self, name: str) -> int:
        return max((device.memory_stats() or {}).get(name, 0) for device in self._devices)

    def _note_rise(self) -> None:
        counter = self._read("peak_bytes_in_use")
        if counter > self._counter_bytes and self._is_training:
            self._peak_bytes = counter
        elif counter > self._counter_bytes:
            self.planning_peak_bytes = counter
        self._counter_bytes = counter

    def rebase(self, live_bytes: int) -> None:
        self._note_rise()
        self._is_training = True

    def pause(self) -> None:
        self._note_rise()
        self._is_training = False

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_S):
                self._peak_bytes = max(self._peak_bytes, self._read("bytes_in_use"))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def peak_bytes(self) -> int | None:
        self._note_rise()
        return self._peak_bytes or None

    def close(self) -> None:
        pass
