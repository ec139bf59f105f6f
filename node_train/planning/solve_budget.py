"""Keeps one solve to a budget, from inside whatever is tracing it and under any `vmap`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from ..adjoints import CheckpointAdjoint
from ..adjoints.batch import Vmaps
from ..adjoints.sample import Arrays, Function, Sample, whole
from ..adjoints.split import in_parts
from ..backend.compile_options import PLAIN
from ..backend.footprint import Footprint
from ..backend.jaxprs import fingerprint
from ..strategies.allowed import AllowedStrategies
from ..strategies.candidate import Candidate
from ..strategies.checkpoint import Checkpoint
from ..strategies.replay import Stages
from ..units import format_bytes
from .budget import Budget, BudgetError, parse_budget
from .device import Device, default_device
from .largest import largest_within
from .messages import refusal
from .parts import leanest
from .planner import Planner
from .program import Program
from .real_peak import with_real_peak

Run = Callable[[diffrax.AbstractAdjoint], diffrax.Solution]

# The caller compiles the solve, so its compile options are not ours, and it cannot be timed.
_ANY = AllowedStrategies(((Stages(), Checkpoint()), (Checkpoint(),)), options=PLAIN, is_timed=True)
_FORWARD = AllowedStrategies(((Checkpoint(),),), is_resized=False, options=PLAIN)


class _SolvePlan(NamedTuple):
    """Holds the adjoints that fit a budget, for one call of `nt.solve`."""

    # The fastest that fits, and then smaller ones for a `vmap` that may stand around it.
    adjoints: list[diffrax.AbstractAdjoint]
    stored_steps: int
    predicted_bytes: int
    budget_bytes: int
    # The arguments of a `BudgetError`, if only the gradient is too large, which nobody may ask for.
    refusal: tuple | None = None


@dataclasses.dataclass(unsafe_hash=True)
class _CacheKey:
    """Pairs a key with the function that computes its value, which is left out of comparisons."""

    key: tuple
    compute: Callable[[], Any] | None = dataclasses.field(compare=False)


# Without jit, every call of a function would plan its solve again.
@functools.lru_cache(maxsize=256)
def _cached(key: _CacheKey) -> Any:
    # The cache keeps the key, which must not keep the solve's arrays alive.
    compute, key.compute = key.compute, None
    assert compute is not None
    return compute()


def solve_within(run: Run, budget: Budget) -> diffrax.Solution:
    """Return `run(adjoint)` for the fastest adjoint whose gradient fits in `budget`."""
    traced = _trace(run, CheckpointAdjoint(1))
    # A closed-over array can be differentiated only while it is being traced.
    is_traced = tuple(isinstance(x, jax.core.Tracer) for x in traced.consts)
    budget = _in_bytes(budget)
    key = (fingerprint(traced), is_traced, default_device(), budget)
    found: _SolvePlan = _cached(_CacheKey(key, functools.partial(_choose, run, traced, budget)))
    ways = [functools.partial(_with_common_stats, run, adjoint) for adjoint in found.adjoints]
    sample = Sample.trace(*ways)
    solution = sample.on_batch(functools.partial(_on_batch, key, found, sample.functions))
    stats = solution.stats | {"checkpoints": found.stored_steps}
    return eqx.tree_at(lambda s: s.stats, solution, stats)


def _in_bytes(budget: Budget) -> int:
    """Return a budget in bytes, with a share of free memory rounded down to three bits."""
    # Free memory changes all the time, and each new figure would need a new plan.
    if size := parse_budget(budget, lambda: 0):
        return size
    size = Device().budget_bytes(budget)
    return size & -(1 << max(size.bit_length() - 3, 0))


def _with_common_stats(run: Run, adjoint: diffrax.AbstractAdjoint) -> diffrax.Solution:
    """Solve, and keep only the statistics that every adjoint reports, as arrays."""
    # The adjoints that a `vmap` chooses between have to give results of one structure.
    solution = run(adjoint)
    counts = ("num_steps", "num_accepted_steps", "num_rejected_steps")
    stats = {name: jnp.asarray(solution.stats[name]) for name in counts}
    stats["max_steps"] = solution.stats["max_steps"]
    return eqx.tree_at(lambda s: s.stats, solution, stats)


def _trace(run: Run, adjoint: diffrax.AbstractAdjoint) -> Any:
    return jax.make_jaxpr(lambda: jax.tree.leaves(eqx.filter(run(adjoint), eqx.is_inexact_array)))()


def _with_gradient(forward: Callable, inputs: Sequence[Any]) -> Any:
    outputs, pull = eqx.filter_vjp(forward, inputs)
    return outputs, pull([jnp.sin(x) for x in outputs])


def _shapes(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    types = map(jax.typeof, arrays)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types]


def _choose(run: Run, traced: Any, budget: Budget) -> _SolvePlan:
    # The field may close over values that are being traced. To compile the solve apart, those
    # become arguments, told from one another by identity.
    tracers = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]

    def forward(inputs: list[Array], *, adjoint: diffrax.AbstractAdjoint) -> list[Array]:
        closed = _trace(run, adjoint)
        given = {id(tracer): x for tracer, x in zip(tracers, inputs, strict=True)}
        return jax.core.eval_jaxpr(closed.jaxpr, [given.get(id(x), x) for x in closed.consts])

    def gradient(inputs: list[Array], *, adjoint: diffrax.AbstractAdjoint) -> Any:
        return _with_gradient(functools.partial(forward, adjoint=adjoint), inputs)

    def plan(fn: Callable, allowed: AllowedStrategies) -> _SolvePlan:
        program = Program(fn, (_shapes(tracers),), runnable=False)
        found = Planner(
            program, allowed, budget, calls=None, progress=False, allows_segments=False
        ).plan()
        best, solves = found.candidate, found.solves
        smallest = best.best_within(0, solves)
        sizes: list[Candidate] = [leanest(smallest, solves), smallest] if allowed is _ANY else []
        smaller = (size for size in sizes if size.store_bytes(solves) < best.store_bytes(solves))
        adjoints = [candidate.adjoint() for candidate in dict.fromkeys([best, *smaller])]
        stored_steps = min(found.checkpoints, found.max_steps or found.checkpoints)
        return _SolvePlan(adjoints, stored_steps, found.predicted_bytes, found.budget_bytes)

    if not tracers:
        return plan(forward, _FORWARD)
    try:
        return plan(gradient, _ANY)
    except BudgetError as error:
        try:
            found = plan(forward, _FORWARD)
        except BudgetError:
            raise error from None
        return found._replace(stored_steps=0, refusal=error.args)


def _on_batch(
    key: tuple, found: _SolvePlan, functions: list[Function], vmaps: Vmaps, arrays: Arrays
) -> Arrays:
    """Solve a batch within the budget, once its size and its derivatives are known."""
    if found.refusal and any(vmaps.varies):
        raise BudgetError(*found.refusal)
    if vmaps.samples <= 1:
        results = whole(functions[0], vmaps, arrays)
        if any(vmaps.varies):
            _refuse_too_many_copies(found, 1, jax.lax.stop_gradient(arrays))
        return results
    key = (key, repr(vmaps))
    search = functools.partial(_choose_parts, found, functions, vmaps, _shapes(arrays))
    number, samples = _cached(_CacheKey(key, search))
    return _in_parts_or_whole(samples, functions[number], vmaps, arrays)


def _in_parts_or_whole(samples: int, function: Function, vmaps: Vmaps, arrays: Arrays) -> Arrays:
    run = whole if samples >= vmaps.samples else functools.partial(in_parts, samples)
    return run(function, vmaps, arrays)


def _choose_parts(
    found: _SolvePlan, functions: list[Function], vmaps: Vmaps, shapes: list[Any]
) -> tuple[int, int]:
    """Return the index of the function to use, and the number of samples to solve at once."""
    limit, total = found.budget_bytes, vmaps.samples

    @functools.cache
    def compiled(number: int, samples: int) -> Footprint:
        def step(arrays: Arrays) -> Any:
            moving, fixed = eqx.partition(arrays, vmaps.varies)

            def forward(moving: Arrays) -> Arrays:
                given = eqx.combine(moving, fixed)
                results = _in_parts_or_whole(samples, functions[number], vmaps, given)
                return list(filter(eqx.is_inexact_array, results))

            return _with_gradient(forward, moving) if any(vmaps.varies) else forward(moving)

        program = Program(step, (shapes,))
        executable = program.compile(traced := program.trace())
        return with_real_peak(program, executable, limit, program.rough_bytes(traced)).footprint

    is_hopeful = total * found.predicted_bytes < 2 * limit or len(functions) == 1
    if is_hopeful and compiled(0, total).needed_bytes <= limit:
        return 0, total
    # The second takes each step at most once more, in far less memory, so its parts are larger.
    for number in range(min(1, len(functions) - 1), len(functions)):
        if (whole_bytes := compiled(number, total).needed_bytes) <= limit:
            return number, total
        if (least_bytes := compiled(number, 1).needed_bytes) <= limit:
            share = (limit - least_bytes) / (whole_bytes - least_bytes)
            samples = largest_within(
                lambda samples, number=number: compiled(number, samples).needed_bytes,
                limit,
                start=max(int(1 + share * (total - 1)), 1),
                tries=2,
                precision=0.3,
                known={1: least_bytes, total: whole_bytes},
                most=total - 1,
            )
            return number, samples or 1
    sizes = (compiled(len(functions) - 1, samples) for samples in (1, total))
    raise refusal(min(sizes, key=lambda size: size.needed_bytes), limit, limit)


def _refuse_too_many_copies(found: _SolvePlan, copies: int, arrays: Arrays) -> None:
    """Raise `BudgetError` under a `vmap` around the gradient that exceeds the budget."""
    # Such a `vmap` comes too late for the solve to be split.
    watched = custom_vmap(lambda arrays: arrays)

    @watched.def_vmap
    def _(size: int, mapped: list[list[bool]], arrays: Arrays) -> tuple[Arrays, list[bool]]:
        if (need := size * copies * found.predicted_bytes) > found.budget_bytes:
            raise BudgetError(
                f"A vmap takes {size * copies} gradients of this solve at once, which need about "
                f"{format_bytes(need)}, but its budget is {format_bytes(found.budget_bytes)}. Plan "
                "the whole step with nt.plan, which can take them in microbatches.",
                minimum_bytes=need,
            )
        _refuse_too_many_copies(found, size * copies, arrays)
        return arrays, mapped[0]

    watched(arrays)
