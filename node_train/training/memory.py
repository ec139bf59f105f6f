"""Measures the peak memory that training really uses."""

import contextlib
import ctypes
import os
import re
from typing import Any


class PeakMeter:
    """On a GPU, the allocator's peak. On Linux CPU, the growth of the process's peak resident
    memory since `rebase`, plus the arrays that were live then. Elsewhere, nothing.
    """

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._on_cpu = devices[0].platform == "cpu"
        self._status: int | None = None
        self._peak_bytes = self._base_bytes = self._live_bytes = 0

    def rebase(self, live_bytes: int) -> None:
        """Call this after compiling: the compiler's own memory is not the budget's concern."""
        if not self._on_cpu:
            return
        with contextlib.suppress(OSError, AttributeError):  # Not Linux with glibc.
            ctypes.CDLL("libc.so.6").malloc_trim(0)
            with open("/proc/self/clear_refs", "w") as control:
                control.write("5")  # Resets the high-water mark.
            self._status = self._status or os.open("/proc/self/status", os.O_RDONLY)
            self._base_bytes, self._live_bytes = self._read(b"VmRSS"), live_bytes

    def _read(self, field: bytes) -> int:
        assert self._status is not None
        found = re.search(field + rb":\s*(\d+) kB", os.pread(self._status, 8192, 0))
        assert found
        return int(found[1]) * 1024

    def peak_bytes(self) -> int | None:
        if not self._on_cpu:
            peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in self._devices]
            return max(peaks) or None
        if self._status is None:
            return None
        # Virtual CPU devices share a process, so only their mean can be measured.
        growth = (self._read(b"VmHWM") - self._base_bytes) // len(self._devices)
        self._peak_bytes = max(self._peak_bytes, self._live_bytes + growth)
        return self._peak_bytes

    def close(self) -> None:
        if self._status is not None:
            os.close(self._status)
            self._status = None
