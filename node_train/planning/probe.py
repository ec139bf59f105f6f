"""Learns what solves a step contains, and how many solver steps they take."""

import dataclasses
import functools
import math
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int, PyTree

from ..adjoints import ReplayAdjoint
from ..adjoints._private import max_in_batch
from ..adjoints.problem import extract
from ..adjoints.replay import record_bytes
from ..adjoints.trees import size_bytes

_HEADROOM = 1.25
# An untrained field takes three or four steps, and seldom stays so easy.
_TRAINED_STEPS = 16
# Stands in for the step count of an adaptive solve that could not be run.
_UNMEASURED_STEPS = 256


@dataclasses.dataclass(frozen=True)
class Solve:
    """One `diffeqsolve` call. Sizes are for one of its `samples`."""

    max_steps: int | None
    adaptive: bool
    state_bytes: int
    checkpoint_bytes: int
    record_bytes: dict[str, int]
    # Field evaluations in a step, and before the first; None if the solver's cannot be counted.
    evaluations: tuple[int, int] | None
    dense_jacobian_bytes: int
    sized_by_max_steps: bool
    # The looser of rtol and atol, if the controller has them as plain numbers.
    tolerance: float | None = None
    samples: int = 1
    attempts: int | None = None
    accepted: int | None = None
    # Whether it is planned for a long run, and not only for the example arguments.
    will_grow: bool = False

    def steps(self, *, rejected_too: bool) -> int:
        if self.attempts is None or self.accepted is None:
            bound = self.max_steps or _UNMEASURED_STEPS
            return min(bound, _UNMEASURED_STEPS) if self.adaptive else bound
        # In a batch, some sample accepts nearly every attempt.
        return max(1, self.attempts if rejected_too or self.samples > 1 else self.accepted)

    def steps_with_headroom(self, *, rejected_too: bool) -> int:
        steps = self.steps(rejected_too=rejected_too)
        if self.adaptive and self.attempts is not None:
            steps = max(math.ceil(_HEADROOM * steps) + 2, _TRAINED_STEPS * self.will_grow)
        return min(steps, self.max_steps or steps)


def _evaluations(call: dict[str, Any], replayed: bool) -> tuple[int, int] | None:
    solver = call["solver"]
    if replayed:
        scheme = extract(call)[0].scheme
        return len(scheme.evaluated), int(scheme.fsal)
    if isinstance(solver, diffrax.AbstractERK) and isinstance(
        solver.tableau, diffrax.ButcherTableau
    ):
        return solver.tableau.num_stages - int(solver.tableau.fsal), int(solver.tableau.fsal)
    return (1, 0) if type(solver) is diffrax.Euler else None


def _describe(call: dict[str, Any], replayed: bool) -> Solve:
    state, solver, saveat = call["init_state"], call["solver"], call["saveat"]
    kept = (state.y, state.solver_state, state.controller_state, state.event_dense_info)
    dense = isinstance(solver, diffrax.AbstractRungeKutta) and isinstance(
        solver, diffrax.AbstractImplicitSolver
    )
    subs = jax.tree.leaves(saveat.subs, is_leaf=lambda x: isinstance(x, diffrax.SubSaveAt))
    unknowns = sum(x.size for x in jax.tree.leaves(state.y))
    tolerances = [getattr(call["stepsize_controller"], name, None) for name in ("rtol", "atol")]
    return Solve(
        max_steps=call["max_steps"],
        adaptive=isinstance(
            call["stepsize_controller"], diffrax.AbstractAdaptiveStepSizeController
        ),
        state_bytes=size_bytes(state.y),
        checkpoint_bytes=size_bytes(eqx.filter(kept, eqx.is_array)) + 32,
        record_bytes={**record_bytes(call)} if replayed else {},
        evaluations=_evaluations(call, replayed),
        dense_jacobian_bytes=unknowns * size_bytes(state.y) if dense else 0,
        sized_by_max_steps=saveat.dense or any(sub.steps for sub in subs),
        tolerance=max((x for x in tolerances if isinstance(x, int | float)), default=None),
    )


def count_samples(tree: PyTree, on_vmap: Any = None) -> Int[Array, ""]:
    """How many samples the `vmap`s around this call hold, if they map anything in `tree`."""

    @custom_vmap
    def count(anchor: Float[Array, ""], so_far: Int[Array, ""]) -> Int[Array, ""]:
        return so_far

    @count.def_vmap
    def _(size: int, _mapped: list[bool], anchor: Array, so_far: Array) -> tuple[Array, bool]:
        if on_vmap:
            on_vmap(size)
        return count(anchor.sum(), so_far * size), False

    corners = [jnp.abs(x.ravel()[:1]).sum().astype(jnp.float32) for x in jax.tree.leaves(tree)]
    return count(jax.lax.stop_gradient(sum(corners, jnp.float32(0))), jnp.int32(1))


class Notes:
    """Filled by a `Spy`: `traced` as the step is traced, and `ran` as it runs."""

    def __init__(self) -> None:
        self.traced: list[Solve] = []
        self.ran: list[tuple[int, Solve]] = []

    def solves(self) -> list[Solve]:
        """Each solve once; one that ran in a loop or on many devices, at its longest."""
        longest = dict(sorted(self.ran, key=lambda run: run[1].attempts or 0))
        return [longest.get(i, solve) for i, solve in enumerate(self.traced)]

    def _report(self, index: int, samples: Array, attempts: Array, accepted: Array) -> None:
        counts = {"samples": int(samples), "attempts": int(attempts), "accepted": int(accepted)}
        self.ran.append((index, dataclasses.replace(self.traced[index], **counts)))


class Spy(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, and writes what it sees in `notes`."""

    adjoint: diffrax.AbstractAdjoint
    notes: Notes

    def loop(self, **call: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        index = len(self.notes.traced)
        self.notes.traced.append(_describe(call, isinstance(self.adjoint, ReplayAdjoint)))
        state, stats = self.adjoint.loop(**call)
        jax.debug.callback(
            functools.partial(self.notes._report, index),
            count_samples(state.y),
            max_in_batch(state.num_steps),
            max_in_batch(state.num_accepted_steps),
        )
        return state, stats
