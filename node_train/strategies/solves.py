"""What the planner knows about each `diffeqsolve` call in a step."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import diffrax
import jax

from ..adjoints.call import Call
from ..adjoints.trees import size_bytes

_HEADROOM = 1.25
# An untrained field takes three or four steps, and seldom stays so easy.
_TRAINED_STEPS = 16
# Stands in for the step count of an adaptive solve that could not be run.
_UNMEASURED_STEPS = 256

# For each phase of an uneven batch: by how much it divides the batch, and its solver steps.
Narrowing = tuple[tuple[int, int], ...]


class Storage(NamedTuple):
    """How one strategy treats one sample of a solve."""

    # For each solver step that it stores.
    record_bytes: int = 0
    # For the times of every possible step.
    tape_bytes: int = 0
    # Field evaluations in a step, and before the first; None if they cannot be counted.
    evaluations: tuple[int, int] | None = None
    # What a gradient in times would add to the record and to the tape.
    timed_bytes: tuple[int, int] = (0, 0)

    def timed(self) -> "Storage":
        record_bytes, tape_bytes = self.timed_bytes
        return Storage(
            self.record_bytes + record_bytes, self.tape_bytes + tape_bytes, self.evaluations
        )


@dataclasses.dataclass(frozen=True)
class Solve:
    """Sizes are for one of its `samples`."""

    max_steps: int | None
    adaptive: bool
    state_bytes: int
    dense_jacobian_bytes: int
    sized_by_max_steps: bool
    saved_states: int
    throws: bool
    # The looser of rtol and atol, if the controller has them as plain numbers.
    tolerance: float | None
    # By the name of the strategy. Pairs, so that a solve can be hashed.
    storages: tuple[tuple[str, Storage], ...]
    # How many the `vmap`s around it solve at once, and how many of those keep their own time.
    samples: int = 1
    time_grids: int = 1
    # How often a loop runs it before the backward pass begins.
    repeats: int = 1
    attempts: int | None = None
    accepted: int | None = None
    # Whether it is planned for a long run, and not only for the example arguments.
    will_grow: bool = False
    has_event: bool = False
    # Whether the times are differentiated outside a `vmap` whose samples share them.
    shares_differentiated_times: bool = False
    # The attempts after which a half, a quarter and so on of its samples have yet to finish.
    halving_steps: tuple[int, ...] = ()
    # None unless that would pay.
    narrowing: Narrowing | None = None
    # Whether it has jumps or more than one `vmap`, with which a batch stays whole.
    stays_whole: bool = False
    # If it is not, nothing is stored of it.
    is_differentiated: bool = True

    @classmethod
    def of(cls, call: Call, storages: Mapping[str, Storage]) -> "Solve":
        is_dense = isinstance(call.solver, diffrax.AbstractRungeKutta) and isinstance(
            call.solver, diffrax.AbstractImplicitSolver
        )
        unknowns = sum(x.size for x in jax.tree.leaves(call.y0))
        tolerances = [getattr(call.stepsize_controller, name, None) for name in ("rtol", "atol")]
        return cls(
            max_steps=call.max_steps,
            adaptive=call.is_adaptive,
            state_bytes=size_bytes(call.y0),
            dense_jacobian_bytes=unknowns * size_bytes(call.y0) if is_dense else 0,
            sized_by_max_steps=call.saves_steps,
            saved_states=sum(len(sub.ts) for sub in call.timed_subs),
            throws=call.throw,
            tolerance=max((x for x in tolerances if isinstance(x, int | float)), default=None),
            storages=tuple(storages.items()),
            has_event=call.event is not None,
            stays_whole=getattr(call.stepsize_controller, "jump_ts", None) is not None,
            is_differentiated=False,
        )

    def differentiated(self, *, in_times: bool) -> "Solve":
        """Return the same solve under a derivative, which may be in its times too."""
        solve = dataclasses.replace(self, is_differentiated=True)
        if not in_times:
            return solve
        storages = tuple((name, storage.timed()) for name, storage in self.storages)
        is_shared = self.shares_differentiated_times or self.samples > self.time_grids
        return dataclasses.replace(solve, storages=storages, shares_differentiated_times=is_shared)

    def mapped(self, size: int, *, has_own_times: bool) -> "Solve":
        """The same solve under a `vmap`."""
        time_grids = self.time_grids * (size if has_own_times or self.steps_vary else 1)
        return dataclasses.replace(
            self,
            samples=self.samples * size,
            time_grids=time_grids,
            stays_whole=self.stays_whole or self.samples > 1,
        )

    def shared_by(self, devices: int) -> "Solve":
        """One device's part of it."""

        def part(size_bytes: int) -> int:
            return math.ceil(size_bytes / devices)

        storages = [(k, s._replace(record_bytes=part(s.record_bytes))) for k, s in self.storages]
        return dataclasses.replace(
            self, state_bytes=part(self.state_bytes), storages=tuple(storages)
        )

    def in_parts(self, samples: int) -> "Solve":
        """What is stored of it at one time, if it is solved again in parts on the way back."""
        sizes = {"samples": min(self.samples, samples), "time_grids": min(self.time_grids, samples)}
        return dataclasses.replace(self, **sizes, repeats=1, narrowing=None)

    @property
    def steps_vary(self) -> bool:
        """Whether the step count depends on the weights and the sample."""
        return self.adaptive or self.has_event

    @property
    def copies(self) -> int:
        """How many times over its records are stored."""
        return self.samples * self.repeats * self.is_differentiated

    def storage(self, strategy_name: str) -> Storage:
        return dict(self.storages)[strategy_name]

    def steps(self, *, rejected_too: bool) -> int:
        if self.attempts is None or self.accepted is None:
            bound = self.max_steps or _UNMEASURED_STEPS
            return min(bound, _UNMEASURED_STEPS) if self.steps_vary else bound
        # In a batch, some sample accepts nearly every attempt.
        return max(1, self.attempts if rejected_too or self.samples > 1 else self.accepted)

    def steps_with_headroom(self, *, rejected_too: bool) -> int:
        steps = self.steps(rejected_too=rejected_too)
        if self.steps_vary and self.attempts is not None:
            steps = max(math.ceil(_HEADROOM * steps) + 2, _TRAINED_STEPS * self.will_grow)
        return min(steps, self.max_steps or steps)
