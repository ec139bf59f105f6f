"""Reads a budget as bytes, and defines `BudgetError` and `nt.reserve`."""

import numbers
import re
import warnings
from collections.abc import Callable
from typing import Any

from ..backend.cpu import memory as cpu_memory
from ..backend.gpu import memory as gpu_memory
from ..units import format_bytes

Budget = int | str

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_AUTO_SHARE = 0.9
_OVERSIZE_FACTOR, _OVERSIZE_BYTES = 2, 2**30


class BudgetError(MemoryError):
    """Raised when no way of computing a step fits its budget.

    Its attribute `minimum_bytes` is a budget that the step does fit.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return self.args[0]


def parse_budget(budget: Budget, free_bytes: Callable[[], int]) -> int:
    """Return the budget in bytes. `free_bytes` is called only for a share or for "auto"."""
    whole = isinstance(budget, numbers.Real) and float(budget).is_integer()
    text = str(int(budget) if whole and not isinstance(budget, bool) else budget).strip().lower()
    if text == "auto":
        return int(_AUTO_SHARE * free_bytes())
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z%]*)", text):
        amount, unit = float(match[1]), match[2]
        if unit == "%" and 0 < amount <= 100:
            return int(amount / 100 * free_bytes())
        if unit in _UNITS and amount * _UNITS[unit] >= 1 and (unit or amount.is_integer()):
            return round(amount * _UNITS[unit])
    raise ValueError(
        f"Cannot read the budget {budget!r}. Give a whole number of bytes, a size such as "
        '"8GiB" or "500 MB", a share of free memory up to "100%", or "auto".'
    )


def free_bytes(device: Any) -> int | None:
    """Return the free memory of a device, or None if the device does not report it."""
    free = gpu_memory.free_bytes(device)
    return cpu_memory.free_bytes() if free is None and device.platform == "cpu" else free


def reserve(budget: Budget = "auto", *, devices: int = 1) -> Budget:
    """Make JAX take only what `budget` needs from each GPU, and not its usual 75% of the GPU.

    Call it before making any array, and give its result to `nt.fit` or `nt.plan` as the budget.
    It does nothing without an NVIDIA GPU and JAX's support for it, or if you have set JAX's
    allocator yourself. Until JAX has started, a later call replaces an earlier one.

    Args:
        budget: A size, a share of what is free on the GPU now, or "auto" for 90% of that.
        devices: How many GPUs will be used.

    Returns:
        The budget in bytes, or unchanged if nothing was done.
    """
    parse_budget(budget, lambda: 0)
    if not (gpus := gpu_memory.gpus_to_reserve()[:devices]):
        return budget
    if gpu_memory.backends_are_initialized():
        warnings.warn(
            "nt.reserve has no effect, because JAX has started already. Call it before making any "
            "array or asking for jax.devices().",
            stacklevel=2,
        )
        return budget
    fullest = min(gpus, key=lambda gpu: gpu.free_bytes)
    room_bytes = fullest.free_bytes - gpu_memory.CONTEXT_BYTES
    if room_bytes < gpu_memory.SLACK_BYTES:
        raise MemoryError(
            f"Only {format_bytes(fullest.free_bytes)} is free on the {fullest.name}, which is too "
            "little to start. Stop other programs on it, or choose another GPU with "
            "CUDA_VISIBLE_DEVICES."
        )
    budget_bytes = parse_budget(budget, lambda: room_bytes)
    gpu_memory.size_pool(budget_bytes, room_bytes, min(gpu.total_bytes for gpu in gpus))
    return budget_bytes


def oversized(device: Any, budget_bytes: int) -> str | None:
    """Return a warning if JAX by default holds far more of the GPU than the budget."""
    pool_bytes = (device.memory_stats() or {}).get("pool_bytes") or 0
    if (
        gpu_memory.user_configured_allocator()
        or pool_bytes <= _OVERSIZE_FACTOR * budget_bytes + _OVERSIZE_BYTES
    ):
        return None
    return (
        f"JAX holds {format_bytes(pool_bytes)} of the GPU for a budget of "
        f"{format_bytes(budget_bytes)}, and no other program can use it. Call nt.reserve(budget) "
        "before making any array."
    )


def limit_advice() -> str:
    """Return advice on JAX's memory pool, for a GPU that has less free than the budget."""
    if gpu_memory.user_configured_allocator():
        return ""
    if gpu_memory.is_reserved():
        return " nt.reserve has sized JAX's pool. Give it this budget, before JAX starts."
    return " JAX starts with 75% of a GPU unless nt.reserve(budget) is called first."
