"""Finds the best option that fits, from a rough model of sizes and few true measurements."""

from collections.abc import Callable
from typing import TypeVar

Option = TypeVar("Option")
_SHRINKS = (0.02, 0.02, 0.06, 0.18, 0.54)


def largest_fitting(
    within: Callable[[float], Option],
    estimate: Callable[[Option], int],
    measure: Callable[[Option], int],
    start: tuple[int, int],
    limit: int,
) -> Option | None:
    """The largest option whose measured size is at most `limit`, or None if the smallest is over.

    `within(room)` proposes the best option whose `estimate` is at most `room`, or else the
    smallest. `start` is an (estimate, measurement) pair known already. The true size need not
    grow with the estimate: nothing is returned unless it was itself measured to fit.
    """
    points, best, ceiling = [start], None, float("inf")
    slope = 1.0
    for attempt in range(64):
        room = points[-1][0] + (limit - points[-1][1]) / slope
        # Each miss shrinks the next try more, so that a model that is far off still ends soon.
        shrink = _SHRINKS[min(attempt, len(_SHRINKS) - 1)]
        option = within(min(room, ceiling * (1 - shrink)))
        size = estimate(option)
        if size >= ceiling or (best is not None and size <= 1.15 * estimate(best)):
            break
        measured = measure(option)
        if measured > limit:
            ceiling = size
        else:
            best = option
        if best is not None and attempt > 0:
            break
        if size != points[-1][0]:
            slope = min(max((measured - points[-1][1]) / (size - points[-1][0]), 0.25), 64.0)
        points.append((size, measured))
    return best
