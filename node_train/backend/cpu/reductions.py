"""Merges the neighbouring axes of a long reduction, which a CPU then sums several times faster.

XLA sums a long axis in windows of 32 elements. With several such axes, as in an image, the windows
are padded squares that are read with gaps.
"""

import itertools
import math
from typing import Any

import jax
from jaxtyping import Array

PRIMITIVES = (jax.lax.reduce_sum_p, jax.lax.reduce_max_p, jax.lax.reduce_min_p)
_WINDOW = 32


def _runs(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[tuple[bool, list[int]]]:
    """Return the stretches of `shape`, each with whether it is reduced."""
    runs = itertools.groupby(enumerate(shape), lambda axis: axis[0] in axes)
    return [(is_reduced, [size for _, size in run]) for is_reduced, run in runs]


def gains_from_merging(shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Return whether a reduction ends in several axes, of which one is summed in windows."""
    is_reduced, sizes = _runs(shape, axes)[-1] if shape else (False, [])
    return is_reduced and sum(size > 1 for size in sizes) > 1 and max(sizes) > _WINDOW


def merged(primitive: Any, x: Array, *, axes: tuple[int, ...], **params: Any) -> Array:
    """Return `primitive.bind(x, axes=axes, **params)`, with the last axes merged into one."""
    last = _runs(x.shape, axes)[-1][1]
    first = x.ndim - len(last)
    flat = x.reshape(*x.shape[:first], math.prod(last))
    return primitive.bind(flat, axes=tuple(axis for axis in axes if axis <= first), **params)
