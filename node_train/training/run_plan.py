"""Defines what a run is planned for, and the compiled programs that planning gives."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..backend.footprint import Footprint
from ..planning import Plan
from ..planning.executable import Executable
from ..runs.records import PlanRecord
from ..strategies.allowed import AllowedStrategies
from .evaluation import Evaluator
from .update import Update


@dataclasses.dataclass(frozen=True)
class Request:
    """Says what a run is to be planned for. None leaves a choice to the planner."""

    budget_bytes: int
    allowed: AllowedStrategies
    # Into how many parts the loss is cut. None asks for as few as fit.
    splits: int | None
    max_steps: int | None = None
    # How many updates are to come.
    steps: int | None = None
    may_share_calls: bool = False
    # Of any shape, since it may be waiting while a smaller one is trained on.
    largest_inputs_bytes: int = 0
    target: str | None = None
    # What the caller's own copy of the starting weights takes on the device.
    starting_model_bytes: int = 0
    largest_scored_piece: int | None = None
    # In place of the longest solve of the example.
    planned_steps: int = 0
    # The candidate that won last, as JSON, and the `RunPlan.recipe`s of the run that this resumes.
    winner: Mapping[str, Any] | None = None
    recipes: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class RunPlan:
    update: Update
    plan: Plan
    updates_per_call: int
    # The loss alone, for timing; None for a GPU that is not here.
    forward: Executable | None
    evaluators: dict[str, Evaluator]
    compile_s: float
    # Whether a call overwrites its state.
    donates: bool
    # The longest solve that it was sized for.
    planned_steps: int
    # The largest inputs of any shape that it was sized for, on one device or core.
    inputs_bytes: int

    @property
    def footprints(self) -> list[Footprint]:
        """The memory of each program that the run calls, for all cores together."""
        scoring = [evaluator.executable for evaluator in self.evaluators.values()]
        present = filter(None, [self.plan.executable, self.forward, *scoring])
        return [each.footprint.times(self.update.devices.cores) for each in present]

    @property
    def has_effects(self) -> bool:
        """Whether the update has side effects, so that it may be called only to train."""
        return self.plan.executable.has_effects

    @property
    def recipe(self) -> dict[str, Any]:
        """The choices that it takes to compile the very same program again, as JSON."""
        adjoint, splits = self.plan.candidate.to_json(), self.update.splits
        return {"adjoint": adjoint, "splits": splits, "planned_steps": self.planned_steps}

    def with_note(self, note: str) -> "RunPlan":
        plan = dataclasses.replace(self.plan, notes=(*self.plan.notes, note))
        return dataclasses.replace(self, plan=plan)

    @functools.cached_property
    def cost(self) -> Callable[[int, int], tuple[int | None, float | None]]:
        """A function that gives field evaluations and recomputation for a solve's step counts.

        It takes the numbers of attempted and of accepted steps.
        """
        return functools.cache(self._cost)

    def _cost(self, attempts: int, accepted: int) -> tuple[int | None, float | None]:
        candidate, solves = self.plan.candidate, self.plan.solves
        solve = dataclasses.replace(solves[0], attempts=attempts, accepted=accepted)
        # With several solves, the counts do not say which took how many steps.
        is_alone = len(solves) == 1 and solve.repeats == 1
        count = candidate.field_evaluations(solve, attempts, accepted) if is_alone else None
        return count and count * self.update.splits, candidate.recomputation([solve])

    def record(self) -> PlanRecord:
        devices = self.update.devices
        return PlanRecord(
            **self.plan.to_json(),
            has_host_callbacks=self.plan.executable.has_host_callbacks,
            splits=self.update.splits,
            updates_per_call=self.updates_per_call,
            devices=devices.count // devices.cores,
            cores=devices.cores,
            matmul_precision=jax.config.jax_default_matmul_precision,  # pyright: ignore[reportAttributeAccessIssue]
            state_axis=devices.partition and devices.partition.axis,
        )
