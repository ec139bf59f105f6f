"""Keeps a plan for each shape of batch, and plans again as solves grow or memory runs out."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..planning import BudgetError
from ..planning.allocator import Allocator
from ..planning.budget import Budget, format_bytes
from ..planning.exhaustion import may_run_out, smaller_budget
from ..planning.program import Program, device_bytes
from ..planning.step import MANY_SHAPES, MANY_SHAPES_ADVICE
from ..runs.folder import write_json
from ..runs.log import Log
from ..strategies.choice import Choice
from ..strategies.form import Form
from .card_memory import CardMeter
from .feed import PREFETCHED, Inputs
from .figures import Stats
from .job import Job
from .lifeline import Lifeline, is_lost, take_over
from .memory import PeakMeter
from .run_plan import PREFETCHED_PART, Request, RunPlan, plan_run
from .state import TrainState

_WARMUP_CALLS = 3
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
        splits=options.splits,
        steps=steps,
        may_share_calls=options.updates_per_call is None,
        target=target,
        starting_model_bytes=device_bytes(on_device),
    )


class Outcome(NamedTuple):
    """Of one call."""

    state: TrainState
    stats: list[Stats]
    sample_faults: jax.Array
    call_s: float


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


class Engine:
    _current: _InUse
    _rival: RunPlan | None = None

    def __init__(self, job: Job, request: Request, log: Log, run_dir: Path | None) -> None:
        self.job, self._log, self._run_dir = job, log, run_dir
        self._request, self.budget_bytes = request, request.budget_bytes
        devices = job.update.devices
        # Those that each have the budget.
        local = devices.local[:: devices.cores]
        self.meter = CardMeter(local) if devices.has_own_memory else PeakMeter(local)
        self._lifeline = Lifeline()
        self.allocator = Allocator(local[0].platform, self.budget_bytes, len(local))
        self.compile_s, self.plans = 0.0, 0
        # Each by `Inputs.signature`.
        self._in_use: dict[str, _InUse] = {}
        self._recipes: dict[str, dict[str, Any]] = {}
        self._seen: set[str] = set()
        self._winner: dict[str, Any] | None = None
        self._warned_of: int | None = None

    @property
    def run_plan(self) -> RunPlan:
        return self._current.run_plan

    @property
    def calls(self) -> int:
        """Of the plan in force."""
        return self._current.calls

    @property
    def warming_up(self) -> bool:
        return self.calls <= _WARMUP_CALLS

    def close(self) -> None:
        self.meter.close()
        self.allocator.close()

    def note(self, text: str) -> None:
        plan = dataclasses.replace(self.run_plan.plan, notes=(*self.run_plan.plan.notes, text))
        self._current.run_plan = dataclasses.replace(self.run_plan, plan=plan)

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
        return self._current.recipe() | {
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
        chosen = [strategy, options.checkpoints, options.splits, options.updates_per_call]
        shared_axis = [options.state_axis] if self.job.update.devices.partition else []
        return [*chosen, self.job.update.devices.count, *shared_axis]

    def announce(self, step: int, reason: str | None) -> None:
        self.plans += 1
        content = self.run_plan.to_json() | {"budget_bytes": self.budget_bytes}
        if self._run_dir:
            write_json(self._run_dir / "plan.json", content)
        self._log.event(step, "plan", reason, plan=content)
        self._log.say(str(self.run_plan.plan))

    def _plan(self, state: TrainState, inputs: Inputs, **changes: Any) -> None:
        """Plan for the standing request, with `changes` for this once."""
        self.meter.pause()
        request = dataclasses.replace(self._request, **changes)
        earlier = self.run_plan if self._in_use else self._rival
        found = plan_run(self.job, state, inputs, request, earlier)
        self.compile_s += found.compile_s
        self._winner = found.plan._recipe
        self._current = _InUse(found, found.plan.solver_steps or 0)
        self._in_use[inputs.signature] = self._current
        self._seen.add(inputs.signature)
        self.allocator.expect(*(x for e in self._in_use.values() for x in e.run_plan.executables))

    def _plan_again(self, state: TrainState, inputs: Inputs) -> None:
        """Plan without timing, and without the steps left, as a resumed run would too."""
        samples = inputs.samples_per_device(self.job.update.devices) or 1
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
        if recipe and (strategy := self._request.choice.restore(recipe["adjoint"])):
            choice = Choice.exactly(strategy, Form.from_json(recipe["adjoint"]))
            same = {"choice": choice, "splits": recipe["splits"]}
            try:
                self._plan(state, inputs, may_share_calls=False, **same)
            except BudgetError:
                self._plan_again(state, inputs)
            else:
                self._current.planned_steps = recipe["planned_steps"]
        elif self._winner:
            self._plan_again(state, inputs)
        else:
            self._plan(state, inputs)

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
            if entry is self._current or not is_stale(entry.run_plan)
        }

    def call(self, step: int, state: TrainState, inputs: Inputs) -> Outcome:
        """Run the update, planning first if need be. `state` may be overwritten."""
        while True:
            with may_run_out():
                state = self.intact(step, state)
                if self.run_plan.donates and self.job.update.devices.hosts == 1:
                    self._lifeline.before_call(state)
                return self._call(step, state, inputs)
            self._shrink(step, self._rewound() if is_lost(state) else state, inputs)

    def moved_on(self, inputs: Inputs) -> None:
        """The run has taken up the state that the call on `inputs` gave."""
        self._lifeline.after_call(inputs)

    def intact(self, step: int, state: TrainState) -> TrainState:
        """`state`, computed again if a call that failed has consumed it."""
        if self._lifeline.state is None or not is_lost(state):
            return state
        state = self._rewound()
        for inputs in self._lifeline.batches:
            state = self._call(step, state, self.job.update.devices.share_out(inputs)).state
        return state

    def _rewound(self) -> TrainState:
        state = self.job.update.devices.replicate(self._lifeline.state)
        take_over(state)
        return state

    def _call(self, step: int, state: TrainState, inputs: Inputs) -> Outcome:
        if inputs.signature not in self._in_use:
            self._switch_shape(step, state, inputs)
        self._current = self._in_use[inputs.signature]
        while True:
            outcome = self._attempt(state, inputs)
            if not any(stats.cut_short for stats in outcome.stats):
                return outcome
            # An update that was cut short changed nothing, so it can be made again.
            state = outcome.state if self.run_plan.donates else state
            if not self._raise_max_steps(step, state, inputs):
                return outcome

    def _attempt(self, state: TrainState, inputs: Inputs) -> Outcome:
        def timed() -> tuple:
            started = time.perf_counter()
            after, rows, faults = self.run_plan.plan.step(state, inputs)
            return after, np.asarray(rows), faults, time.perf_counter() - started

        if self.calls == 0:
            if not self.job.update.devices.has_own_memory:
                # The first call also loads code and starts threads, which no budget covers.
                self.allocator.run(timed, keep_nothing=True)
                self._load_scoring_code(state)
            self.meter.rebase(self.job.update.devices.cores * device_bytes((state, inputs)))
            self.allocator.rebase()
        self._current.calls += 1
        with self.meter.warming_up() if self.warming_up else contextlib.nullcontext():
            after, rows, faults, call_s = self.allocator.run(timed, keep_nothing=self.warming_up)
        stats = [Stats.read(row, self.job.update.metric_names) for row in rows.tolist()]
        return Outcome(after._replace(frozen=state.frozen), stats, faults, call_s)

    def _load_scoring_code(self, state: TrainState) -> None:
        """An update in one kernel calls no library, so scoring would be the first to load them."""
        if Form.ONE_KERNEL in self.run_plan.plan._form:
            for evaluator in self.run_plan.evaluators.values():
                load = functools.partial(evaluator.load_code, state.of_model())
                self.allocator.run(load, keep_nothing=True)

    def score(self, step: int, name: str, state: TrainState) -> dict[str, float]:
        """The evaluation of that name, in smaller pieces if the device runs out of memory."""
        while True:
            evaluator = self.run_plan.evaluators[name]
            with may_run_out():
                return evaluator.score(state, self.allocator)
            piece = evaluator.piece_samples // 2
            self._log.event(
                step, "out_of_memory", predicted_bytes=evaluator.executable.predicted_bytes
            )
            if not piece:
                raise MemoryError(
                    f"The device ran out of memory in scoring one {name} sample. Stop other "
                    "programs that use it, or score shorter samples."
                )
            self._log.event(
                step,
                "warning",
                f"The device ran out of memory, so {name} takes {piece} samples at a time.",
            )
            self._request = dataclasses.replace(self._request, largest_scored_piece=piece)
            self.meter.pause()
            self.run_plan.evaluators[name] = evaluator.in_pieces_of(piece, state)
            self.meter.rebase(device_bytes(state))

    def _replan(self, step: int, state: TrainState, inputs: Inputs, reason: str) -> bool:
        try:
            self._plan_again(state, inputs)
        except BudgetError as error:
            self._log.event(step, "warning", f"{reason} But no new plan fits. {error}")
            self._current.calls = 0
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

    def _shrink(self, step: int, state: TrainState, inputs: Inputs) -> None:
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

    def _raise_max_steps(self, step: int, state: TrainState, inputs: Inputs) -> bool:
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
        if near and adaptive and self._raise_max_steps(step, state, inputs):
            return
        planned = self._current.planned_steps
        has_grown = self._request.choice.is_resized and longest > _GROWTH * planned > 0
        if has_grown and (self.cost(stats)[1] or 0) > (plan.recomputation or 0) + 0.25:
            self._replan(
                step, state, inputs, f"Solves have grown from {planned} to {longest} steps."
            )
            self._current.planned_steps = max(self._current.planned_steps, longest)

    def cost(self, stats: Stats) -> tuple[int | None, float | None]:
        """Field evaluations and recomputed steps for each solver step, from the schedule."""
        counts, costs = (
            (int(stats.solver_steps_max), int(stats.accepted_steps_max)),
            self._current.costs,
        )
        if counts not in costs:
            costs[counts] = self.run_plan.cost(*counts)
        return costs[counts]


def _recipes_of(execution: dict[str, Any], inputs: Inputs, samples: int | None) -> dict[str, Any]:
    if "shapes" in execution:
        return dict(execution["shapes"])
    # The first release had one shape, and ended its settings with the sample count.
    return {inputs.signature: execution} if execution["settings"][-1] == samples else {}
