"""What the planner knows about each `diffeqsolve` call in a step."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import diffrax
import jax

from ..adjoints.call import Call
from ..adjoints.nested_scan import Nesting
from ..adjoints.trees import size_bytes

_HEADROOM = 1.25
# An untrained field takes three or four steps, and seldom stays so easy.
_TRAINED_STEPS = 16
# This stands in for the step count of an adaptive solve that could not be run.
_UNMEASURED_STEPS = 256

# A pair for each phase of an uneven batch: the divisor of the batch size, and the solver steps.
Narrowing = tuple[tuple[int, int], ...]


class Storage(NamedTuple):
    """What one strategy stores and evaluates for one sample of a solve.

    Attributes:
        record_bytes: The bytes kept for each solver step that is stored.
        tape_bytes: The bytes of a tape with room for the times of `max_steps` steps.
        evaluations: The calls of the vector field in each step, and before the first step. None if
            they cannot be counted.
        timed_bytes: What a gradient with respect to times would add to `record_bytes` and to
            `tape_bytes`.
        weight_bytes: The bytes of the floating-point arrays that the vector field reads, if known.
    """

    record_bytes: int = 0
    tape_bytes: int = 0
    evaluations: tuple[int, int] | None = None
    timed_bytes: tuple[int, int] = (0, 0)
    weight_bytes: int = 0

    def timed(self) -> "Storage":
        """Return the storage that a gradient with respect to times needs."""
        record_bytes, tape_bytes = self.timed_bytes
        return self._replace(
            record_bytes=self.record_bytes + record_bytes,
            tape_bytes=self.tape_bytes + tape_bytes,
            timed_bytes=(0, 0),
        )


@dataclasses.dataclass(frozen=True)
class Solve:
    """What the planner knows about one `diffeqsolve` call. Sizes are for one sample.

    Attributes:
        max_steps: The solve's limit on its steps, or None if it has none.
        adaptive: Whether its step size controller is adaptive.
        state_bytes: The bytes of its state.
        dense_jacobian_bytes: The bytes of a dense Jacobian of the vector field, if the solver is an
            implicit Runge-Kutta method, and otherwise zero.
        sized_by_max_steps: Whether its outputs have room for `max_steps`, because it saves steps or
            a dense solution.
        saved_states: The number of times listed in its `SaveAt`.
        throws: Whether it raises an error when it fails.
        tolerance: The looser of rtol and atol, if the controller has them as plain numbers.
        storages: Pairs of a strategy's name and its `Storage`. Unlike a dict, they can be hashed.
        samples: How many samples the `vmap`s around it solve at once.
        time_grids: How many separate sequences of step times those samples have.
        repeats: How often a loop runs it before the backward pass begins.
        scan_lengths: The lengths of those loops, the innermost first.
        attempts: The measured number of steps, accepted or rejected, or None if it was not run.
        accepted: The measured number of accepted steps, or None if it was not run.
        will_grow: Whether it is planned for a long run, in which its steps may multiply, and not
            only for the example arguments.
        has_event: Whether an event can end it.
        shares_differentiated_times: Whether its times are differentiated outside a `vmap` whose
            samples share them.
        halving_steps: The attempts after which a half, a quarter and so on of its samples have yet
            to finish.
        narrowing: The phases in which to drop finished samples from the batch, as pairs of a
            divisor of the batch size and a number of steps. None unless that would pay.
        stays_whole: Whether phases are ruled out, because it has jumps or more than one `vmap`.
        is_differentiated: Whether a derivative passes through it. If not, nothing is stored.
    """

    max_steps: int | None
    adaptive: bool
    state_bytes: int
    dense_jacobian_bytes: int
    sized_by_max_steps: bool
    saved_states: int
    throws: bool
    tolerance: float | None
    storages: tuple[tuple[str, Storage], ...]
    samples: int = 1
    time_grids: int = 1
    repeats: int = 1
    scan_lengths: tuple[int, ...] = ()
    attempts: int | None = None
    accepted: int | None = None
    will_grow: bool = False
    has_event: bool = False
    shares_differentiated_times: bool = False
    halving_steps: tuple[int, ...] = ()
    narrowing: Narrowing | None = None
    stays_whole: bool = False
    is_differentiated: bool = True

    @classmethod
    def of(cls, call: Call, storages: Mapping[str, Storage]) -> "Solve":
        """Describe a call of `diffeqsolve`, before any `vmap` or derivative is applied to it."""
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
        """Return this solve under a derivative, with respect to its times too if `in_times`."""
        solve = dataclasses.replace(self, is_differentiated=True)
        if not in_times:
            return solve
        storages = tuple((name, storage.timed()) for name, storage in self.storages)
        is_shared = self.shares_differentiated_times or self.samples > self.time_grids
        return dataclasses.replace(solve, storages=storages, shares_differentiated_times=is_shared)

    def mapped(self, size: int, *, has_own_times: bool) -> "Solve":
        """Return this solve under a `vmap` of `size`, which maps its times if `has_own_times`."""
        time_grids = self.time_grids * (size if has_own_times or self.steps_vary else 1)
        return dataclasses.replace(
            self,
            samples=self.samples * size,
            time_grids=time_grids,
            stays_whole=self.stays_whole or self.samples > 1,
        )

    def shared_by(self, devices: int) -> "Solve":
        """Return this solve with its state and records divided between `devices`."""

        def part(size_bytes: int) -> int:
            return math.ceil(size_bytes / devices)

        storages = [(k, s._replace(record_bytes=part(s.record_bytes))) for k, s in self.storages]
        return dataclasses.replace(
            self, state_bytes=part(self.state_bytes), storages=tuple(storages)
        )

    def in_scan(self, length: int) -> "Solve":
        """Return this solve in the body of a differentiated scan of that length."""
        lengths = (*self.scan_lengths, length)
        return dataclasses.replace(self, repeats=self.repeats * length, scan_lengths=lengths)

    def in_blocks(self, nesting: Nesting) -> "Solve":
        """Return what is stored at one time if the scans around it are recomputed in blocks."""
        repeats = 1
        for length in self.scan_lengths:
            if blocks := dict(nesting).get(length):
                return dataclasses.replace(self, repeats=repeats * blocks[-1])
            repeats *= length
        return self

    def in_parts(self, samples: int) -> "Solve":
        """Return what is stored at one time if it is recomputed in microbatches of `samples`."""
        sizes = {"samples": min(self.samples, samples), "time_grids": min(self.time_grids, samples)}
        return dataclasses.replace(self, **sizes, repeats=1, narrowing=None)

    @property
    def steps_vary(self) -> bool:
        """Return whether the step count depends on the weights and the sample."""
        return self.adaptive or self.has_event

    @property
    def copies(self) -> int:
        """Return how many sets of records are stored: one for each sample and repeat, or none."""
        return self.samples * self.repeats * self.is_differentiated

    def storage(self, strategy_name: str) -> Storage:
        """Return what the strategy of this name stores for one sample."""
        return dict(self.storages)[strategy_name]

    def steps(self, *, rejected_too: bool) -> int:
        """Return the measured number of steps, or a guess if the solve was not run.

        Rejected steps are counted if `rejected_too`, and always in a batch.
        """
        if self.attempts is None or self.accepted is None:
            bound = self.max_steps or _UNMEASURED_STEPS
            return min(bound, _UNMEASURED_STEPS) if self.steps_vary else bound
        # In a batch, some sample accepts nearly every attempt.
        return max(1, self.attempts if rejected_too or self.samples > 1 else self.accepted)

    def steps_with_headroom(self, *, rejected_too: bool) -> int:
        """Return `steps`, with a margin if a measured count may grow, up to `max_steps`."""
        steps = self.steps(rejected_too=rejected_too)
        if self.steps_vary and self.attempts is not None:
            steps = max(math.ceil(_HEADROOM * steps) + 2, _TRAINED_STEPS * self.will_grow)
        return min(steps, self.max_steps or steps)
