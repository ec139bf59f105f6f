"""The process's memory on a CPU: what is free, what malloc keeps, and the peak.

XLA takes a workspace for each call, on whichever thread runs it, and frees it a moment after the
results are ready. malloc keeps a freed workspace for each of those threads. That saves page
faults, so it is left alone until one more would not fit.
"""

import contextlib
import ctypes
import gc
import math
import os
import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from ..footprint import Footprint
from ..polling import Result, highest_during

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc maps larger blocks afresh. It starts at the first size, and raises it as far as the second.
_LEAST_KEPT_BYTES, USUAL_KEPT_BYTES = 2**17, 2**25
_RELEASE_S = 0.1
_POLL_S = 2e-4
# With its own settings malloc may never give a workspace back, so the wait for that is short.
_BRIEF_RELEASE_S = 0.02
# Resident memory wanders by this much, which the margin covers.
_NOISE_BYTES = 2**20
# A trim takes milliseconds, so this much is left. The libraries need the rest of the margin.
_UNTRIMMED_BYTES = 2**18
# JAX queues at most 32 calls, and has at most as many threads to run them.
_MOST_WORKSPACES = 64
# malloc seldom keeps more than a few workspaces, so a budget with room for so many has memory to
# spare.
_SPARE_WORKSPACES = 8
# XLA's thread frees a call's workspace within this time.
_SETTLE_S = 0.025


def free_bytes() -> int:
    """Return the bytes of RAM that this process could still take."""
    return min(psutil.virtual_memory().available, _container_room_bytes())


def _container_room_bytes(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """Return the bytes left under the limits of a container's or a Slurm job's control groups.

    File cache is given back under pressure, so only anonymous memory counts as used.
    """
    groups = membership.read_text() if membership.exists() else ""

    def folders(mount: Path, controller: str) -> list[Path]:
        # A container may see its own group as the mount's root, whatever its path is.
        found = re.search(rf"^\d+:{controller}:/(.*)$", groups, re.MULTILINE)
        group = Path(found[1] if found else "")
        return [mount / x for x in (group, *group.parents) if (mount / x / "memory.stat").exists()]

    room = 2**62
    for folder in folders(root, ""):  # Version 2 of control groups.
        limit = folder / "memory.max"
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            room = min(room, int(text) - _memory_statistics(folder)["anon"])
    for folder in folders(root / "memory", r"(?:\w+,)*memory(?:,\w+)*"):  # Version 1.
        stat = _memory_statistics(folder)
        if "hierarchical_memory_limit" in stat:
            room = min(room, stat["hierarchical_memory_limit"] - stat["total_rss"])
    return room


def _memory_statistics(group: Path) -> dict[str, int]:
    rows = map(str.split, (group / "memory.stat").read_text().splitlines())
    return {name: int(value) for name, value in rows}


def _set_thresholds(libc: Any, mmap_bytes: int, trim_bytes: int) -> None:
    libc.mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_bytes)


def _usual_thresholds() -> tuple[int, int]:
    """Return the mmap and trim thresholds that malloc has when they are left alone.

    glibc cannot be asked, so these are the environment's, or those that it would rise to.
    """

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


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


# The highest peak of resident memory that measuring has reset.
_earlier_peak_bytes = 0


def process_peak_bytes() -> int | None:
    """Return the process's peak resident memory, or None without Linux and glibc.

    The figure includes Python and the compiler.
    """
    global _earlier_peak_bytes
    if _glibc():
        _earlier_peak_bytes = max(_earlier_peak_bytes, _status_bytes(b"VmHWM:"))
    return _earlier_peak_bytes or None


def _status_bytes(field: bytes) -> int:
    with open("/proc/self/status", "rb", buffering=0) as file:
        return 1024 * int(file.read().partition(field)[2].split(maxsplit=1)[0])


def _glibc() -> Any:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libc.so.6") if os.path.exists("/proc/self/status") else None


