"""A GPU's memory: what the NVIDIA driver says, the pool that JAX takes, and the peak."""

import csv
import importlib.util
import math
import os
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jaxlib.version
from jax._src.xla_bridge import backends_are_initialized as backends_are_initialized

from ..footprint import Footprint
from ..polling import Result, highest_during

_MIB = 2**20
_TIMEOUT_S = 30
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# An estimate of what lies outside the pool: the CUDA context, and the code of cuDNN and cuBLAS.
CONTEXT_BYTES = 2**30
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
# A copy of the fraction that `size_pool` set, which tells it from the user's own, also in a child
# process.
_OUR_FRACTION = "NODE_TRAIN_MEM_FRACTION"
_OTHER_SETTINGS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", _PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR")
# The autotuner pads each operand with 8 MiB on both sides, which a small pool has no room for.
_POOL_FLAGS = {"--xla_gpu_redzone_padding_bytes": "65536"}
# With this on, small arrays nibble at the gap that a step's workspace has left, and the next step
# needs a second workspace. An earlier XLA aborts on the flag.
if jaxlib.version.__version_info__ >= (0, 11, 2):
    _POOL_FLAGS["--xla_gpu_enable_allocator_spatial_partitioning"] = "false"
# The autotuner puts red zones around its buffers, and a pool with no slack fails by fragmentation.
_SLACK_SHARE = 0.05
SLACK_BYTES = 64 * _MIB
# The allocator hands out a whole gap unless the rest is as large as the request, or as this.
_LEAST_SPLIT_BYTES = 128 * _MIB


class GpuStatus(NamedTuple):
    name: str
    total_bytes: int
    free_bytes: int


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def ask_driver(query: str) -> list[list[str]]:
    """Return the rows of one of nvidia-smi's `--query-` options, or none if it fails."""
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return list(csv.reader(done.stdout.splitlines(), skipinitialspace=True))


def visible_gpus() -> list[GpuStatus]:
    """Return the GPUs that CUDA can see, in its order.

    The list is empty if that order or any GPU's memory is unknown, as with MIG or shared memory.
    """
    rows = ask_driver("gpu=index,uuid,name,memory.total,memory.free")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = [word.strip() for word in (visible or "").split(",") if word.strip()]
    # The driver numbers gpus by their bus, and CUDA by default puts the fastest first.
    is_by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    is_by_uuid = bool(wanted) and all(word.startswith("GPU-") for word in wanted)
    if len({tuple(row[2:3]) for row in rows}) > 1 and not (is_by_bus or is_by_uuid):
        return []
    if visible is not None:
        rows = [row for word in wanted for row in rows if word == row[0] or row[1].startswith(word)]
        if len(rows) != len(wanted):
            return []
    if not all(len(row) == 5 and row[3].isdigit() and row[4].isdigit() for row in rows):
        return []
    return [GpuStatus(name, int(total) * _MIB, int(free) * _MIB) for *_, name, total, free in rows]


def is_reserved() -> bool:
    """Return whether `size_pool` set the pool's size, in this process or in a parent."""
    return _FRACTION in os.environ and os.environ[_FRACTION] == os.environ.get(_OUR_FRACTION)


def user_configured_allocator() -> bool:
    """Return whether the user has set an environment variable of JAX's GPU allocator."""
    names = _OTHER_SETTINGS if is_reserved() else (_FRACTION, *_OTHER_SETTINGS)
    return any(os.environ.get(name) for name in names)


def may_use_cuda() -> bool:
    platforms = jax.config.jax_platforms  # pyright: ignore[reportAttributeAccessIssue]
    is_allowed = not platforms or not {"cuda", "gpu"}.isdisjoint(platforms.split(","))
    return is_allowed and has_cuda_plugin()


def gpus_to_reserve() -> list[GpuStatus]:
    """Return the GPUs whose pool may be sized, without starting JAX.

    There are none if JAX will not use CUDA, or if the user has configured the allocator.
    """
    if is_reserved() and user_configured_allocator():
        del os.environ[_FRACTION]  # Inherited, and JAX refuses to have two fractions.
    return visible_gpus() if may_use_cuda() and not user_configured_allocator() else []


def size_pool(budget_bytes: int, room_bytes: int, total_bytes: int) -> None:
    """Set the pool that JAX will take, with so much slack that no workspace is given all of it."""
    slack_bytes = math.ceil(_SLACK_SHARE * budget_bytes) + SLACK_BYTES
    slack_bytes += min(budget_bytes, _LEAST_SPLIT_BYTES)
    pool_bytes = min(budget_bytes + slack_bytes, room_bytes)
    os.environ[_FRACTION] = os.environ[_OUR_FRACTION] = f"{pool_bytes / total_bytes:.9f}"
    flags = os.environ.get("XLA_FLAGS", "")
    if not os.path.isfile(flags):
        added = [f"{name}={value}" for name, value in _POOL_FLAGS.items() if name not in flags]
        os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()


def free_bytes(device: Any) -> int | None:
    """Return the bytes that `device`'s allocator could still hand out, or None if unknown."""
    stats = device.memory_stats()
    if not (stats and stats.get("bytes_limit")):
        return None
    # On a shared GPU the limit is still a share of the whole GPU, which JAX cannot have.
    capacity = stats["bytes_limit"]
    pool_bytes = stats.get("pool_bytes")
    if pool_bytes and os.environ.get(_PREALLOCATE, "true").lower() not in ("false", "0"):
        capacity = min(capacity, pool_bytes)
    elif pool_bytes is not None:
        gpus = visible_gpus()
        index = getattr(device, "local_hardware_id", None) or 0
        if index < len(gpus):
            capacity = min(capacity, pool_bytes + gpus[index].free_bytes)
    return capacity - stats["bytes_in_use"]


class GpuMemory:
    """Measures training's peak apart from planning's, with the methods of `CpuMemory`.

    The allocator has one peak counter, which cannot be reset and which autotuning raises too. So a
    rise in it counts for whichever phase it happened in. Training that stays below the counter is
    measured by watching the bytes in use during the warm-up calls.
    """

    # The allocator keeps nothing between calls that counts as in use.
    warm_up_peak_bytes, waited_s = None, 0.0

    def __init__(self, devices: list[Any]) -> None:
        self._devices = devices
        self._counter_bytes = self._peak_bytes = 0
        self._is_training = False
        self.planning_peak_bytes: int | None = None

    def _read(self, name: str) -> int:
        return max((device.memory_stats() or {}).get(name, 0) for device in self._devices)

    def _note_rise(self) -> None:
        """Credit any rise of the allocator's peak to training or to planning."""
        counter = self._read("peak_bytes_in_use")
        if counter > self._counter_bytes and self._is_training:
            self._peak_bytes = counter
        elif counter > self._counter_bytes:
            self.planning_peak_bytes = counter
        self._counter_bytes = counter

    def measure_from_here(self, live_bytes: int) -> None:
        self._note_rise()
        self._is_training = True

    def pause(self) -> None:
        self._note_rise()
        self._is_training = False

    def run(self, call: Callable[[], Result], *, is_warm_up: bool = False) -> Result:
        if not (is_warm_up and self._is_training):
            return call()
        result, highest = highest_during(call, lambda: self._read("bytes_in_use"))
        self._peak_bytes = max(self._peak_bytes, highest)
        return result

    def expect(self, *footprints: Footprint) -> None:
        pass

    def peak_bytes(self) -> int | None:
        self._note_rise()
        return self._peak_bytes or None

    def close(self) -> None:
        pass
