"""Sizes the pool that JAX's allocator takes from a card."""

import math
import os
import warnings
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from .budget import PREALLOCATE, Budget, format_bytes, parse_budget
from .cards import has_cuda_plugin, visible_cards

# Outside the pool: the CUDA context, and the code of cuDNN and cuBLAS. This is an estimate.
CONTEXT_BYTES = 2**30
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_FRACTIONS = (_FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION")
_SETTINGS = (*_FRACTIONS, PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR")
# The autotuner puts red zones around its buffers, and a pool with no slack fails by fragmentation.
_SLACK_SHARE, _SLACK_BYTES = 0.05, 64 * 2**20
_OVERSIZE_FACTOR, _OVERSIZE_BYTES = 2, 2**30


def _is_configured() -> bool:
    return any(os.environ.get(name) for name in _SETTINGS)


def may_use_cuda() -> bool:
    platforms = jax.config.jax_platforms  # pyright: ignore[reportAttributeAccessIssue]
    is_allowed = not platforms or not {"cuda", "gpu"}.isdisjoint(platforms.split(","))
    return is_allowed and has_cuda_plugin()


def reserve(budget: Budget = "auto", *, devices: int = 1) -> Budget:
    """Make JAX take only what `budget` needs from each GPU, and not its usual 75% of the card.

    Call it before making any array, and give its result to `nt.fit` or `nt.plan` as the budget.
    It does nothing without an NVIDIA card and JAX's support for it, or if you have set JAX's
    allocator yourself.

    Args:
        budget: A size, a share of what is free on the card now, or "auto" for 90% of that.
        devices: How many cards will be used.

    Returns:
        The budget in bytes, or unchanged if nothing was done.
    """
    parse_budget(budget, lambda: 0)
    cards = visible_cards()[:devices] if may_use_cuda() and not _is_configured() else []
    if not cards:
        return budget
    if backends_are_initialized():
        warnings.warn(
            "nt.reserve has no effect, because JAX has started already. Call it before making any "
            "array or asking for jax.devices().",
            stacklevel=2,
        )
        return budget
    fullest = min(cards, key=lambda card: card.free_bytes)
    room_bytes = fullest.free_bytes - CONTEXT_BYTES
    if room_bytes < _SLACK_BYTES:
        raise MemoryError(
            f"Only {format_bytes(fullest.free_bytes)} is free on the {fullest.name}, which is too "
            "little to start. Stop other programs on it, or choose another card with "
            "CUDA_VISIBLE_DEVICES."
        )
    budget_bytes = parse_budget(budget, lambda: room_bytes)
    pool_bytes = min(math.ceil((1 + _SLACK_SHARE) * budget_bytes) + _SLACK_BYTES, room_bytes)
    os.environ[_FRACTION] = f"{pool_bytes / min(card.total_bytes for card in cards):.9f}"
    return budget_bytes


def oversized(device: Any, budget_bytes: int) -> str | None:
    """A warning, if JAX holds far more of the card than the budget and nobody asked for that."""
    pool_bytes = (device.memory_stats() or {}).get("pool_bytes") or 0
    if _is_configured() or pool_bytes <= _OVERSIZE_FACTOR * budget_bytes + _OVERSIZE_BYTES:
        return None
    return (
        f"JAX holds {format_bytes(pool_bytes)} of the card for a budget of "
        f"{format_bytes(budget_bytes)}, and no other program can use it. Call nt.reserve(budget) "
        "before making any array."
    )


def limit_advice() -> str:
    """For when the device has less free than the budget."""
    if _is_configured():
        return ""
    return " JAX takes at most 75% of a card unless nt.reserve(budget) is called first."
