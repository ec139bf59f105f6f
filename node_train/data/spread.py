"""The means and spreads of arrays that are too large to convert to floats at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# So many numbers are converted to floats at a time, as all would take 8 times their size.
_PIECE_SIZE = 2**22
# Values that are no more roundings apart than this are one value.
_ROUNDINGS = 4


class Moments(NamedTuple):
    mean: Float[np.ndarray, " columns"]
    # For a constant this is the rounding error of the mean, which is seldom zero.
    std: Float[np.ndarray, " columns"]
    is_constant: Bool[np.ndarray, " columns"]


def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of `x` as float64, a few million numbers at a time."""
    rows = max(_PIECE_SIZE // x[0].size, 1)
    return (x[start : start + rows].astype(float) for start in range(0, len(x), rows))


def moments(x: np.ndarray, axis: Any = None) -> Moments:
    """Return the moments of the values that are not NaN. `axis` must include the first."""
    count = np.maximum(sum(np.sum(~np.isnan(piece), axis, keepdims=True) for piece in pieces(x)), 1)
    mean = sum(np.nansum(piece, axis, keepdims=True) for piece in pieces(x)) / count
    squares = sum(np.nansum((piece - mean) ** 2, axis, keepdims=True) for piece in pieces(x))
    return Moments(np.ravel(mean), np.ravel(np.sqrt(squares / count)), is_constant(x, axis))


def is_constant(x: np.ndarray, axis: Any = None) -> Bool[np.ndarray, " columns"]:
    """Return whether the values along `axis`, NaN aside, differ by no more than rounding."""
    low, high = (np.ravel(end.reduce(x, axis)).astype(float) for end in (np.fmin, np.fmax))
    # Half precision is so coarse that a few of its steps can be a real signal.
    precision = np.finfo(np.float32 if x.dtype == np.float32 else float).eps
    return ~(high - low > _ROUNDINGS * precision * np.maximum(np.abs(low), np.abs(high)))
