"""Refuses a model or an array that cannot fit, from its shape and before it is made."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core

from .adjoints import trees
from .backend.cpu.memory import free_bytes
from .units import format_bytes

T = TypeVar("T")
# Drawing random weights, or converting an array, holds several of its size at once.
_COPIES = 4
# So little is soon made, and the plan can then give the exact budget that it needs.
_SMALL_BYTES = 2**27
# One unoptimised program draws slowly, and compiles each array's draw, however many share a shape.
_SMALL_MODEL_BYTES, _FEW_ARRAYS = 2**23, 16


def require_room(
    what: str, size_bytes: int, keys: Mapping[str, Any], budget_bytes: int | None = None
) -> None:
    """`keys` are the settings that decide the size, with their values."""
    if size_bytes <= _SMALL_BYTES:
        return
    if budget_bytes is not None and size_bytes > budget_bytes:
        limit = f"the budget is {format_bytes(budget_bytes)}"
    elif _COPIES * size_bytes > (free := free_bytes()):
        limit = f"there is room to make {format_bytes(free // _COPIES)}"
    else:
        return
    sizes = sorted(((v, k) for k, v in keys.items() if type(v) is int), reverse=True)
    named = " or ".join(f"{key}={value}" for value, key in sizes[:2] if value > 1)
    raise ValueError(
        f"{what} would take {format_bytes(size_bytes)}, and {limit}. Lower {named or 'its size'}."
    )


def built(
    what: str, build: Callable[[], T], keys: Mapping[str, Any], budget_bytes: int | None = None
) -> T:
    """The model that `build` returns, if there is room for its weights."""
    shapes = eqx.filter(eqx.filter_eval_shape(build), lambda x: type(x) is jax.ShapeDtypeStruct)
    require_room(what, weight_bytes := trees.size_bytes(shapes), keys, budget_bytes)
    is_small = weight_bytes <= _SMALL_MODEL_BYTES and len(jax.tree.leaves(shapes)) <= _FEW_ARRAYS
    if not is_small or isinstance(jax.random.key(0), jax.core.Tracer):
        return build()
    # Op by op, each shape of weight would have its random draw optimised for up to a second.
    quickly: dict[str, Any] = {"compiler_options": {"xla_backend_optimization_level": 0}}
    return eqx.filter_jit(build, **quickly)()
