"""Measures the peak memory that a process really uses on a CPU."""

import contextlib
import ctypes
import gc
import math
import os
import time
from collections.abc import Iterator
from typing import Any

# XLA's thread frees a call's workspace a moment after the results are ready.
_SETTLE_S = 0.025
_NOISE_BYTES = 2**20


class PeakMeter:
    """On Linux, the growth of the process's peak resident memory since `rebase`, plus the arrays
    that were live then. Elsewhere, nothing.
    """

    # The compiler's memory cannot be told from that of the candidates which it times.
    planning_peak_bytes = None

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._libc: Any = None
        self._status = self._peak_bytes = self._base_bytes = self._live_bytes = 0
        # The peak of the calls between which freed memory was given back.
        self.warm_up_peak_bytes: int | None = None
        with contextlib.suppress(OSError):  # Not Linux with glibc.
            libc = ctypes.CDLL("libc.so.6")
            self._reset_high_water_mark()
            self._status, self._libc = os.open("/proc/self/status", os.O_RDONLY), libc

    def _reset_high_water_mark(self) -> None:
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")

    def _read(self, field: bytes) -> int:
        status = os.pread(self._status, 8192, 0)
        start = status.index(field + b":") + len(field) + 1
        return int(status[start : status.index(b"kB", start)]) * 1024

    def rebase(self, live_bytes: int) -> None:
        """Call this after compiling: the compiler's own memory is not the budget's concern."""
        if not self._libc:
            return
        # Memory that is about to be freed would raise the base, and hide as much of the peak: the
        # compiler's recent garbage, and a workspace that XLA has not yet let go of.
        gc.collect(1)
        before = math.inf
        while True:
            self._libc.malloc_trim(0)
            if (now := self._read(b"VmRSS")) >= before - _NOISE_BYTES:
                break
            before = now
            time.sleep(_SETTLE_S)
        self._reset_high_water_mark()
        self._base_bytes, self._live_bytes = now, live_bytes

    def _peak_since_rebase_bytes(self) -> int:
        # Virtual CPU devices share a process, so only their mean can be measured.
        return self._live_bytes + (self._read(b"VmHWM") - self._base_bytes) // len(self._devices)

    def growth_bytes(self) -> int:
        """The peak since `rebase`, without what was live then. Zero where it cannot be measured."""
        return self._peak_since_rebase_bytes() - self._live_bytes if self._base_bytes else 0

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        yield
        if self._base_bytes:
            peak = self._peak_since_rebase_bytes()
            self.warm_up_peak_bytes = max(self.warm_up_peak_bytes or 0, peak)

    def peak_bytes(self) -> int | None:
        if self._base_bytes:
            self._peak_bytes = max(self._peak_bytes, self._peak_since_rebase_bytes())
        return self._peak_bytes or None

    def pause(self) -> None:
        """Stop measuring until the next `rebase`, so that compiling is left out."""
        self.peak_bytes()
        self._base_bytes = 0

    def close(self) -> None:
        if self._libc:
            os.close(self._status)
            self._libc, self._base_bytes = None, 0
