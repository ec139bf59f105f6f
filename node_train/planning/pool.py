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
# What we set it to, which tells it from the user's own setting, also in a child process.
_OUR_FRACTION = "NODE_TRAIN_MEM_FRACTION"
_OTHER_SETTINGS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR")
# The autotuner pads each operand with 8 MiB on both sides, which a small pool has no room for.
_PADDING_FLAG, _PADDING_BYTES = "--xla_gpu_redzone_padding_bytes", 2**16
# The autotuner puts red zones around its buffers, and a pool with no slack fails by fragmentation.
_SLACK_SHARE, _SLACK_BYTES = 0.05, 64 * 2**20
_OVERSIZE_FACTOR, _OVERSIZE_BYTES = 2, 2**30


def _is_reserved() -> bool:
    return _FRACTION in os.environ and os.environ[_FRACTION] == os.environ.get(_OUR_FRACTION)


def _is_configured() -> bool:
    """By the user."""
    names = _OTHER_SETTINGS if _is_reserved() else (_FRACTION, *_OTHER_SETTINGS)
    return any(os.environ.get(name) for name in names)


def may_use_cuda() -> bool:
    platforms = jax.config.jax_platforms  # pyright: ignore[reportAttributeAccessIssue]
    is_allowed = not platforms or not {"cuda", "gpu"}.isdisjoint(platforms.split(","))
    return is_allowed and has_cuda_plugin()


def reserve(budget: Budget = "auto", *, devices: int = 1) -> Budget:
    """Make JAX take only what `budget` needs from each GPU, and not its usual 75% of the card.

    Call it before making any array, and give its result to `nt.fit` or `nt.plan` as the budget.
    It does nothing without an NVIDIA card and JAX's support for it, or if you have set JAX's
    allocator yourself. Until JAX has started, a later call replaces an earlier one.

    Args:
        budget: A size, a share of what is free on the card now, or "auto" for 90% of that.
        devices: How many cards will be used.

    Returns:
        The budget in bytes, or unchanged if nothing was done.
    """
    parse_budget(budget, lambda: 0)
    if _is_reserved() and _is_configured():
        del os.environ[_FRACTION]  # Inherited, and JAX refuses to have two fractions.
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
    fraction = pool_bytes / min(card.total_bytes for card in cards)
    os.environ[_FRACTION] = os.environ[_OUR_FRACTION] = f"{fraction:.9f}"
    if _PADDING_FLAG not in (flags := os.environ.get("XLA_FLAGS", "")) and not os.path.isfile(
        flags
    ):
        os.environ["XLA_FLAGS"] = f"{flags} {_PADDING_FLAG}={_PADDING_BYTES}".strip()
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
    if _is_reserved():
        return " nt.reserve has sized JAX's pool. Give it this budget, before JAX starts."
    return " JAX starts with 75% of a card unless nt.reserve(budget) is called first."
