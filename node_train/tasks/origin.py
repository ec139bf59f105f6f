"""Keeps the digits of data that lie far from zero, such as map coordinates or timestamps.

JAX rounds an array to float32 as it takes it. So such data have an origin taken off in NumPy first,
and their model keeps that origin. Other data have none, and their models take any array.
"""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..data.spread import Moments, pieces

Model = TypeVar("Model")
# The share of a standard deviation by which float32's numbers may be apart.
_COARSEST = 1e-3


def origin_of(x: np.ndarray, found: Moments) -> tuple[float, ...]:
    """Return the means of `x` if JAX's rounding would blur it, and otherwise an empty tuple."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    is_coarse = np.finfo(dtype).eps * np.abs(found.mean) > _COARSEST * found.std
    if not (is_coarse & ~found.is_constant).any():
        return ()
    is_exact = all(np.array_equal(part.astype(dtype), part, equal_nan=True) for part in pieces(x))
    return () if is_exact else tuple(found.mean.tolist())


def moved(x: np.ndarray, origin: tuple[float, ...], axis: int) -> np.ndarray:
    """Return `x` less the origin, which has a number for each place along `axis`."""
    return x - np.reshape(origin, (-1, *[1] * (x.ndim - 1 - axis % x.ndim))) if origin else x


def from_origin(x: ArrayLike, origin: tuple[float, ...], axis: int) -> Float[Array, "..."]:
    """Return a model's input less its origin, and refuse one that JAX has rounded already."""
    if origin and isinstance(x, jax.Array) and x.dtype != np.float64:
        raise ValueError(
            f"This model's data lie near {list(origin)}, where float32 cannot hold their digits, "
            "and JAX has already rounded this input. Give a NumPy array, outside jit and vmap. Or "
            "subtract model.origin in NumPy, and use dataclasses.replace(model, origin=())."
        )
    if not origin:
        return jnp.asarray(x, float)
    is_exact = isinstance(x, jax.Array)
    return jnp.asarray(moved(x if is_exact else np.asarray(x, float), origin, axis), float)  # pyright: ignore[reportArgumentType]


def at_origin(model: Model) -> Model:
    """Return the model for data from which its origin has been taken off."""
    return dataclasses.replace(model, origin=())  # pyright: ignore[reportArgumentType]
