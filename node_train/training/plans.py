"""Keeps a plan for each shape of batch, and plans again as solves grow or memory runs out."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from ..planning import BudgetError
from ..planning.allocator import Allocator
from ..planning.budget import Budget, format_bytes
from ..planning.cpu_peak import PeakMeter
from ..planning.exhaustion import smaller_budget
from ..planning.program import Program, device_bytes
from ..planning.step import MANY_SHAPES, MANY_SHAPES_ADVICE
from ..runs.log import Log
from ..strategies.choice import Choice
from .card_memory import CardMeter
from .feed import PREFETCHED, Inputs
from .figures import Stats
from .job import Job
from .lifeline import take_over
from .run_plan import PREFETCHED_PART, Request, RunPlan, plan_run
from .state import TrainState

# Plan again when solves are this much longer than planned for, and that costs recomputation.
_GROWTH = 2.0
_NEAR_MAX_STEPS = 0.8
_MAX_STEPS_FACTOR = 4


def first_request(
    job: Job,
    model: PyTree,
    state: TrainState,
    inputs: Inputs,
    budget: Budget,
    steps: int | None,
    target: str | None = None,
) -> Request:
    options = job.options
    program = Program(job.update.train, (state, inputs), target=target)
    given = job.update.anatomy.state(model)
    on_device = [x for x in (*given.parameters, *given.model_state) if isinstance(x, jax.Array)]
    return Request(
        budget_bytes=program.budget_bytes(budget),
        choice=Choice.of(options.strategy, options.checkpoints),
        splits=1 if options.splits is None else options.fixed_splits,
        steps=steps,
        may_share_calls=options.updates_per_call is None,
        target=target,
        starting_model_bytes=device_bytes(on_device),
    )


@dataclasses.dataclass
class _InUse:
    """A plan, and what has happened since it was made."""

    run_plan: RunPlan
    planned_steps: int
    calls: int = 0
    costs: dict[tuple[int, int], tuple] = dataclasses.field(default_factory=dict)

    def recipe(self) -> dict[str, Any]:
        """Enough to compile the very same program again."""
        return {
            "adjoint": self.run_plan.plan._recipe,
            "splits": self.run_plan.update.splits,
            "planned_steps": self.planned_steps,
        }


class Plans:
    current: _InUse
    _rival: RunPlan | None = None

    def __init__(
        self,
        job: Job,
        request: Request,
        log: Log,
        meter: CardMeter | PeakMeter,
        allocator: Allocator,
    ) -> None:
        self.job, self._log = job, log
        self._request, self.budget_bytes = request, request.budget_bytes
        self._meter, self._allocator = meter, allocator
        self.compile_s, self.count = 0.0, 0
        # Each by `Inputs.signature`.
        self._in_use: dict[str, _InUse] = {}
        self._recipes: dict[str, dict[str, Any]] = {}
        self._seen: set[str] = set()
        self._winner: dict[str, Any] | None = None
        self._warned_of: int | None = None

    @property
    def run_plan(self) -> RunPlan:
        return self.current.run_plan

    def note(self, text: str) -> None:
        plan = dataclasses.replace(self.run_plan.plan, notes=(*self.run_plan.plan.notes, text))
        self.current.run_plan = dataclasses.replace(self.run_plan, plan=plan)

    def start(
        self,
        state: TrainState,
        inputs: Inputs,
        earlier: dict[str, Any] | None,
        rival: RunPlan | None = None,
    ) -> None:
        """Make the first plan.

        `earlier` is the `execution` of the run that this one resumes. `rival` is a plan of this run
        for another number of cores, whose evaluations need not be compiled again.
        """
        self._rival = rival
        if earlier:
            self._request = dataclasses.replace(self._request, max_steps=earlier["max_steps"])
            # The same program gives the same bits, so it is used again if nothing that shaped it
            # has changed. "auto" and shares come out a little different each time.
            same_budget = abs(earlier["budget_bytes"] / self.budget_bytes - 1) < 0.2
            settings = self._settings()
            if same_budget and earlier["settings"][: len(settings)] == settings:
                devices = self.job.update.devices
                inputs = inputs.repeated(devices, earlier["updates_per_call"])
                self._winner = earlier["adjoint"]
                self._recipes = _recipes_of(earlier, inputs, inputs.samples_per_device(devices))
                self._seen = set(self._recipes)
        self._plan_shape(state, inputs)
        self._rival = None
        if self.run_plan.donates:
            take_over(state)

    def execution(self) -> dict[str, Any]:
        """What a resumed run needs to repeat this one's arithmetic."""
        recipes = {signature: entry.recipe() for signature, entry in self._in_use.items()}
        return self.current.recipe() | {
            "shapes": self._recipes | recipes,
            "max_steps": self._request.max_steps,
            "settings": self._settings(),
            "budget_bytes": self.budget_bytes,
            "cores": self.job.update.devices.cores,
            "updates_per_call": self.run_plan.updates_per_call,
        }

    def _settings(self) -> list[Any]:
        options, strategy = self.job.options, self.job.options.strategy
        if not isinstance(strategy, str):
            strategy = self._request.choice.tiers[0][0].to_json()
        chosen = [strategy, options.checkpoints, options.fixed_splits, options.updates_per_call]
        shared_axis = [options.state_axis] if self.job.update.devices.partition else []
        return [*chosen, self.job.update.devices.count, *shared_axis]

    def announce(self, step: int, reason: str | None) -> None:
        self.count += 1
        content = self.run_plan.to_json() | {"budget_bytes": self.budget_bytes}
        self._log.event(step, "plan", reason, plan=content)
        self._log.say(str(self.run_plan.plan))

    def _plan(self, state: TrainState, inputs: Inputs, **changes: Any) -> None:
        """Plan for the standing request, with `changes` for this once."""
        self._meter.pause()
        request = dataclasses.replace(self._request, **changes)
        earlier = self.run_plan if self._in_use else self._rival
        found = plan_run(self.job, state, inputs, request, earlier)
        self.compile_s += found.compile_s
        self._winner = found.plan._recipe
        self.current = _InUse(found, found.plan.solver_steps or 0)
        self._in_use[inputs.signature] = self.current
        self._seen.add(inputs.signature)
        self._allocator.expect(*(x for e in self._in_use.values() for x in e.run_plan.executables))

    def _plan_again(self, state: TrainState, inputs: Inputs) -> None:
        """Plan without timing, and without the steps left, as a resumed run would too."""
        samples = inputs.samples or 1
        splits = self._request.splits
        changes = {"steps": None, "splits": splits if samples % (splits or 1) == 0 else None}
        choice = self._request.choice
        try:
            narrowed = choice.narrowed(self._winner) if self._winner else choice
            self._plan(state, inputs, choice=narrowed, **changes)
        except BudgetError:
            if len(choice.tiers) == 1:
                raise
            # Another strategy may have a lower floor.
            self._plan(state, inputs, **changes | {"steps": 1})

    def _plan_shape(self, state: TrainState, inputs: Inputs) -> None:
        recipe = self._recipes.pop(inputs.signature, None)
        # A run may have been stored with a loss that was cut although nobody asked for that.
        is_allowed = recipe and (recipe["splits"] == 1 or self.job.options.splits is not None)
        if recipe and is_allowed and (candidate := self._request.choice.restore(recipe["adjoint"])):
            same = {"choice": Choice.exactly(candidate), "splits": recipe["splits"]}
            try:
                self._plan(state, inputs, may_share_calls=False, **same)
            except BudgetError:
                self._plan_again(state, inputs)
            else:
                self.current.planned_steps = recipe["planned_steps"]
        elif self._winner:
            self._plan_again(state, inputs)
        else:
            self._plan(state, inputs)

    def select(self, step: int, state: TrainState, inputs: Inputs) -> None:
        """Put the plan for this batch in force, and make one if its shape is new."""
        if inputs.signature not in self._in_use:
            self._switch_shape(step, state, inputs)
        self.current = self._in_use[inputs.signature]

    def _switch_shape(self, step: int, state: TrainState, inputs: Inputs) -> None:
        largest = max(
            self._request.largest_inputs_bytes,
            device_bytes(inputs),
            self.run_plan.plan.parts[PREFETCHED_PART] // (PREFETCHED + 1),
        )
        self._request = dataclasses.replace(self._request, largest_inputs_bytes=largest)
        is_new = inputs.signature not in self._seen
        self._plan_shape(state, inputs)
        self._forget(lambda run_plan: not self._leaves_room(run_plan, largest))
        self.announce(step, None)
        message = f"A batch holds {inputs.signature}, so that is planned in the same budget."
        self._log.event(step, "new_shape", message)
        if is_new and len(self._seen) == MANY_SHAPES:
            self._log.event(step, "warning", f"Batches keep changing shape. {MANY_SHAPES_ADVICE}")

    def _leaves_room(self, run_plan: RunPlan, inputs_bytes: int) -> bool:
        """Whether the plan still fits while batches of this size wait."""
        extra = (PREFETCHED + 1) * inputs_bytes - run_plan.plan.parts[PREFETCHED_PART]
        needs = [executable.needed_bytes for executable in run_plan.executables if executable]
        return max(needs) + extra <= self._request.budget_bytes

    def _forget(self, is_stale: Callable[[RunPlan], bool]) -> None:
        self._in_use = {
            signature: entry
            for signature, entry in self._in_use.items()
            if entry is self.current or not is_stale(entry.run_plan)
        }

    def limit_scored_piece(self, samples: int) -> None:
        self._request = dataclasses.replace(self._request, largest_scored_piece=samples)

    def _replan(self, step: int, state: TrainState, inputs: Inputs, reason: str) -> bool:
        try:
            self._plan_again(state, inputs)
        except BudgetError as error:
            self._log.event(step, "warning", f"{reason} But no new plan fits. {error}")
            self.current.calls = 0
            return False
        self.announce(step, f"{reason} Planned again.")
        return True

    def _change_request(
        self, step: int, state: TrainState, inputs: Inputs, reason: str, **changes: Any
    ) -> bool:
        """Change what every shape is planned for, unless this one then has no plan."""
        before, self._request = self._request, dataclasses.replace(self._request, **changes)
        if not self._replan(step, state, inputs, reason):
            self._request = before
            return False
        self._forget(lambda _: True)
        self._recipes = {}
        return True

    def shrink(self, step: int, state: TrainState, inputs: Inputs) -> None:
        plan = self.run_plan.plan
        limit = smaller_budget(plan._executable)
        reason = (
            f"The device ran out of memory although {format_bytes(plan.predicted_bytes)} was "
            f"predicted, so the run now keeps to {format_bytes(limit)}."
        )
        self._log.event(step, "out_of_memory", predicted_bytes=plan.predicted_bytes)
        limit = min(limit, self.budget_bytes)
        if not self._change_request(step, state, inputs, reason, budget_bytes=limit):
            raise MemoryError(
                "The device ran out of memory, and no smaller plan exists. Stop other programs "
                "that use it, or shrink the model."
            )

    def raise_max_steps(self, step: int, state: TrainState, inputs: Inputs) -> bool:
        limit = self.run_plan.plan.max_steps
        if limit is None or limit == self._warned_of:
            return False
        self._warned_of = limit
        wanted = min(_MAX_STEPS_FACTOR * limit, self.job.options.max_steps_ceiling or 0)
        reason = f"Raising max_steps from {limit} to {wanted}."
        if wanted > limit and self._change_request(step, state, inputs, reason, max_steps=wanted):
            return True
        self._log.event(
            step,
            "warning",
            f"Solves are at or near max_steps={limit}. Raise it or max_steps_ceiling, or loosen "
            "the tolerances.",
        )
        return False

    def adapt(self, step: int, state: TrainState, inputs: Inputs, stats: Stats) -> None:
        """After a good update, prepare for solves as long as its longest."""
        plan, longest = self.run_plan.plan, int(stats.solver_steps_max)
        near = longest > _NEAR_MAX_STEPS * (plan.max_steps or math.inf)
        adaptive = any(solve.adaptive for solve in plan._solves)
        if near and adaptive and self.raise_max_steps(step, state, inputs):
            return
        planned = self.current.planned_steps
        has_grown = self._request.choice.is_resized and longest > _GROWTH * planned > 0
        if has_grown and (self.cost(stats)[1] or 0) > (plan.recomputation or 0) + 0.25:
            self._replan(
                step, state, inputs, f"Solves have grown from {planned} to {longest} steps."
            )
            self.current.planned_steps = max(self.current.planned_steps, longest)

    def cost(self, stats: Stats) -> tuple[int | None, float | None]:
        """Field evaluations and recomputed steps for each solver step, from the schedule."""
        counts, costs = (
            (int(stats.solver_steps_max), int(stats.accepted_steps_max)),
            self.current.costs,
        )
        if counts not in costs:
            costs[counts] = self.run_plan.cost(*counts)
        return costs[counts]


def _recipes_of(execution: dict[str, Any], inputs: Inputs, samples: int | None) -> dict[str, Any]:
    if "shapes" in execution:
        return dict(execution["shapes"])
    # The first release had one shape, and ended its settings with the sample count.
    return {inputs.signature: execution} if execution["settings"][-1] == samples else {}
