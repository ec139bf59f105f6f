"""Tells rows that are out of order, which may be sorted, from a clock that steps back."""

import numpy as np
from jaxtyping import Bool, Float, Int

# A shuffled table changes direction every other row, and a log's stretches are longer than this.
_LONG_STRETCH = 8
# How far a step of an evenly sampled log may be from the usual one.
_JITTER = 0.25


def first_step_back(
    times: Float[np.ndarray, " rows"],
    series: Int[np.ndarray, " rows"],
    among: Bool[np.ndarray, " rows"],
    can_wrap: bool,
) -> tuple[int, int] | None:
    """The rows before and after a step against the direction of a series' long stretches.

    Only the rows `among` count. `can_wrap` is false for full dates, which never start over.
    """
    rows = np.flatnonzero(among)
    rows = rows[np.argsort(series[rows], kind="stable")]
    times, series = times[rows], series[rows]
    moves = np.sign(np.diff(times)) * (np.diff(series) == 0)
    # Some loggers write the newest row first.
    direction = np.where(np.bincount(series[1:], moves) < 0, -1, 1)
    is_back = moves * direction[series[1:]] < 0
    if not is_back.any() or _is_shuffled(is_back.sum(), np.abs(moves).sum()):
        return None
    for one in np.unique(series[1:][is_back]):
        start, end = np.searchsorted(series, [one, one + 1])
        if (at := _step_back(direction[one] * times[start:end], can_wrap)) is not None:
            return int(rows[start + at]), int(rows[start + at + 1])
    return None


def _is_shuffled(steps_back: int, steps: int) -> bool:
    return _LONG_STRETCH * steps_back > steps


def _step_back(times: Float[np.ndarray, " rows"], can_wrap: bool) -> int | None:
    steps, ordered = np.diff(times), np.sort(times)
    backs = np.flatnonzero(steps < 0)
    if len(backs) > 1 and _is_shuffled(len(backs), len(steps)):
        return None
    # Blocks that fit together without a seam were only put in the wrong order. Two such blocks are
    # also what a clock leaves that has gone round once.
    is_seamless = np.allclose(np.diff(ordered), np.median(steps[steps > 0]), _JITTER, 0)
    if is_seamless and (len(backs) > 1 or not can_wrap):
        return None
    padded = np.concatenate([[-np.inf], times, [np.inf]])

    def is_stray(rows: Int[np.ndarray, " backs"]) -> Bool[np.ndarray, " backs"]:
        """Whether the clock goes on after each of these rows as if it were not there."""
        ranks = np.searchsorted(ordered, times[rows])
        is_inside = (abs(ranks - rows) <= 1) | ((ranks > 1) & (ranks < len(times) - 2))
        return (padded[rows] <= padded[rows + 2]) & is_inside

    backs = backs[~is_stray(backs) & ~is_stray(backs + 1)]
    return int(backs[0]) if len(backs) else None
