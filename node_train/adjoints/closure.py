"""Makes the arrays that a function closes over into its arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jaxtyping import Array, PyTree

from ..backend.jaxprs import equations
from .call import UnsupportedError


def _is_collective(equation: JaxprEqn) -> bool:
    axes = jax.tree.leaves(equation.params.get("axes"))
    return "axis_name" in equation.params or any(isinstance(axis, str) for axis in axes)


def has_collectives(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has a collective, such as `psum`, over a named axis."""
    return any(map(_is_collective, equations(jaxpr)))


@dataclasses.dataclass(frozen=True, eq=False)
class Closed:
    """A closure-converted function. It takes the arrays it closed over, then its own arguments."""

    jaxpr: Jaxpr
    # The shapes of its results.
    like: PyTree
    static: PyTree

    def __call__(self, arrays: list[Array], *args: PyTree) -> PyTree:
        given = filter(eqx.is_array, jax.tree.leaves(args))
        # A constant would come as Python's own number.
        results = map(jnp.asarray, jax.core.eval_jaxpr(self.jaxpr, arrays, *given))
        return eqx.combine(jax.tree.structure(self.like).unflatten(results), self.static)


def close(fn: Callable, *example: PyTree) -> tuple[Closed, list[Array]]:
    """Trace `fn` on `example`, and return it as a `Closed` with the arrays that it closes over."""
    # Not Equinox's closure conversion, whose result refuses to be called inside `shard_map`.
    traced, like, static = eqx.filter_make_jaxpr(fn)(*example)
    if has_collectives(traced.jaxpr):
        feature = "collectives over a named axis, such as batch norm's, inside the solve"
        raise UnsupportedError(feature, defeats_checkpoints=True)
    if traced.effects:
        raise UnsupportedError("side effects, such as printing, inside the solve")
    return Closed(traced.jaxpr, like, static), list(traced.consts)


def has_custom_vjp_apart_from(jaxpr: Jaxpr, marked: Sequence[bool]) -> bool:
    """Return whether some `custom_vjp` in `jaxpr` depends on none of the marked inputs.

    `marked` has a flag for each of the jaxpr's last inputs.
    """
    follows = {v for v, flag in zip(jaxpr.invars[::-1], marked[::-1], strict=False) if flag}
    for equation in jaxpr.eqns:
        reads = [isinstance(v, Var) and v in follows for v in equation.invars]
        if equation.primitive.name == "custom_vjp_call":
            if not any(reads):
                return True
        elif any(has_custom_vjp_apart_from(j, reads) for j in jaxprs_in_params(equation.params)):
            return True
        follows.update(equation.outvars if any(reads) else ())
    return False


def strong(tree: PyTree) -> PyTree:
    """Return `tree` with every leaf as an array that is not weakly typed."""

    def one(x: Any) -> Array:
        x = jnp.asarray(x)
        return jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x

    return jax.tree.map(one, tree)
