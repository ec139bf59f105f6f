"""Cuts a function into segments, so that its gradient holds one segment's activations at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Int, PyTree

# About half of the arrays that a network makes are kept for its backward pass.
_KEPT_SHARE = 0.5
_MOST_SEGMENTS = 64


class _Operation(NamedTuple):
    """An equation whose variables are numbered, since a jitted function may be called twice."""

    equation: JaxprEqn
    inputs: list[int]
    outputs: list[int]


class _Listing:
    """A jaxpr as one list of operations, with jitted functions inlined."""

    def __init__(self, closed: Any, arguments: Sequence[Any]) -> None:
        self.operations: list[_Operation] = []
        # The arguments, constants and literals.
        self.given: dict[int, Any] = {}
        self._numbers = itertools.count()
        self.arguments = [self._give(x) for x in arguments]
        self.results = self._inline(closed, self.arguments)

    def _give(self, value: Any) -> int:
        """Give a number to a value that no operation makes, and return the number."""
        number = next(self._numbers)
        self.given[number] = value
        return number

    def _inline(self, closed: Any, inputs: list[int]) -> list[int]:
        """Append the operations of a closed jaxpr, and return the numbers of its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers = dict(zip(jaxpr.constvars, map(self._give, closed.consts), strict=True))
        numbers |= zip(jaxpr.invars, inputs, strict=True)

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._give(x.val) if isinstance(x, Literal) else numbers[x] for x in atoms]

        for equation in jaxpr.eqns:
            if equation.primitive.name == "jit":
                outputs = self._inline(equation.params["jaxpr"], read(equation.invars))
            else:
                outputs = [next(self._numbers) for _ in equation.outvars]
                self.operations.append(_Operation(equation, read(equation.invars), outputs))
            numbers |= zip(equation.outvars, outputs, strict=True)
        return read(jaxpr.outvars)

    def last_uses(self) -> dict[int, int]:
        """Return, for each value, the position of the last operation that reads it."""
        read = {n: i for i, operation in enumerate(self.operations) for n in operation.inputs}
        return read | dict.fromkeys(self.results, len(self.operations))

    def activations(self) -> Int[np.ndarray, "activations 3"]:
        """Return a row for each value that depends on the arguments.

        It holds the positions at which the value is made and last read, and its bytes.
        """
        varying = set(self.arguments)
        last_uses = self.last_uses()
        rows = []
        for position, (equation, inputs, outputs) in enumerate(self.operations):
            if not varying.isdisjoint(inputs):
                varying.update(outputs)
                for number, variable in zip(outputs, equation.outvars, strict=True):
                    like: Any = variable.aval
                    size_bytes = like.size * like.dtype.itemsize
                    rows.append((position, last_uses.get(number, position), size_bytes))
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


def _evaluate(
    operations: Sequence[_Operation], known: dict[int, Any], wanted: list[int]
) -> list[Any]:
    """Run `operations` from the `known` values, and return the `wanted` ones."""
    values = dict(known)
    for equation, inputs, outputs in operations:
        primitive = equation.primitive
        operands = [values[n] for n in inputs]
        with equation.ctx.manager:
            made = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        values |= zip(outputs, made if primitive.multiple_results else [made], strict=True)
    return [values[n] for n in wanted]


def in_segments(fn: Callable[[PyTree], PyTree], arguments: PyTree) -> PyTree:
    """Return `fn(arguments)`, whose backward pass rematerialises one segment at a time."""
    closed, like, static = eqx.filter_make_jaxpr(fn)(arguments)
    if closed.effects:
        # Rematerialisation would repeat the effects.
        return fn(arguments)
    listing = _Listing(closed, [x for x in jax.tree.leaves(arguments) if eqx.is_array(x)])
    values = dict(listing.given)
    last_uses = listing.last_uses()
    bounds = choose_cuts(listing.activations(), len(listing.operations))
    for start, end in itertools.pairwise(bounds):
        segment = listing.operations[start:end]
        wanted = [n for _, _, outputs in segment for n in outputs if last_uses.get(n, 0) >= end]
        run = functools.partial(_evaluate, segment, values, wanted)
        # The last segment's activations are needed at once, so it gains nothing.
        is_last = end == bounds[-1]
        results = run() if is_last else jax.checkpoint(run)()  # pyright: ignore[reportPrivateImportUsage]
        values |= zip(wanted, results, strict=True)
    arrays = jax.tree.structure(like).unflatten([values[n] for n in listing.results])
    return eqx.combine(arrays, static)
