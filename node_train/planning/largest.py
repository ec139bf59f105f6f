"""Finds the largest size of something that fits in memory, in few compilations."""

from collections.abc import Callable

import numpy as np

# While nothing has fitted, each miss shrinks the next try more, so that a bad guess ends soon.
_SHRINKS = (0.02, 0.02, 0.06, 0.18, 0.54)
# A guess aims a little low, since a try that just misses tells nothing about what fits.
_AIM = 0.99
# JAX counts the elements along an axis in 32 bits.
_MOST = 2**31 - 1


def largest_within(
    needed_bytes: Callable[[int], int | None],
    limit_bytes: int,
    start: int,
    *,
    most: float = _MOST,
    tries: int = 8,
    precision: float = 0.03,
    known: dict[int, int] | None = None,
    rounded: Callable[[float], int] = lambda size: max(int(size), 1),
) -> int | None:
    """Return about the largest size whose need is within the limit, or None if there is none.

    The need does not have to rise with the size, since only a size that was tried is returned.

    Args:
        needed_bytes: Gives the need of a size, or None if it is too large to find that out.
        limit_bytes: The most that a size may need.
        start: The size to try first.
        most: The largest size that is of use.
        tries: After so many, the search ends as soon as any size has fitted.
        precision: It also ends when the next size would be larger by less than this share.
        known: Needs by size that guide the guesses, and are no answers themselves.
        rounded: Gives the largest size that exists up to a number, or else the smallest.
    """
    tried: dict[int, int | None] = {}
    size = start
    while True:
        tried[size] = needed_bytes(size)
        needs = (known or {}) | {n: need for n, need in tried.items() if need is not None}
        best = max((n for n in tried if n in needs and needs[n] <= limit_bytes), default=None)
        if best is not None and len(tried) >= tries:
            return best
        too_large = min((n for n in tried if best is None or n > best), default=np.inf)
        guess = _AIM * _guess(needs, too_large, limit_bytes)
        shrink = _SHRINKS[min(len(tried), len(_SHRINKS) - 1)] if best is None else precision / 3
        size = rounded(min(guess, too_large * (1 - shrink), most))
        if size >= too_large or (best is not None and size <= (1 + precision / 2) * best):
            return best


def _guess(needs: dict[int, int], too_large: float, limit_bytes: int) -> float:
    """Return where a parabola through the latest needs meets the limit, or else a plainer guess.

    A need is mostly linear in the size, but a loss may compare all pairs of samples.
    """
    fitting = max(
        (n for n, need in needs.items() if need <= limit_bytes and n < too_large), default=0
    )
    latest = np.array(list(needs.items())[-3:], float).reshape(-1, 2)
    for degree in range(len(latest) - 1, 0, -1):
        curve = np.polynomial.Polynomial.fit(latest[:, 0], latest[:, 1] - limit_bytes, degree)
        for root in curve.roots():
            is_rising = not root.imag and curve.deriv()(root.real) > 0
            if is_rising and (fitting or -np.inf) <= root.real < too_large:
                return root.real
    if too_large == np.inf:
        return 4 * fitting
    if fitting and too_large in needs:
        low, high = needs[fitting], needs[int(too_large)]
        return fitting + (too_large - fitting) * (limit_bytes - low) / (high - low)
    excess = needs.get(int(too_large), 0) / limit_bytes
    return (fitting + too_large) / 2 if fitting else too_large / max(excess, 2) / _AIM
