"""`nt.largest_batch`: the most samples with which a step fits a budget."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from ..adjoints.nested_scan import Nesting
from ..backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from ..backend.footprint import WORKING, Footprint, may_run_out
from ..backend.gpu.targets import compiling_for
from ..strategies.allowed import AllowedStrategies, StrategyArgument
from ..strategies.candidate import Candidate
from .arguments import is_dynamic
from .budget import Budget
from .largest import largest_within
from .messages import ran_out_while_planning, refusal
from .parts import least_part, most_samples
from .program import Program
from .tracing import TracedStep


def largest_batch(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    split: bool = True,
    strategy: StrategyArgument = "auto",
    target: str | None = None,
) -> int:
    """Return the most samples that the batch can have, if `step(*args)` is to fit `budget`.

    It compiles the step a few times and never runs it. The answer is within 3% of the largest.

    Args:
        step: A function that calls `diffrax.diffeqsolve`, as for `nt.plan`.
        args: Its arguments. The batch is the first axis of the last one that has arrays, and of as
            many earlier ones of that length as have to change with it.
        budget: The memory that a call may take on each device, as for `nt.plan`.
        split: Whether solves may take their samples in microbatches, which costs time.
        strategy: How gradients are computed, as for `nt.plan`.
        target: A GPU to answer for in place of this machine's device, such as "h100".

    Raises:
        BudgetError: If not even one sample fits.
    """
    allowed = AllowedStrategies.of(strategy)

    def program_of(places: Sequence[int], samples: int) -> Program:
        sized = (with_samples(x, samples, axis=0) if i in places else x for i, x in enumerate(args))
        return Program(step, tuple(sized), target=target, runnable=False)

    with compiling_for(target):
        places, samples = _batch_arguments(args, program_of, allowed)
        return most_samples_within(
            functools.partial(program_of, places), samples, allowed, budget, split
        )


def _lengths(argument: PyTree) -> set[int]:
    def is_key(x: Any) -> bool:
        return (x.shape, x.dtype) == ((2,), np.uint32)  # As `jax.random.PRNGKey` makes it.

    arrays = filter(is_dynamic, jax.tree.leaves(argument))
    return {x.shape[0] for x in arrays if x.shape and not is_key(x)}


def _batch_arguments(
    args: tuple, program_of: Callable[[Sequence[int], int], Program], allowed: AllowedStrategies
) -> tuple[list[int], int]:
    """Return the places of the fewest last arguments that the step can take at another length."""
    lengths = list(map(_lengths, args))
    last = next(filter(None, reversed(lengths)), set())
    if len(last) != 1:
        raise ValueError(
            "The last argument is the batch, and its arrays must have one length of their first "
            f"axis, not {sorted(last) or 'none'}. Pass other arrays in an earlier argument."
        )
    (samples,), alike = last, [place for place, own in enumerate(lengths) if own == last]
    if len(alike) == 1:
        return alike, samples
    for count in range(1, len(alike) + 1):
        with contextlib.suppress(TypeError, ValueError, IndexError):
            TracedStep.of(program_of(alike[-count:], 2 * samples).on_this_machine(), allowed)
            return alike[-count:], samples
    TracedStep.of(program_of((), samples).on_this_machine(), allowed)  # It may be at fault itself.
    raise ValueError(
        "The step cannot take its batch at another length. Put all arrays of the batch, and no "
        "others, into the last argument."
    )


def with_samples(batch: PyTree, samples: int, axis: int) -> PyTree:
    """Return stand-ins for a batch's arrays that have `samples` along `axis`.

    They take no memory. NumPy arrays stay NumPy arrays, because JAX copies those for each call.
    """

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
    """Return the most samples for which the program `program_of(samples)` fits the budget.

    It compiles the planner's smallest candidate, whose memory is close to linear in the samples.
    """
    program = program_of(example)
    limit_bytes = min(program.device.budget_bytes(budget), program.device.free_bytes())
    traced = TracedStep.of(program.on_this_machine(), allowed)
    strategy, options = traced.group[0], PLAIN
    if strategy.allows_compile_options:
        likeliest = SuitableOptions.of(
            traced.traced.jaxpr, program.device.platform, traced.is_shared
        ).likeliest
        options = likeliest & ~(CompileOptions.PRODUCTS | CompileOptions.CHANNELS_LAST)
    candidate = allowed.pinned or Candidate(strategy, options)
    candidate = candidate.with_(higher_order=candidate.higher_order or traced.higher_order)

    def most_nested(program: Program) -> Nesting:
        # Which blocks keep least depends on the size of the batch, and so may a scan's length.
        loops = traced.loops and TracedStep.of(program.on_this_machine(), allowed).loops
        return loops.nestings()[-1]

    @functools.cache
    def compiled(candidate: Candidate, samples: int) -> Footprint | None:
        """Return the memory of the step at this size, or None if compiling it runs out."""
        # On a GPU, compiling tunes kernels on real buffers.
        program = program_of(samples)
        flags = candidate.compiler_options(program.device.platform)
        with may_run_out():
            traced = program.trace(candidate.adjoint(), candidate.scans or most_nested(program))
            return program.compile(traced, candidate.options, flags).footprint
        return None

    if split and strategy.allows_parts and not allowed.pinned:
        whole = compiled(candidate, example)
        part = least_part(traced.solves, whole.parts[WORKING] if whole else limit_bytes)
        candidate = candidate.with_(samples_at_once=part or most_samples(traced.solves))

    def needed_bytes(samples: int) -> int | None:
        footprint = compiled(candidate, samples)
        return footprint and footprint.safe_budget_bytes

    if found := largest_within(needed_bytes, limit_bytes, example):
        return found
    least = compiled(candidate, 1)
    raise (
        refusal(least, limit_bytes, limit_bytes)
        if least
        else ran_out_while_planning(2 * limit_bytes)
    )
