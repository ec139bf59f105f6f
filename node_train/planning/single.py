"""Picks the strategy for one solve, from inside whatever is tracing it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from ..adjoints import CheckpointAdjoint
from ..strategies.checkpoint import Checkpoint
from ..strategies.choice import Choice
from ..strategies.form import PLAIN
from ..strategies.replay import Stages
from .budget import Budget, BudgetError
from .planner import Planner
from .program import Program, fingerprint

Run = Callable[[diffrax.AbstractAdjoint], diffrax.Solution]

# The caller compiles the solve, so its form is not ours to choose, and it cannot be timed.
_ANY = Choice(((Stages(), Checkpoint()), (Checkpoint(),)), form=PLAIN)
_LEAST = Choice.exactly(Checkpoint(1), PLAIN)


class _Answer(NamedTuple):
    adjoint: diffrax.AbstractAdjoint
    stored_steps: int


@dataclasses.dataclass(unsafe_hash=True)
class _Question:
    """Equal questions have the same answer."""

    program: str
    # A closed-over array can be differentiated only while it is being traced.
    is_traced: tuple[bool, ...]
    budget: Budget
    answer: Callable[[], _Answer | BudgetError] | None = dataclasses.field(compare=False)


# Without jit, every call of a function would plan its solve again.
@functools.lru_cache(maxsize=256)
def _answer(question: _Question) -> _Answer | BudgetError:
    # The cache keeps the question, which must not keep the solve's arrays alive.
    answer, question.answer = question.answer, None
    assert answer is not None
    return answer()


def solve_within(run: Run, budget: Budget) -> diffrax.Solution:
    """`run(adjoint)`, with the fastest adjoint whose gradient fits in `budget`."""
    traced = _trace(run, CheckpointAdjoint(1))
    is_traced = tuple(isinstance(x, jax.core.Tracer) for x in traced.consts)
    plan = functools.partial(_choose, run, traced, budget)
    found = _answer(_Question(fingerprint(traced), is_traced, budget, plan))
    adjoint, stored_steps = found if isinstance(found, _Answer) else (CheckpointAdjoint(1), 0)
    solution = run(adjoint)
    _warn_under_vmap(solution.ys)
    if isinstance(found, BudgetError):
        # Only the gradient is too large, and nobody may ask for it.
        arrays, rest = eqx.partition(solution, eqx.is_inexact_array)
        solution = eqx.combine(_refuse_gradient(found, arrays), rest)
    stats = solution.stats | {"checkpoints": stored_steps}
    return eqx.tree_at(lambda s: s.stats, solution, stats)


def _trace(run: Run, adjoint: diffrax.AbstractAdjoint) -> Any:
    def outputs() -> list[Array]:
        solution = run(adjoint)
        states = (solution.ys, getattr(solution.interpolation, "infos", None))
        differentiated = set(map(id, jax.tree.leaves(states)))
        # A batch on fixed steps shares its times, and jax 0.12 refuses a cotangent for those.
        arrays = jax.tree.leaves(eqx.filter(solution, eqx.is_inexact_array))
        return [x if id(x) in differentiated else jax.lax.stop_gradient(x) for x in arrays]

    return jax.make_jaxpr(outputs)()


def _choose(run: Run, traced: Any, budget: Budget) -> _Answer | BudgetError:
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

    def plan(fn: Callable, choice: Choice) -> _Answer:
        program = Program(fn, (shapes,))
        program.runnable = False
        found = Planner(program, choice, budget, progress=False, may_be_frugal=False).plan(None)
        return _Answer(found.adjoint, min(found.checkpoints, found.max_steps or found.checkpoints))

    if not tracers:
        return plan(forward, _LEAST)
    try:
        return plan(gradient, _ANY)
    except BudgetError as error:
        try:
            plan(forward, _LEAST)
        except BudgetError:
            raise error from None
        return error.with_traceback(None)


def _refuse_gradient(error: BudgetError, arrays: Any) -> Any:
    identity = jax.custom_jvp(lambda arrays: arrays)

    @identity.defjvp
    def _(*_: Any) -> Any:
        raise error

    return identity(arrays)


def _warn_under_vmap(tree: PyTree) -> None:
    watched = custom_vmap(lambda anchor: anchor)

    @watched.def_vmap
    def _(size: int, mapped: list[bool], anchor: Array) -> tuple[Array, bool]:
        warnings.warn(
            f"nt.solve planned for one sample, but a vmap runs {size} at once, so it may exceed "
            "its budget. Pass the batch as y0 with batched=True, or plan the whole step with "
            "nt.plan.",
            stacklevel=2,
        )
        return anchor, mapped[0]

    corners = [jnp.abs(x.ravel()[:1]).sum().astype(jnp.float32) for x in jax.tree.leaves(tree)]
    watched(jax.lax.stop_gradient(sum(corners, jnp.float32(0))))
