"""Cuts a function into segments, so that its gradient holds one segment's activations at a time."""

import functools
import itertools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int, PyTree

from .listing import Listing, evaluate
from .trees import size_bytes

# About half of the arrays that a network makes are kept for its backward pass.
_KEPT_SHARE = 0.5
_MOST_SEGMENTS = 64


def _last_uses(listing: Listing) -> dict[int, int]:
    """Return, for each value, the position of the last operation that reads it."""
    read = {n: i for i, operation in enumerate(listing.operations) for n in operation.inputs}
    return read | dict.fromkeys(listing.results, len(listing.operations))


def _activations(listing: Listing) -> Int[np.ndarray, "activations 3"]:
    """Return a row for each value that depends on the arguments.

    It holds the positions at which the value is made and last read, and its bytes.
    """
    varying, last_uses = listing.depending_on(listing.arguments), _last_uses(listing)
    rows = [
        (position, last_uses.get(number, position), size_bytes(variable.aval))
        for position, (equation, _, outputs) in enumerate(listing.operations)
        for number, variable in zip(outputs, equation.outvars, strict=True)
        if number in varying
    ]
    return np.array(rows, np.int64).reshape(-1, 3)


def choose_cuts(activations: Int[np.ndarray, "activations 3"], length: int) -> list[int]:
    """Return the bounds of segments, from 0 to `length`, that need the least memory.

    That memory is whatever passes between segments, and the activations of the largest segment.
    """
    made_at, last_read, sizes = activations.T
    made_before = np.concatenate([[0], np.cumsum(np.bincount(made_at, sizes, length))])
    # One shortest-path search for each limit on a segment's size, all at once.
    limits = made_before[-1] / np.geomspace(1, _MOST_SEGMENTS, 24)
    limits = np.maximum(limits, np.diff(made_before).max(initial=0))
    passed = np.zeros((len(limits), length + 1))
    previous = np.zeros((len(limits), length + 1), int)
    for end in range(1, length + 1):
        lives_on = (made_at < end) & (last_read >= end)
        leaving = np.bincount(made_at[lives_on], sizes[lives_on], end)[::-1].cumsum()[::-1]
        is_allowed = made_before[end] - made_before[:end] <= limits[:, None]
        costs = np.where(is_allowed, passed[:, :end] + leaving, math.inf)
        passed[:, end], previous[:, end] = costs.min(axis=1), costs.argmin(axis=1)
    best = np.argmin(passed[:, length] + _KEPT_SHARE * limits)
    bounds = [length]
    while bounds[-1] > 0:
        bounds.append(int(previous[best, bounds[-1]]))
    return bounds[::-1]


def in_segments(fn: Callable[[PyTree], PyTree], arguments: PyTree) -> PyTree:
    """Return `fn(arguments)`, whose backward pass rematerialises one segment at a time."""
    closed, like, static = eqx.filter_make_jaxpr(fn)(arguments)
    if closed.effects:
        # Rematerialisation would repeat the effects.
        return fn(arguments)
    listing = Listing(closed, [x for x in jax.tree.leaves(arguments) if eqx.is_array(x)])
    values = dict(listing.given)
    last_uses = _last_uses(listing)
    bounds = choose_cuts(_activations(listing), len(listing.operations))
    for start, end in itertools.pairwise(bounds):
        segment = listing.operations[start:end]
        wanted = [n for _, _, outputs in segment for n in outputs if last_uses.get(n, 0) >= end]
        run = functools.partial(evaluate, segment, values, wanted)
        # The last segment's activations are needed at once, so it gains nothing.
        is_last = end == bounds[-1]
        results = run() if is_last else jax.checkpoint(run)()  # pyright: ignore[reportPrivateImportUsage]
        values |= zip(wanted, results, strict=True)
    arrays = jax.tree.structure(like).unflatten([values[n] for n in listing.results])
    return eqx.combine(arrays, static)
