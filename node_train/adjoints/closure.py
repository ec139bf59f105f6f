"""Makes the arrays that a function closes over into its arguments."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, PyTree

from .call import UnsupportedError


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of `jaxpr` and of all that is nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _is_collective(equation: JaxprEqn) -> bool:
    axes = jax.tree.leaves(equation.params.get("axes"))
    return "axis_name" in equation.params or any(isinstance(axis, str) for axis in axes)


def close(fn: Callable, *example: PyTree) -> tuple[Callable, list[Array]]:
    """`fn` as a function of the arrays that it closes over and its arguments, and those arrays."""
    closed = eqx.filter_closure_convert(fn, *example)
    traced = jax.make_jaxpr(lambda: closed(*example) and None)()
    if any(map(_is_collective, equations(traced.jaxpr))):
        feature = "collectives over a named axis, such as batch norm's, inside the solve"
        raise UnsupportedError(feature, defeats_checkpoints=True)
    if traced.effects:
        raise UnsupportedError("side effects, such as printing, inside the solve")
    arrays, static = eqx.partition(closed, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return (lambda leaves, *args: eqx.combine(structure.unflatten(leaves), static)(*args)), leaves


def strong(tree: PyTree) -> PyTree:
    def one(x: Any) -> Array:
        x = jnp.asarray(x)
        return jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x

    return jax.tree.map(one, tree)
