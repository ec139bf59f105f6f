"""Picks the checkpoint count for one solve, from inside whatever is tracing it."""

import warnings
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array

from ..adjoints import CheckpointAdjoint
from .budget import Budget, BudgetError
from .planner import Planner
from .probe import count_samples
from .program import Program, fingerprint

Run = Callable[[diffrax.AbstractAdjoint], diffrax.Solution]

# Without jit, every call of a function plans its solve again.
_counts: dict[tuple[str, Budget], int | BudgetError] = {}


def solve_within(run: Run, budget: Budget) -> diffrax.Solution:
    """`run(adjoint)`, with as many checkpoints as suit its gradient in `budget`."""
    traced = _trace(run, CheckpointAdjoint(1))
    key = (fingerprint(traced), budget)
    if key not in _counts:
        _counts[key] = _count(run, traced, budget)
    count = _counts[key]
    fits = isinstance(count, int)
    solution = run(CheckpointAdjoint(count if fits else 1))
    count_samples(solution.ys, on_vmap=_warn_of_vmap)
    if not fits:
        # Only the gradient is too large, and nobody may ask for it.
        arrays, rest = eqx.partition(solution, eqx.is_inexact_array)
        solution = eqx.combine(_refuse_gradient(count, arrays), rest)
    stats = solution.stats | {"checkpoints": count if fits else 0}
    return eqx.tree_at(lambda s: s.stats, solution, stats)


def _trace(run: Run, adjoint: diffrax.AbstractAdjoint) -> Any:
    return jax.make_jaxpr(lambda: eqx.filter(run(adjoint), eqx.is_inexact_array))()


def _count(run: Run, traced: Any, budget: Budget) -> int | BudgetError:
    # The field may close over values that are being traced. To compile the solve apart, those
    # become arguments, told from one another by identity.
    tracers = [x for x in traced.consts if isinstance(x, jax.core.Tracer)]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in tracers]

    def forward(inputs: list[Array], *, adjoint: diffrax.AbstractAdjoint) -> list[Array]:
        closed = _trace(run, adjoint)
        given = {id(tracer): x for tracer, x in zip(tracers, inputs, strict=True)}
        return jax.core.eval_jaxpr(closed.jaxpr, [given.get(id(x), x) for x in closed.consts])

    def gradient(inputs: list[Array], *, adjoint: diffrax.AbstractAdjoint) -> Any:
        outputs, pull = eqx.filter_vjp(lambda inputs: forward(inputs, adjoint=adjoint), inputs)
        return outputs, pull([jnp.sin(x) for x in outputs])

    def plan(fn: Callable, strategy: Any) -> int:
        program = Program(fn, (shapes,))
        program.runnable = False
        return Planner(program, budget, progress=False).plan(strategy, None).checkpoints

    if not tracers:
        plan(forward, CheckpointAdjoint(1))
        return 1
    try:
        return plan(gradient, "checkpoint")
    except BudgetError as error:
        try:
            plan(forward, CheckpointAdjoint(1))
        except BudgetError:
            raise error from None
        return error


def _refuse_gradient(error: BudgetError, arrays: Any) -> Any:
    identity = jax.custom_jvp(lambda arrays: arrays)

    @identity.defjvp
    def _(*_: Any) -> Any:
        raise error

    return identity(arrays)


def _warn_of_vmap(size: int) -> None:
    warnings.warn(
        f"nt.solve planned for one sample, but a vmap runs {size} at once, so it may exceed its "
        "budget. Pass the batch as y0 with batched=True, or plan the whole step with nt.plan.",
        stacklevel=2,
    )
