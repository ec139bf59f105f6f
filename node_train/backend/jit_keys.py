"""All that `jax.jit` looks at, beside static arguments, before it reuses a compiled program."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.array import ArrayImpl


def jit_key(arrays: Sequence[Any]) -> Hashable:
    """Return a value that is equal for two calls only if `jit` would run one program for both.

    It holds JAX's own key of its settings, and each array's type and committed sharding.
    """
    return config.trace_context(), tuple(map(_of_array, arrays))


def _of_array(x: Any) -> tuple:
    """Return the shape, dtype, weak type and committed sharding of one argument."""
    # This is asked at every call, and `typeof` and an array's public attributes are much slower.
    if type(x) is ArrayImpl:
        aval = x.aval
        return aval.shape, aval.dtype, aval.weak_type, x.sharding if x._committed else None
    aval = jax.typeof(x)
    kind = aval if isinstance(x, jax.Ref) else aval.dtype
    is_placed = getattr(x, "committed", True)
    return aval.shape, kind, aval.weak_type, getattr(x, "sharding", None) if is_placed else None
