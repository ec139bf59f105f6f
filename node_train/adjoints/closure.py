"""Makes the arrays that a function closes over into its arguments."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .call import UnsupportedError


def close(fn: Callable, *example: PyTree) -> tuple[Callable, list[Array]]:
    """`fn` as a function of the arrays that it closes over and its arguments, and those arrays."""
    closed = eqx.filter_closure_convert(fn, *example)
    if jax.make_jaxpr(lambda: closed(*example) and None)().effects:
        raise UnsupportedError("side effects, such as printing, inside the solve")
    arrays, static = eqx.partition(closed, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return (lambda leaves, *args: eqx.combine(structure.unflatten(leaves), static)(*args)), leaves


def strong(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)
