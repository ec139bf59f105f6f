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
        self._peak_bytes = self._base_bytes = self._live_bytes = self._trimmed_bytes = 0

    def rebase(self, live_bytes: int) -> None:
        """Call this after compiling: the compiler's own memory is not the budget's concern."""
        if not self._on_cpu:
            return
        with contextlib.suppress(OSError, AttributeError):  # Not Linux with glibc.
            self._trim = ctypes.CDLL("libc.so.6").malloc_trim
            self._trim(0)
            with open("/proc/self/clear_refs", "w") as control:
                control.write("5")  # Resets the high-water mark.
            self._status = self._status or os.open("/proc/self/status", os.O_RDONLY)
            self._base_bytes, self._live_bytes = self._read(b"VmRSS"), live_bytes
            self._trimmed_bytes = live_bytes

    def make_room(self, needed_bytes: int, budget_bytes: int) -> None:
        """Hand freed memory back to the system if the next call could overrun the budget.

        malloc keeps a step's freed workspace, and may yet put the next one somewhere else.
        """
        if self._status is None:
            return
        held = self._in_use(b"VmRSS")
        if held + needed_bytes > budget_bytes or held > self._trimmed_bytes + needed_bytes:
            self._trim(0)
            self._trimmed_bytes = self._in_use(b"VmRSS")

    def _in_use(self, field: bytes) -> int:
        # Virtual CPU devices share a process, so only their mean can be measured.
        return self._live_bytes + (self._read(field) - self._base_bytes) // len(self._devices)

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
        self._peak_bytes = max(self._peak_bytes, self._in_use(b"VmHWM"))
        return self._peak_bytes

    def close(self) -> None:
        if self._status is not None:
            os.close(self._status)
            self._status = None
