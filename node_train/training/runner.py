"""Owns the training state: makes the calls, holds the plans in force, and recovers a lost state."""

import dataclasses
import functools
import operator
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..backend.compile_options import CompileOptions
from ..backend.cpu.memory import CpuMemory
from ..backend.footprint import may_run_out
from ..backend.gpu.memory import GpuMemory
from ..planning import BudgetError
from ..planning.budget import Budget
from ..planning.device import device_bytes
from ..planning.table import MANY_PLANS, MANY_SHAPES_ADVICE, PlanTable
from ..planning.timing import seconds
from ..runs.migrations import ANY_SHAPE
from ..runs.recorder import Recorder
from ..runs.records import PlanRecord
from ..units import format_bytes
from ..waiting import waiting
from . import replanning
from .backup import HostBackup, is_lost, make_overwritable, on_host
from .batches import Inputs, signature
from .coming_batches import ComingBatches, naming_batch
from .cores import choose_cores
from .devices import Devices
from .run_plan import Request, RunPlan
from .run_planner import only_informative
from .setup import TrainingSetup
from .state import Progress, TrainState
from .stats import Stats

_WARMUP_CALLS = 3
# How many times in a run the loss is timed without its gradient.
_FORWARD_TIMINGS = 20


class Outcome(NamedTuple):
    """Holds the statistics of each update in one compiled call."""

    stats: list[Stats]
    sample_faults: jax.Array
    call_s: float
    forward_s: float | None = None


def _placed(progress: Progress, devices: Devices) -> Progress:
    """Return `progress` with its state on the devices, and its best model on a GPU's host."""
    state, best = devices.replicate(progress.state), progress.best
    if best and devices.is_accelerator:
        best = on_host(best._replace(frozen=devices.local_copy(state.frozen)))
    return Progress(state, best, progress.counters)


