"""Measures the peak memory that training really uses, and on CPU keeps malloc from adding to it."""

import contextlib
import ctypes
import math
import os
import time
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# As far as glibc raises the mmap threshold by itself.
_USUAL_KEPT_BYTES = 32 * 2**20
# XLA's thread frees a call's workspace a moment after the results are ready.
_RELEASE_S, _POLL_S = 0.1, 1e-4
# Resident memory wanders by this much, which the margin covers.
_NOISE_BYTES = 2**20


def _bytes(status: bytes, field: bytes) -> int:
    start = status.index(field + b":") + len(field) + 1
    return int(status[start : status.index(b"kB", start)]) * 1024


class PeakMeter:
    """On a GPU, the allocator's peak. On Linux CPU, the growth of the process's peak resident
    memory since `rebase`, plus the arrays that were live then. Elsewhere, nothing.
    """

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._on_cpu = devices[0].platform == "cpu"
        self._libc: Any = None
        self._status = self._peak_bytes = self._base_bytes = self._live_bytes = 0
        self._kept_bytes, self._unused_status = _USUAL_KEPT_BYTES, b""
        self._lasting_bytes = 0
        if self._on_cpu:
            with contextlib.suppress(OSError):  # Not Linux with glibc.
                libc = ctypes.CDLL("libc.so.6")
                self._reset_high_water_mark()
                self._status, self._libc = os.open("/proc/self/status", os.O_RDONLY), libc

    def _reset_high_water_mark(self) -> None:
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")

    def _keep_freed_blocks_below(self, size_bytes: int) -> None:
        size_bytes = min(max(size_bytes, 2**17), _USUAL_KEPT_BYTES)
        if self._libc and size_bytes != self._kept_bytes:
            self._libc.mallopt(_M_MMAP_THRESHOLD, size_bytes)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 2 * size_bytes)
            self._kept_bytes = size_bytes

    def expect(self, predicted_bytes: int) -> None:
        """Call this before a warm-up, so that `rebase` finds none of its workspace left."""
        self._keep_freed_blocks_below(predicted_bytes // 8)

    def rebase(self, live_bytes: int) -> None:
        """Call this after compiling: the compiler's own memory is not the budget's concern."""
        if self._libc:
            # A workspace that is still being freed would raise the base, and hide the next one.
            before = math.inf
            while (now := self._trim()) < before - _NOISE_BYTES:
                before = now
                time.sleep(_RELEASE_S / 4)
            self._reset_high_water_mark()
            self._base_bytes, self._live_bytes = _bytes(self._read(), b"VmRSS"), live_bytes
            self._lasting_bytes, self._unused_status = live_bytes, b""

    def make_room(self, predicted_bytes: int, room_bytes: int) -> None:
        """Before a call, make sure that it cannot take the process beyond `room_bytes`.

        malloc keeps a freed workspace for each thread that has run a step. That saves page faults,
        so it is left alone until two more would not fit.
        """
        if not self._base_bytes:
            return
        # Reading the status is a cost on short steps, so a reading serves two purposes.
        status, self._unused_status = self._unused_status or self._read(), b""
        held = self._in_use(status, b"VmRSS")
        is_tight = held + 2 * predicted_bytes > room_bytes
        self._keep_freed_blocks_below(predicted_bytes // 8 if is_tight else _USUAL_KEPT_BYTES)
        if held + predicted_bytes > room_bytes:
            self._release_down_to(max(room_bytes - predicted_bytes, self._lasting_bytes))

    def _release_down_to(self, limit_bytes: int) -> None:
        deadline = time.monotonic() + _RELEASE_S
        while (held := self._trim()) > limit_bytes + _NOISE_BYTES:
            if time.monotonic() > deadline:
                # This is no workspace, so later calls need not wait for it.
                self._lasting_bytes = held
                return
            time.sleep(_POLL_S)

    def _trim(self) -> int:
        """Give freed memory back to the system, and return what is still in use."""
        self._libc.malloc_trim(0)
        return self._in_use(self._read(), b"VmRSS")

    def _in_use(self, status: bytes, field: bytes) -> int:
        # Virtual CPU devices share a process, so only their mean can be measured.
        return self._live_bytes + (_bytes(status, field) - self._base_bytes) // len(self._devices)

    def _read(self) -> bytes:
        return os.pread(self._status, 8192, 0)

    def peak_bytes(self) -> int | None:
        if not self._on_cpu:
            peaks = [(d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in self._devices]
            return max(peaks) or None
        if not self._base_bytes:
            return None
        self._unused_status = self._read()
        self._peak_bytes = max(self._peak_bytes, self._in_use(self._unused_status, b"VmHWM"))
        return self._peak_bytes

    def close(self) -> None:
        if self._libc:
            self._keep_freed_blocks_below(_USUAL_KEPT_BYTES)
            os.close(self._status)
            self._libc, self._base_bytes = None, 0