class CpuMemory:
    """Runs the programs that share a budget, and measures their peak. Off Linux it only calls them.

    It is the one owner of two things that hold for the whole process: malloc's thresholds, which a
    tight budget lowers, and the peak of resident memory, which measuring resets.
    """

    # The compiler's memory cannot be told from that of the candidates which it times.
    planning_peak_bytes = None

    def __init__(self, budget_bytes: int, devices: int = 1) -> None:
        self._budget_bytes = budget_bytes
        self._devices = devices
        self._libc = _glibc()
        self._needed_bytes = self._fresh_bytes = self._trimmed_to_bytes = self._peak_bytes = 0
        self._least_resident_bytes: int | None = None
        # While measuring: the resident memory at the start, less the arrays that were live in it.
        self._base_bytes: int | None = None
        self._live_bytes = 0
        self._restore_thresholds: Callable | None = None
        # How long calls have waited for memory to be given back.
        self.waited_s = 0.0
        # The peak of the calls between which freed memory was given back.
        self.warm_up_peak_bytes: int | None = None

    def expect(self, *footprints: Footprint) -> None:
        """Declare every program that will run, so that room is always left for the largest."""
        self._needed_bytes = max(footprint.needed_bytes for footprint in footprints)
        self._fresh_bytes = max(footprint.fresh_bytes for footprint in footprints)

    def pause(self) -> None:
        """Stop measuring. Call this before compiling, which the budget does not cover."""
        self.peak_bytes()
        self._base_bytes = self._least_resident_bytes = None

    def measure_from_here(self, live_bytes: int) -> None:
        """Start measuring a peak of `live_bytes` plus the growth of peak resident memory."""
        if not self._libc:
            return
        # Memory that is about to be freed would raise the base, and hide as much of the peak: the
        # compiler's recent garbage, and a workspace that XLA has not yet let go of.
        gc.collect(1)
        before = math.inf
        while (now := self._start_counting()) < before - _NOISE_BYTES:
            before = now
            time.sleep(_SETTLE_S)
        process_peak_bytes()
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            Path("/proc/self/clear_refs").write_text("5")
            self._base_bytes = now - live_bytes
            self._live_bytes = live_bytes

    def peak_bytes(self) -> int | None:
        """Return the highest peak that was measured, or None if none was."""
        self._peak_bytes = max(self._peak_bytes, self._recent_peak_bytes())
        return max(self._peak_bytes, self.warm_up_peak_bytes or 0) or None

    def _recent_peak_bytes(self) -> int:
        return 0 if self._base_bytes is None else self._status_bytes(b"VmHWM:") - self._base_bytes

    def run(self, call: Callable[[], Result], *, is_warm_up: bool = False) -> Result:
        """Return `call()`, and give freed memory back to the system if the budget needs it.

        Around a warm-up, all freed memory is given back.
        """
        spare_bytes = self._budget_bytes - self._needed_bytes
        is_ample = spare_bytes > _MOST_WORKSPACES * self._fresh_bytes
        if not self._libc or (is_ample and not is_warm_up):
            self.close()
            return call()
        if self._least_resident_bytes is None:
            self._start_counting()
        before = self._growth_bytes()
        if before + self._fresh_bytes <= spare_bytes and not is_warm_up:
            self.close()
            return jax.block_until_ready(call())

        allowed_bytes = 0 if is_warm_up else spare_bytes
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
        if is_warm_up and self._base_bytes is not None:
            result = self._run_measured(lambda: jax.block_until_ready(call()), has_spare)
        else:
            result = jax.block_until_ready(call())
        output_bytes = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(result))
        growth_bytes = max(allowed_bytes, before + output_bytes + _NOISE_BYTES)
        self._wait_for(growth_bytes, _BRIEF_RELEASE_S if has_spare else _RELEASE_S)
        return result

    def _run_measured(self, call: Callable[[], Result], may_reuse: bool) -> Result:
        """Return `call()`, and record its peak in `warm_up_peak_bytes`.

        A workspace that malloc kept is resident already. If the call `may_reuse` one, only malloc's
        own count shows that, so the count is polled too. If the call runs on another thread, it
        takes a workspace of its own, and the one that was kept is no part of its peak.
        """
        before = self._allocated_bytes() if may_reuse else 0
        start_bytes = (self._base_bytes or 0) + self._live_bytes
        kept_bytes = max(self._status_bytes(b"VmRSS:") - start_bytes, 0) if before else 0
        result, highest = highest_during(call, self._allocated_bytes) if before else (call(), 0)
        peaks = self._recent_peak_bytes() - kept_bytes, self._live_bytes + highest - before
        self.warm_up_peak_bytes = max(self.warm_up_peak_bytes or 0, *peaks)
        return result

    def close(self) -> None:
        """Let malloc keep blocks as usual again."""
        if self._restore_thresholds:
            self._restore_thresholds()
            self._restore_thresholds = None

    def _keep_little(self, spare_bytes: int) -> None:
        """Lower malloc's thresholds, so that it gives large freed blocks back at once."""
        # Not the least at once: libraries take scratch space for every matrix product.
        size_bytes = min(self._fresh_bytes // 8, max(spare_bytes // 16, _NOISE_BYTES))
        size_bytes = min(max(size_bytes, _LEAST_KEPT_BYTES), USUAL_KEPT_BYTES)
        _set_thresholds(self._libc, size_bytes, 2 * size_bytes)
        self._restore_thresholds = self._restore_thresholds or weakref.finalize(
            self, _set_thresholds, self._libc, *_usual_thresholds()
        )

    def _wait_for(self, growth_bytes: int, longest_s: float) -> None:
        """Trim the heap until its growth is at most `growth_bytes`, or the time is up."""
        started = time.perf_counter()
        while self._growth_bytes() > growth_bytes and time.perf_counter() - started < longest_s:
            time.sleep(_POLL_S)
            if self._growth_bytes() > growth_bytes:
                self._libc.malloc_trim(0)
        self.waited_s += time.perf_counter() - started

    def _allocated_bytes(self) -> int:
        """Return the bytes in use by malloc's count, per device, or zero before glibc 2.33."""
        if not (ask := getattr(self._libc, "mallinfo2", None)):
            return 0
        ask.restype = _MallocInfo
        info = ask()
        return (info.hblkhd + info.uordblks) // self._devices

    def _status_bytes(self, field: bytes) -> int:
        # Virtual CPU devices share a process, so only their mean can be measured.
        return _status_bytes(field) // self._devices

    def _start_counting(self) -> int:
        """Trim the heap, and return the resident bytes from which growth is now counted."""
        self._libc.malloc_trim(0)
        self._least_resident_bytes = self._status_bytes(b"VmRSS:")
        self._trimmed_to_bytes = 0
        return self._least_resident_bytes

    def _growth_bytes(self) -> int:
        """Return how far resident memory is above its lowest since counting started."""
        resident = self._status_bytes(b"VmRSS:")
        self._least_resident_bytes = min(self._least_resident_bytes or resident, resident)
        return resident - self._least_resident_bytes
