"""On a Linux CPU, keeps the memory that malloc holds on to from taking a step over its budget.

XLA takes a workspace for each call, on whichever thread runs it, and frees it a moment after the
results are ready. malloc keeps a freed workspace for each of those threads. That saves page
faults, so it is left alone until one more would not fit.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import re
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from .program import Executable

Result = TypeVar("Result")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc maps larger blocks afresh. It starts at the first size, and raises it as far as the second.
_LEAST_KEPT_BYTES, USUAL_KEPT_BYTES = 2**17, 2**25
_RELEASE_S, _POLL_S = 0.1, 2e-4
# With its own settings malloc may never give a workspace back, so the wait for that is short.
_BRIEF_RELEASE_S = 0.02
# Resident memory wanders by this much, which the margin covers.
_NOISE_BYTES = 2**20
# A trim takes milliseconds, so this much is left. The libraries need the rest of the margin.
_UNTRIMMED_BYTES = 2**18
# JAX queues at most 32 calls, and has at most as many threads to run them.
_MOST_WORKSPACES = 64
# It seldom keeps more than a few, so a budget with room for so many has memory to spare.
_SPARE_WORKSPACES = 8


def _set_thresholds(libc: Any, mmap_bytes: int, trim_bytes: int) -> None:
    libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)


def _usual_thresholds() -> tuple[int, int]:
    """glibc cannot be asked, so these are the environment's, or those that it would rise to."""

    def given(name: str) -> int | None:
        tunable = re.search(rf"glibc\.malloc\.{name}=(\w+)", os.environ.get("GLIBC_TUNABLES", ""))
        text = tunable[1] if tunable else os.environ.get(f"MALLOC_{name.upper()}_", "")
        return int(text, 0) if re.fullmatch(r"0|[1-9]\d*|0x[\da-fA-F]+", text) else None

    found = given("mmap_threshold"), given("trim_threshold")
    if found == (None, None):
        return USUAL_KEPT_BYTES, 2 * USUAL_KEPT_BYTES
    # Setting either stops the other from rising.
    mmap_bytes, trim_bytes = (_LEAST_KEPT_BYTES if x is None else x for x in found)
    return mmap_bytes, trim_bytes


class Allocator:
    """Runs the executables that share a budget. Off Linux CPU it only calls them."""

    def __init__(self, platform: str, budget_bytes: int, devices: int = 1) -> None:
        self._budget_bytes, self._devices = budget_bytes, devices
        self._needed_bytes = self._fresh_bytes = self._trimmed_to_bytes = 0
        self._base_bytes: int | None = None
        self._restore: Callable | None = None
        # How long calls have waited for memory to be given back.
        self.waited_s = 0.0
        self._libc: Any = None
        if platform == "cpu" and os.path.exists("/proc/self/statm"):
            with contextlib.suppress(OSError):  # Not glibc.
                self._libc = ctypes.CDLL("libc.so.6")

    def expect(self, *executables: Executable | None) -> None:
        """Name all that will run: what a small one leaves behind must suit the largest."""
        present = [executable for executable in executables if executable]
        self._needed_bytes = max(executable.needed_bytes for executable in present)
        self._fresh_bytes = max(executable.fresh_bytes for executable in present)

    def rebase(self) -> None:
        """Count from here on. The compiler's own memory is not the budget's concern."""
        if self._libc:
            self._libc.malloc_trim(0)
            self._base_bytes, self._trimmed_to_bytes = self._resident_bytes(), 0

    def run(self, call: Callable[[], Result], *, keep_nothing: bool = False) -> Result:
        """`call()`. With `keep_nothing`, freed memory is given back before and after it."""
        spare_bytes = self._budget_bytes - self._needed_bytes
        is_ample = spare_bytes > _MOST_WORKSPACES * self._fresh_bytes
        if not self._libc or (is_ample and not keep_nothing):
            self.close()
            return call()
        if self._base_bytes is None:
            self.rebase()
        before = self._growth_bytes()
        if before + self._fresh_bytes <= spare_bytes and not keep_nothing:
            self.close()
            return jax.block_until_ready(call())

        allowed_bytes = 0 if keep_nothing else spare_bytes
        # malloc's settings cannot be put back exactly, so they change only if the budget needs it.
        has_spare = before + _SPARE_WORKSPACES * self._fresh_bytes <= spare_bytes
        if not has_spare:
            self._keep_little(allowed_bytes)
        started = time.perf_counter()
        # What a trim could not free last time is somebody's data.
        if before > max(allowed_bytes, self._trimmed_to_bytes + _UNTRIMMED_BYTES):
            gc.collect(0)  # JAX lets go of the last call's NumPy arguments when Python collects.
            self._libc.malloc_trim(0)
            before = self._trimmed_to_bytes = self._growth_bytes()
        self._trimmed_to_bytes = min(self._trimmed_to_bytes, before)
        self.waited_s += time.perf_counter() - started
        result = jax.block_until_ready(call())
        output_bytes = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(result))
        growth_bytes = max(allowed_bytes, before + output_bytes + _NOISE_BYTES)
        self._wait_for(growth_bytes, _BRIEF_RELEASE_S if has_spare else _RELEASE_S)
        return result

    def close(self) -> None:
        """Let malloc keep blocks as usual again."""
        if self._restore:
            self._restore()
            self._restore = None

    def _keep_little(self, spare_bytes: int) -> None:
        # Not the least at once: libraries take scratch space for every matrix product.
        size_bytes = min(self._fresh_bytes // 8, max(spare_bytes // 16, _NOISE_BYTES))
        size_bytes = min(max(size_bytes, _LEAST_KEPT_BYTES), USUAL_KEPT_BYTES)
        _set_thresholds(self._libc, size_bytes, 2 * size_bytes)
        self._restore = self._restore or weakref.finalize(
            self, _set_thresholds, self._libc, *_usual_thresholds()
        )

    def _wait_for(self, growth_bytes: int, longest_s: float) -> None:
        started = time.perf_counter()
        while self._growth_bytes() > growth_bytes and time.perf_counter() - started < longest_s:
            time.sleep(_POLL_S)
            if self._growth_bytes() > growth_bytes:
                self._libc.malloc_trim(0)
        self.waited_s += time.perf_counter() - started

    def _resident_bytes(self) -> int:
        with open("/proc/self/statm", "rb", buffering=0) as pages:
            # Virtual CPU devices share a process, so only their mean can be measured.
            return int(pages.read().split()[1]) * mmap.PAGESIZE // self._devices

    def _growth_bytes(self) -> int:
        resident = self._resident_bytes()
        self._base_bytes = min(self._base_bytes or resident, resident)
        return resident - self._base_bytes
