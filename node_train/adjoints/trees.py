"""Arithmetic and storage for pytrees whose leaves start with a batch's axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

# One time for a batch that shares a time grid, or one for each sample.
Time = Float[Array, "*grids"]


def per_sample(scalar: Array, like: Array) -> Array:
    """Line one number for each sample up with the leading axes of `like`."""
    return jnp.reshape(scalar, jnp.shape(scalar) + (1,) * (like.ndim - jnp.ndim(scalar)))


def select(where: Bool[Array, "*grids"], a: PyTree, b: PyTree) -> PyTree:
    """Return `a` for the samples for which `where` holds, and `b` for the others."""
    return jax.tree.map(lambda x, y: jnp.where(per_sample(where, x), x, y), a, b)


def scale(weight: Any, tree: PyTree) -> PyTree:
    """Multiply `tree` by `weight`, which is one number or one for each sample."""
    return jax.tree.map(lambda x: per_sample(jnp.asarray(weight, x.dtype), x) * x, tree)


def add(*trees: PyTree) -> PyTree:
    """Return the sum of those `trees` that are not None, or None if all are."""
    present = [tree for tree in trees if tree is not None]
    return jax.tree.map(lambda x, *rest: sum(rest, x), *present) if present else None


def combine(weights: Sequence[Any] | np.ndarray, trees: Sequence[PyTree]) -> PyTree:
    """Return the weighted sum of `trees` without static zero weights, or None if all are such."""
    pairs = zip(weights, trees, strict=False)
    return add(*(scale(w, tree) for w, tree in pairs if isinstance(w, jax.Array) or w != 0))


def dot(a: PyTree, b: PyTree, solve_times: Time) -> Time:
    """Return the inner product, summed over the samples that share each time in `solve_times`."""
    products = jax.tree.leaves(jax.tree.map(jnp.multiply, a, b))
    sums = [
        x.sum(tuple(range(solve_times.ndim, x.ndim))).real.astype(solve_times.dtype)
        for x in products
    ]
    return add(*sums)


def strict_product(weight: Array, x: Array) -> Array:
    """Return `weight * x`, but zero where the weight is, even if `x` is not finite there."""
    return jnp.where(weight == 0, 0, weight * x)


def tangent(x: Array) -> Array:
    """Return zero, with the derivative of `x`."""
    return x - jax.lax.stop_gradient(x)


def zeros_like(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)


def at(store: PyTree, index: Array) -> PyTree:
    """Return row `index` of every leaf of `store`."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(
            x, index, keepdims=False, allow_negative_indices=False
        ),
        store,
    )


def put(store: PyTree, index: Array, value: PyTree) -> PyTree:
    """Return `store` with `value` as row `index` of every leaf."""
    return jax.tree.map(
        lambda x, v: jax.lax.dynamic_update_index_in_dim(
            x, v, index, 0, allow_negative_indices=False
        ),
        store,
        value,
    )


def allocate(count: int, like: PyTree) -> PyTree:
    """Return an uninitialised store of `count` rows, each shaped as `like`."""
    return jax.tree.map(lambda x: jax.lax.empty((count, *x.shape), x.dtype), like)


def is_narrow(x: Array) -> bool:
    """Return whether `x` is a float of less than 32 bits, too few to add many terms up in."""
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def widened(tree: PyTree) -> PyTree:
    """Return `tree` with its floats of less than 32 bits cast to float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_narrow(x) else x, tree)


def accumulate(total: PyTree, part: PyTree) -> PyTree:
    """Return `total + part` in the dtypes of `total`, which may be `widened`.

    `part` may have None in place of a leaf.
    """
    return jax.tree.map(lambda x, y: x if y is None else x + y.astype(x.dtype), total, part)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: x.astype(y.dtype), tree, like)


def size_bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def cotangents(like: PyTree, bars: PyTree) -> PyTree:
    """Return `bars`, with zeros as in `like` for each None, which marks an unused output."""
    return jax.tree.map(lambda x, bar: jnp.zeros_like(x) if bar is None else bar, like, bars)
