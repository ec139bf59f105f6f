"""Measures the sizes of a part's values and changes, and whether its grid wraps round."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .parts import Part

# Across the ends of a periodic axis, the field bends within this factor of how it does beside them.
_LIKE_THE_INSIDE = 4.0


class Statistics(NamedTuple):
    """Each channel's mean and spread, and its root mean square change from frame to frame."""

    mean: Float[np.ndarray, " channels"]
    std: Float[np.ndarray, " channels"]
    change: Float[np.ndarray, " channels"]
    # For each axis of the grid.
    is_periodic: tuple[bool, ...]


def statistics_of(part: Part) -> Statistics:
    """Read the part once, a block at a time."""
    dims = len(part.source.space)
    axes = (0, *range(2, 2 + dims))
    # Sums around one value of each channel keep the digits of data that lie far from zero.
    origin = part.source.frames(part.runs[0], part.start, part.start + 1)[:, :, *[slice(1)] * dims]
    count, sums, squares, changes, bends = 0, 0.0, 0.0, 0.0, 0.0
    for block in part.blocks():
        block -= origin
        later = block[1:]
        count += later[:, 0].size
        sums, squares = sums + later.sum(axes), squares + np.sum(later**2, axes)
        changes = changes + np.sum(np.diff(block, axis=0) ** 2, axes)
        bends = bends + np.stack([_bends(later, 2 + axis) for axis in range(dims)])
    mean, change = np.divide(sums, count), np.sqrt(np.divide(changes, count))
    std = np.sqrt(np.maximum(np.divide(squares, count) - mean**2, 0))
    mean = mean + origin.ravel()
    # A constant has no spread, so its own size has to do.
    std = np.where(std > 0, std, np.maximum(np.abs(mean), 1))
    across, inside = np.sum(bends / std**2, -1).T
    is_periodic = (across < _LIKE_THE_INSIDE * inside) & (inside < _LIKE_THE_INSIDE * across)
    return Statistics(mean, std, change, tuple(is_periodic.tolist()))


def _bends(block: np.ndarray, axis: int) -> Float[np.ndarray, "2 channels"]:
    """Return the summed squares of second differences across an axis's ends, and beside them."""
    seam = np.take(block, np.arange(-3, 3), axis, mode="wrap")
    squares = np.moveaxis(np.diff(seam, 2, axis) ** 2, (axis, 1), (0, 1))
    sums = squares.reshape(*squares.shape[:2], -1).sum(-1)
    return np.stack([sums[1] + sums[2], sums[0] + sums[3]])
