"""Notices arrays whose axes were saved in another order, and parts on another scale."""

import warnings

import numpy as np
from jaxtyping import Float, Shaped

from .spread import is_constant

# About so many numbers of an array are looked at.
_MOST_NUMBERS = 2**21
# An axis is that of time if neighbours differ this many times less along it than along the other.
_SMOOTHER = 4
# Fewer samples or places than this show nothing about smoothness.
_FEWEST = 8
# A typical held-out sample may spread this many times more, or less, than nearly all of training.
_SPREAD_FACTOR = 1.5
# A system may well be tested at another amplitude, but seldom at this many times more or less.
_RANGE_FACTOR = 8
# The share of training samples that count as odd, at each end, if the other part has enough.
_ODD_SHARE, _ENOUGH_SAMPLES = 0.05, 10


def _some(x: np.ndarray) -> np.ndarray:
    count = min(len(x), max(_MOST_NUMBERS // x[0].size, 2 * _ENOUGH_SAMPLES))
    return x[np.linspace(0, len(x) - 1, count).astype(int)].astype(float)


def may_have_time_last(x: Shaped[np.ndarray, "series times channels"]) -> bool:
    """Return whether `x` may well have been saved as [series, channels, times].

    Padding with NaN decides that, or else one axis being much the smoother, or else the longer.
    """
    x, (rows, columns) = _some(x), x.shape[1:]
    if columns == 1:
        return False
    is_blank = np.isnan(x)
    is_padded = is_blank[:, -1].all(1).any(), is_blank[:, :, -1].all(1).any()
    # A last channel that some series lack looks like padding too, but only like one place of it.
    if is_padded[0] != is_padded[1] and is_blank[:, -2:, -2:].all((1, 2)).any():
        return bool(is_padded[1])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        # Across the series if there are enough, so that a channel's own level and unit drop out.
        varied = x - np.nanmean(x, 0) if len(x) >= _FEWEST else x - np.nanmean(x)
        varied = varied / np.nanstd(varied, 0 if len(x) >= _FEWEST else None)
        varied[~np.isfinite(varied)] = np.nan
        down, across = (np.nanmean(np.diff(varied, axis=axis) ** 2) for axis in (1, 2))
    if rows < columns:
        return not (rows >= _FEWEST and len(x) >= _FEWEST and _SMOOTHER * down < across)
    return bool(columns >= _FEWEST and len(x) >= _FEWEST and _SMOOTHER * across < down)


def _levels_and_spreads(x: np.ndarray) -> Float[np.ndarray, "2 samples channels"]:
    rows = x.reshape(*x.shape[:2], -1)
    return np.stack([np.nanmean(rows, 2), np.nanstd(rows, 2)])


def other_scale(
    train: Shaped[np.ndarray, "samples channels *space"],
    other: Shaped[np.ndarray, "others channels *places"],
) -> str | None:
    """Say how a typical sample of `other` lies far outside those of `train`, if it does."""
    train, other = _some(train), _some(other)
    share, pooled = _ODD_SHARE * (len(other) >= _ENOUGH_SAMPLES), (0, *range(2, train.ndim))
    # A channel that is all NaN gives NaN, which is neither too low nor too high.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, usual, high = np.nanquantile(_levels_and_spreads(train), [share, 0.5, 1 - share], 1)
        level, spread = np.nanmedian(_levels_and_spreads(other), 1)
        std = np.nanstd(train, pooled)
    is_off = (level < low[0] - std) | (level > high[0] + std)
    is_off |= (_SPREAD_FACTOR * spread < low[1]) | (spread > _SPREAD_FACTOR * high[1] + 0.1 * std)
    for channel in np.flatnonzero(is_off & ~is_constant(train, pooled)):
        where = f" in channel {channel}" * (len(level) > 1)
        return (
            f"a typical sample has the mean {level[channel]:.4g} and the spread "
            f"{spread[channel]:.4g}{where}, against {usual[0, channel]:.4g} and "
            f"{usual[1, channel]:.4g} in training"
        )
    return None


def other_range(
    train: Float[np.ndarray, " rows"], other: Float[np.ndarray, " others"]
) -> str | None:
    """Say how a column of a held-out record lies far outside that of training, if it does."""
    train, other = train[~np.isnan(train)], other[~np.isnan(other)]
    if not (len(train) and len(other)) or is_constant(train).all():
        return None
    width, size = np.ptp(train), np.abs(train).max()
    is_moved = not train.min() - width <= np.median(other) <= train.max() + width
    is_smaller = _RANGE_FACTOR * np.abs(other).max() < size and not is_constant(other).all()
    if is_moved or is_smaller or np.ptp(other) > _RANGE_FACTOR * width:
        return (
            f"it runs from {other.min():.4g} to {other.max():.4g}, against {train.min():.4g} to "
            f"{train.max():.4g}"
        )
    return None
