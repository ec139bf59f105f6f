"""Computes a traced array while it is being traced, if it depends on no argument.

Under `jit`, even `jnp.arange(5)` is a tracer. This follows the private links from a tracer to the
operation that made it.
"""

from typing import Any

import jax
import jax.core
import numpy as np
from jax._src.interpreters.partial_eval import DynamicJaxprTracer

# A grid of times takes only a few, and anything longer could be slow to run one by one.
_MOST_OPERATIONS = 32


class _UnknownError(Exception):
    pass


def known_value(x: Any) -> np.ndarray | None:
    """Return the value of an array or tracer, or None if only running the program gives it."""
    made: dict[int, list[Any]] = {}
    visited: set[int] = set()

    def value(x: Any) -> Any:
        if not isinstance(x, jax.core.Tracer):
            return x
        if not isinstance(x, DynamicJaxprTracer):
            raise _UnknownError
        if (constant := x.get_const()) is not None:
            return value(constant)
        visited.add(id(maker := x.parent))
        if maker is None or maker.effects or len(visited) > _MOST_OPERATIONS:
            raise _UnknownError
        if id(maker) not in made:
            primitive, operands = maker.primitive, list(map(value, maker.in_tracers))
            results = primitive.bind(*operands, **primitive.get_bind_params(maker.params))
            made[id(maker)] = results if primitive.multiple_results else [results]
        return made[id(maker)][maker.outvars.index(x.val)]  # pyright: ignore[reportArgumentType]

    try:
        with jax.core.eval_context():
            return np.asarray(value(x))
    except _UnknownError:
        return None
