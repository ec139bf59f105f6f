"""`nt.largest_batch`: the most samples with which a step fits a budget."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from ..backend.footprint import WORKING, Footprint
from ..backend.gpu_targets import compiling_for
from ..strategies.allowed import AllowedStrategies, StrategyArgument
from ..strategies.candidate import Candidate
from .arguments import is_dynamic
from .budget import Budget
from .messages import refusal
from .parts import least_part, most_samples
from .program import Program
from .tracing import TracedStep

# The search ends when it knows the answer this closely.
_PRECISION = 0.03
_MOST_COMPILATIONS = 8
# JAX counts the elements along an axis in 32 bits.
_MOST_SAMPLES = 2**31 - 1


def largest_batch(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    split: bool = True,
    strategy: StrategyArgument = "auto",
    target: str | None = None,
) -> int:
    """The longest first axis that the last of `args` can have, if `step(*args)` is to fit `budget`.

    It compiles the step a few times and never runs it. The answer is within 3% of the largest.

    Args:
        step: As for `nt.plan`, and so are `budget`, `strategy` and `target`.
        args: Its arguments. The arrays of the last one are the batch.
        split: Whether solves may take their samples in parts, which costs time.

    Raises:
        BudgetError: If not even one sample fits.
    """
    lengths = {x.shape[0] for x in jax.tree.leaves(args[-1:]) if is_dynamic(x) and x.shape}
    if len(lengths) != 1:
        raise ValueError(
            "The last argument is the batch, and its arrays must have one length of their first "
            f"axis, not {sorted(lengths) or 'none'}. Pass other arrays in an earlier argument."
        )

    def program_of(samples: int) -> Program:
        batch = with_samples(args[-1], samples, axis=0)
        return Program(step, (*args[:-1], batch), target=target, runnable=False)

    with compiling_for(target):
        return most_samples_within(
            program_of, lengths.pop(), AllowedStrategies.of(strategy), budget, split
        )


def with_samples(batch: PyTree, samples: int, axis: int) -> PyTree:
    """Arrays of that length which take no memory. Those from NumPy still count as such."""

    def resized(x: Any) -> Any:
        if not is_dynamic(x) or x.ndim <= axis:
            return x
        shape = (*x.shape[:axis], samples, *x.shape[axis + 1 :])
        is_numpy = isinstance(x, np.ndarray)
        return (
            np.broadcast_to(x.dtype.type(0), shape)
            if is_numpy
            else jax.ShapeDtypeStruct(shape, x.dtype)
        )

    return jax.tree.map(resized, batch)


def most_samples_within(
    program_of: Callable[[int], Program],
    example: int,
    allowed: AllowedStrategies,
    budget: Budget,
    split: bool,
) -> int:
    """By the smallest of the candidates that the planner tries, whose need is close to linear."""
    program = program_of(example)
    limit_bytes = min(program.budget_bytes(budget), program.free_bytes())
    traced = TracedStep.of(program.on_this_machine(), allowed)
    strategy, options = traced.group[0], PLAIN
    if strategy.allows_compile_options:
        likeliest = SuitableOptions.of(
            traced.traced.jaxpr, program.platform, traced.is_shared
        ).likeliest
        options = likeliest & ~(CompileOptions.PRODUCTS | CompileOptions.CHANNELS_LAST)
    candidate = allowed.pinned or Candidate(strategy, options)

    @functools.cache
    def compiled(candidate: Candidate, samples: int) -> Footprint:
        program = program_of(samples)
        flags = candidate.compiler_options(program.platform)
        return program.compile(
            program.trace(candidate.adjoint()), candidate.options, flags
        ).footprint

    if split and strategy.allows_parts and not allowed.pinned:
        part = least_part(traced.solves, compiled(candidate, example).parts[WORKING])
        candidate = candidate.with_(samples_at_once=part or most_samples(traced.solves))
    footprint = functools.partial(compiled, candidate)
    if found := largest_within(lambda n: footprint(n).safe_budget_bytes, example, limit_bytes):
        return found
    raise refusal(footprint(1), limit_bytes, limit_bytes)


def largest_within(needed_bytes: Callable[[int], int], start: int, limit_bytes: int) -> int:
    """About the largest size whose need was seen to be within the limit, or 0."""
    needs, size = {}, max(start, 1)
    while True:
        needs[size] = needed_bytes(size)
        low = max((n for n, need in needs.items() if need <= limit_bytes), default=0)
        high = min((n for n, need in needs.items() if n > low), default=_MOST_SAMPLES + 1)
        is_close = high - low <= max(_PRECISION * low, 1)
        if is_close or (low and len(needs) >= _MOST_COMPILATIONS):
            return low
        guess = _crossing(needs, limit_bytes) if len(needs) > 1 else 4 * size if low else size / 4
        if low and low <= guess <= (1 + _PRECISION) * low:
            return low
        size = int(min(max(guess * (1 - _PRECISION / 3), low + 1), high - 1))


def _crossing(needs: dict[int, int], limit_bytes: int) -> float:
    """Where a parabola through the latest sizes meets the limit. A loss may compare all pairs."""
    sizes, values = np.array(list(needs.items())[-3:], float).T
    for degree in range(len(sizes) - 1, 0, -1):
        curve = np.polynomial.Polynomial.fit(sizes, values - limit_bytes, degree)
        rising = [x.real for x in curve.roots() if not x.imag and curve.deriv()(x.real) > 0]
        if rising:
            return rising[0]
    return 4 * sizes.max() if values.max() <= limit_bytes else sizes.min() / 4
