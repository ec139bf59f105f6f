"""Reads the free memory of the device that a step is planned for, and agrees between hosts."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from ..backend.cpu.memory import CpuMemory
from ..backend.footprint import Footprint
from ..backend.gpu import targets
from ..backend.gpu.memory import GpuMemory
from .arguments import is_dynamic
from .budget import Budget, free_bytes, parse_budget

_UNKNOWN_BYTES = 2**62
# A step that is over its budget is run to find its need only if that is less than compiling takes.
_HARMLESS_BYTES = 2**28


def default_device() -> Any:
    """Return the device on which JAX would put a new array."""
    with jax.ensure_compile_time_eval():
        return next(iter(jax.numpy.zeros(()).devices()))


def device_bytes(tree: PyTree) -> int:
    """Return the bytes that the arrays in `tree` take up on one device."""

    def of(leaf: Any) -> int:
        sharding = getattr(leaf, "sharding", None)
        shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return math.prod(shape) * dtype.itemsize

    return sum(of(leaf) for leaf in jax.tree.leaves(tree) if is_dynamic(leaf))


class Device:
    """Stands for the device on which `jit` would run a step of these arrays, or for a target GPU.

    If the arrays are sharded it is the first of their devices, and sizes are for each one alone.
    """

    def __init__(self, arrays: Sequence[Any] = (), target: str | None = None) -> None:
        placed = [x for x in arrays if isinstance(x, jax.Array)]
        homes = [x.sharding.addressable_devices for x in placed if x.committed]
        self.first = min(homes[0], key=lambda device: device.id) if homes else default_device()
        self.local_count = max(map(len, homes), default=1)
        self.spans_hosts = any(not x.is_fully_addressable for x in placed)
        # Into how many shards the most finely sharded array is cut.
        self.shards = max((x.nbytes // device_bytes(x) for x in placed if x.size), default=1)
        self.target = targets.load(target) if target else None
        self.platform: str = "gpu" if self.target else self.first.platform
        self.name: str = self.target.name if self.target else self.first.device_kind
        self._placed_bytes = device_bytes(placed)

    def free_bytes(self) -> int:
        """Return the bytes that a step could have, with those that its arrays hold already."""
        if self.target:
            return self.target.free_bytes
        free = free_bytes(self.first)
        return self._agreed_min(_UNKNOWN_BYTES if free is None else free + self._placed_bytes)

    def budget_bytes(self, budget: Budget) -> int:
        """Return a budget in bytes, where a share or "auto" is of this device's free memory."""

        def known_free_bytes() -> int:
            if self.target:
                return self.target.pool_bytes
            if (free := self.free_bytes()) == _UNKNOWN_BYTES:
                raise ValueError(
                    f"The allocator of {self.name} gives no statistics, so the budget "
                    f'{budget!r} has no size. Give an explicit budget, such as "8GiB".'
                )
            return free

        return self._agreed_min(parse_budget(budget, known_free_bytes))

    def has_room_to_run(self, footprint: Footprint, limit_bytes: int) -> bool:
        """Return whether a program fits, or passes the limit so little that it can be measured."""
        harmless_bytes = min(max(2 * limit_bytes, _HARMLESS_BYTES), self.free_bytes() // 4)
        allowed_bytes = max(limit_bytes, harmless_bytes) if self.platform == "cpu" else limit_bytes
        return footprint.needed_bytes <= allowed_bytes

    def memory(self, budget_bytes: int) -> CpuMemory | GpuMemory:
        """Return the object through which programs are run here, to keep them to a budget."""
        if self.platform == "cpu":
            return CpuMemory(budget_bytes, self.local_count)
        return GpuMemory([self.first])

    def agreed_max(self, value: float) -> float:
        """Return the largest `value` on any host, so that all hosts come to the same plan."""
        if not self.spans_hosts:
            return value
        as_words = np.array([value], np.float64).view(np.int32)  # JAX may not have 64 bits on.
        return float(np.asarray(multihost_utils.process_allgather(as_words)).view(np.float64).max())

    def _agreed_min(self, count: int) -> int:
        return -int(self.agreed_max(-count))