class Runner:
    """Holds the state of training and its plans, and makes each call of the compiled update.

    Nothing else may keep the first `progress`, or the device would hold two states.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        recorder: Recorder,
        progress: Progress,
        request: Request,
        shape: str,
    ) -> None:
        devices = setup.devices
        self.setup = setup
        self.progress = progress
        self.budget_bytes = request.budget_bytes
        self.compile_s = 0.0
        self._recorder = recorder
        self._request = request
        self._backup = HostBackup()
        # Cores share one budget, and other devices have one each.
        local = devices.local[:: devices.cores]
        memory = (
            GpuMemory(local) if devices.is_accelerator else CpuMemory(self.budget_bytes, len(local))
        )
        # Plans are told apart by `Inputs.signature`, since nothing else about a call ever changes.
        self._plans: PlanTable[str, RunPlan] = PlanTable(memory)
        self._shape = shape
        # How often each plan has been called.
        self._calls = dict.fromkeys(request.recipes.keys() - {ANY_SHAPE}, 0)
        self._warned_of_max_steps: int | None = None

    @classmethod
    def start(
        cls,
        setup: TrainingSetup,
        recorder: Recorder,
        progress: Progress,
        model: PyTree,
        coming: ComingBatches,
        budget: Budget,
        stored: dict[str, Any] | None,
        may_share_calls: bool,
    ) -> "Runner":
        """Return a runner that has plans for the largest batches to come.

        `stored` are the plans of the run that it resumes.
        """
        (step, batch), *others = coming.largest
        progress = _placed(progress, setup.devices)
        done = progress.counters.step
        inputs = Inputs.of(setup.devices, [batch], done, 1)
        steps = max(recorder.steps - done, 1)
        request = replanning.first_request(setup, model, progress.state, inputs, budget, steps)
        may_share_calls &= request.may_share_calls
        request = dataclasses.replace(request, may_share_calls=may_share_calls)
        with naming_batch(step, batch, done):
            found, request = choose_cores(setup, progress.state, batch, done, request, stored)
        found = found.with_note(coming.note) if coming.note else found
        setup = setup.on(found.update.devices)
        progress = _placed(progress, setup.devices)
        if found.donates:
            make_overwritable(progress.state)
        runner = cls(setup, recorder, progress, request, signature(batch))
        runner._adopt(signature(batch), found, request, "Resumed." if stored else None)
        for step, batch in others:
            with naming_batch(step, batch, done):
                inputs = Inputs.of(setup.devices, [batch], done, found.updates_per_call)
                runner._plan_new_shape(progress.state, inputs)
        return runner

    @property
    def memory(self) -> CpuMemory | GpuMemory:
        return self._plans.memory

    @property
    def step(self) -> int:
        return self.progress.counters.step

    @property
    def run_plan(self) -> RunPlan:
        return self._plans[self._shape]

    @property
    def is_warming_up(self) -> bool:
        return self._calls[self._shape] <= _WARMUP_CALLS

    @property
    def _may_repeat_calls(self) -> bool:
        """Whether a state that a failed call consumes is computed again from earlier batches."""
        return self.run_plan.donates and self.setup.devices.hosts == 1

    def plans_to_store(self) -> dict[str, Any]:
        """Return what a resumed run needs to repeat this run's arithmetic, as JSON."""
        return self.run_plan.recipe | {
            "shapes": {**self._request.recipes, **{k: x.recipe for k, x in self._plans.items()}},
            "max_steps": self._request.max_steps,
            "settings": replanning.PlanSettings.of(self.setup),
            "budget_bytes": self.budget_bytes,
            "cores": self.setup.devices.cores,
            "updates_per_call": self.run_plan.updates_per_call,
        }

    def update(self, inputs: Inputs, count: int) -> Outcome:
        """Make the `count` updates of one call, planning first if need be."""
        while not (made := self._try_call(inputs)):
            pass
        state, placed, outcome = made
        outcome = outcome._replace(stats=outcome.stats[:count])
        were_skipped = [bool(stats.fault) for stats in outcome.stats]
        gap_flags = functools.reduce(operator.or_, (stats.gap_flags for stats in outcome.stats))
        counters = self.progress.counters.after(were_skipped, gap_flags)
        self.progress = Progress(state, self.progress.best, counters)
        self._backup.after_call(inputs if self._may_repeat_calls else None)
        return outcome._replace(forward_s=self._time_forward(placed, count))

    def _try_call(self, inputs: Inputs) -> tuple[TrainState, Inputs, Outcome] | None:
        """Make the call, or return None with a new plan in force if the device has refused it."""
        try:
            with may_run_out():
                self.recover()
                if self._may_repeat_calls:
                    self._backup.before_call(self.progress.state)
                placed = inputs.placed(self.setup.devices)
                state, outcome = self._call(self.progress.state, placed)
                return state, placed, outcome
        except jax.errors.JaxRuntimeError as error:
            if not self._drop_command_buffers(inputs, error):
                raise
        else:
            placed = None  # A plan places its own copy.
            self._shrink(inputs)
        return None

    def keep_best(self, best: TrainState | None, **counters: float) -> None:
        """Keep `best` as the model with the lowest validation loss, and set these counters."""
        is_on_device = best and best is not self.progress.best and self.setup.devices.is_accelerator
        best = on_host(best) if best and is_on_device else best
        self.progress = dataclasses.replace(self.progress, best=best).counted(**counters)

    def recover(self) -> None:
        """Compute the state again, if a call that failed has consumed it."""
        if self._backup.state is not None and is_lost(self.progress.state):
            state = self._rewound()
            for inputs in self._backup.calls:
                state = self._call(state, inputs.placed(self.setup.devices))[0]
            self.progress = dataclasses.replace(self.progress, state=state)

    def _rewound(self) -> TrainState:
        make_overwritable(state := self.setup.devices.replicate(self._backup.state))
        return state

    def _call(self, state: TrainState, inputs: Inputs) -> tuple[TrainState, Outcome]:
        if inputs.signature not in self._plans:
            self._plan_new_shape(state, inputs)
        if self._shape != inputs.signature and not self._calls[inputs.signature]:
            # It was planned ahead, and plan.json has had another plan since.
            self._recorder.replace_plan(self._record_of(self._plans[inputs.signature]))
        self._shape = inputs.signature
        while True:
            after, outcome = self._attempt(state, inputs)
            # An update that was cut short changed nothing, so it can be made again.
            state = after if self.run_plan.donates else state
            is_cut_short = any(stats.cut_short for stats in outcome.stats)
            if not (is_cut_short and self._raise_max_steps(state, inputs)):
                return after, outcome

    def _attempt(self, state: TrainState, inputs: Inputs) -> tuple[TrainState, Outcome]:
        def timed() -> tuple:
            started = time.perf_counter()
            after, rows, faults = self.run_plan.plan.step(state, inputs)
            return after, np.asarray(rows), faults, time.perf_counter() - started

        # On a CPU the first call also loads code and starts threads, which no budget covers. So it
        # is made twice, or goes unmeasured if it has effects.
        is_on_cpu = not self.setup.devices.is_accelerator
        unmeasured_calls = int(is_on_cpu and self.run_plan.has_effects)
        if self._calls[self._shape] == unmeasured_calls:
            if is_on_cpu and not unmeasured_calls:
                self.memory.run(timed, is_warm_up=True)
            if is_on_cpu:
                self._load_scoring_code(state)
            self.memory.measure_from_here(self.setup.devices.cores * device_bytes((state, inputs)))
        self._calls[self._shape] += 1
        after, rows, faults, call_s = self.memory.run(timed, is_warm_up=self.is_warming_up)
        stats = [Stats.read(row, self.setup.update.metric_names) for row in rows.tolist()]
        return after._replace(frozen=state.frozen), Outcome(stats, faults, call_s)

    def _load_scoring_code(self, state: TrainState) -> None:
        """Load the libraries that evaluation calls, if the update will not load them."""
        if CompileOptions.ONE_KERNEL in self.run_plan.plan.candidate.options:
            for evaluator in self.run_plan.evaluators.values():
                load = functools.partial(evaluator.load_code, state.of_model())
                self.memory.run(load, is_warm_up=True)

    def _time_forward(self, inputs: Inputs, count: int) -> float | None:
        calls, forward = self._calls[self._shape], self.run_plan.forward
        period = max(4, self._recorder.steps // (_FORWARD_TIMINGS * count))
        # The first timing after compiling falls in the warm-up, and so stays out of the median.
        if forward and (calls == 1 or calls % period == 0):
            with only_informative():
                timed = functools.partial(seconds, forward, self.progress.state, inputs)
                return self.memory.run(timed, is_warm_up=self.is_warming_up)
        return None

    def score(self, name: str, state: TrainState) -> dict[str, float]:
        """Return the scores of the evaluation `name`, in smaller pieces if memory runs out."""
        while True:
            evaluator = self.run_plan.evaluators[name]
            with (
                may_run_out(),
                waiting(
                    f"scoring the {name} data",
                    is_shown=self.setup.shows_progress,
                    is_announced=False,
                ),
            ):
                return evaluator.score(state, self.memory)
            self._record_running_out(evaluator.executable.footprint.predicted_bytes)
            if not (piece := evaluator.piece_samples // 2):
                raise MemoryError(
                    f"The device ran out of memory in scoring one {name} sample. Stop other "
                    "programs that use it, or score shorter samples."
                )
            self._warn(f"The device ran out of memory, so {name} takes {piece} samples at a time.")
            self._request = dataclasses.replace(self._request, largest_scored_piece=piece)
            self.memory.pause()
            evaluators = self.run_plan.evaluators | {name: evaluator.in_pieces_of(piece, state)}
            self._plans[self._shape] = dataclasses.replace(self.run_plan, evaluators=evaluators)
            self.memory.measure_from_here(device_bytes(state))

    def adapt(self, inputs: Inputs, stats: Stats) -> None:
        """Plan again or raise `max_steps`, if the solves of a good update have grown that much."""
        current, state = self.run_plan, self.progress.state
        longest, accepted = int(stats.solver_steps_max), int(stats.accepted_steps_max)
        if replanning.is_near_max_steps(current, longest) and self._raise_max_steps(state, inputs):
            return
        if replanning.has_outgrown(self._request, current, longest, accepted):
            reason = f"Solves have grown from {current.planned_steps} to {longest} steps."
            self._replan(state, inputs, self._request, reason)
            steps = max(self.run_plan.planned_steps, longest)
            self._plans[self._shape] = dataclasses.replace(self.run_plan, planned_steps=steps)

    def _plan_new_shape(self, state: TrainState, inputs: Inputs) -> None:
        request = replanning.for_new_shape(self._request, self.run_plan, inputs)
        is_new, found = inputs.signature not in self._calls, self._plan(state, inputs, request)
        self._plans.keep_only(lambda each: replanning.still_fits(each, request))
        self._adopt(inputs.signature, found, request, None)
        message = f"A batch holds {inputs.signature}, so that is planned in the same budget."
        self._recorder.event(self.step, "new_shape", message)
        if is_new and len(self._calls) == MANY_PLANS:
            self._warn(f"Batches keep changing shape. {MANY_SHAPES_ADVICE}")

    def _shrink(self, inputs: Inputs) -> None:
        request = replanning.after_running_out(self._request, self.run_plan)
        self._record_running_out(predicted_bytes := self.run_plan.plan.predicted_bytes)
        reason = (
            f"The device ran out of memory although {format_bytes(predicted_bytes)} was "
            f"predicted, so the run now keeps to {format_bytes(request.budget_bytes)}."
        )
        if not self._replan(self._state_to_plan_on(), inputs, request, reason):
            raise MemoryError(
                "The device ran out of memory, and no smaller plan exists. Stop other programs "
                "that use it, or shrink the model."
            )

    def _drop_command_buffers(self, inputs: Inputs, error: Exception) -> bool:
        """Plan again without command buffers, if XLA may have failed to capture one.

        That shows only in a program's first call, which a plan that is not timed has yet to make.
        """
        has_buffers = CompileOptions.COMMAND_BUFFERS in self.run_plan.plan.candidate.options
        if not has_buffers or self._calls[self._shape] > 1 or self.setup.devices.hosts > 1:
            return False
        request = replanning.without_options(self._request, self.run_plan)
        reason = f"XLA failed with loops in command buffers ({str(error).splitlines()[0]})."
        return self._replan(self._state_to_plan_on(), inputs, request, reason)

    def _state_to_plan_on(self) -> TrainState:
        return self._rewound() if is_lost(self.progress.state) else self.progress.state

    def _raise_max_steps(self, state: TrainState, inputs: Inputs) -> bool:
        limit = self.run_plan.plan.max_steps
        if limit is None or limit == self._warned_of_max_steps:
            return False
        self._warned_of_max_steps = limit
        request = replanning.with_more_steps(
            self._request, limit, self.setup.options.max_steps_ceiling
        )
        if request and self._replan(
            state, inputs, request, f"Raising max_steps from {limit} to {request.max_steps}."
        ):
            return True
        self._warn(
            f"Solves are at or near max_steps={limit}. Raise it or max_steps_ceiling, or loosen "
            "the tolerances."
        )
        return False

    def _replan(self, state: TrainState, inputs: Inputs, request: Request, reason: str) -> bool:
        """Plan the current shape again, and return whether a new plan fits.

        If one does, a changed request then holds for every shape.
        """
        try:
            found = self._plan(state, inputs, request)
        except BudgetError as error:
            self._warn(f"{reason} But no new plan fits. {error}")
            self._calls[self._shape] = 0  # So that measuring starts again.
            return False
        if request is not self._request:
            self._plans.clear()
        self._adopt(inputs.signature, found, request, f"{reason} Planned again.")
        return True

    def _plan(self, state: TrainState, inputs: Inputs, request: Request) -> RunPlan:
        self.memory.pause()
        inputs = inputs.placed(self.setup.devices)
        with waiting("planning again", is_shown=self.setup.shows_progress, is_announced=False):
            return replanning.plan_shape(self.setup, state, inputs, request, self.run_plan)

    def _adopt(self, shape: str, found: RunPlan, request: Request, reason: str | None) -> None:
        self._shape, self._calls[shape] = shape, 0
        self._plans.adopt(shape, found)
        self._request = replanning.after_planning(request, shape, found)
        self.compile_s += found.compile_s
        self._recorder.plan(self.step, self._record_of(found), reason)
        self._recorder.say(str(found.plan))

    def _record_of(self, found: RunPlan) -> PlanRecord:
        return dataclasses.replace(found.record(), budget_bytes=self.budget_bytes)

    def _record_running_out(self, predicted_bytes: int) -> None:
        self._recorder.event(self.step, "out_of_memory", predicted_bytes=predicted_bytes)

    def _warn(self, message: str) -> None:
        self._recorder.warn(self.step, message)
