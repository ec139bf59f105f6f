"""Runs updates and evaluations inside the budget, and recovers when the device runs out."""

import contextlib
import functools
import time
from typing import NamedTuple

import jax
import numpy as np

from ..planning.allocator import Allocator
from ..planning.cpu_peak import PeakMeter
from ..planning.exhaustion import may_run_out
from ..planning.program import device_bytes
from ..runs.log import Log
from ..strategies.form import Form
from .card_memory import CardMeter
from .feed import Inputs
from .figures import Stats
from .job import Job
from .lifeline import Lifeline, Repeat, is_lost, take_over
from .plans import Plans
from .run_plan import Request, RunPlan
from .state import TrainState

_WARMUP_CALLS = 3


class Outcome(NamedTuple):
    """Of one call."""

    state: TrainState
    stats: list[Stats]
    sample_faults: jax.Array
    call_s: float


class Engine:
    def __init__(self, job: Job, request: Request, log: Log) -> None:
        self.job, self._log, self.budget_bytes = job, log, request.budget_bytes
        devices = job.update.devices
        # Those that each have the budget.
        local = devices.local[:: devices.cores]
        self.meter = CardMeter(local) if devices.has_own_memory else PeakMeter(local)
        self._lifeline = Lifeline()
        self.allocator = Allocator(local[0].platform, self.budget_bytes, len(local))
        self.plans = Plans(job, request, log, self.meter, self.allocator)

    @property
    def run_plan(self) -> RunPlan:
        return self.plans.run_plan

    @property
    def calls(self) -> int:
        """Of the plan in force."""
        return self.plans.current.calls

    @property
    def warming_up(self) -> bool:
        return self.calls <= _WARMUP_CALLS

    @property
    def may_repeat_calls(self) -> bool:
        """Whether a state that a failed call consumes is computed again from earlier batches."""
        return self.run_plan.donates and self.job.update.devices.hosts == 1

    def close(self) -> None:
        self.meter.close()
        self.allocator.close()

    def call(self, step: int, state: TrainState, inputs: Inputs) -> Outcome:
        """Run the update, planning first if need be. `state` may be overwritten."""
        while True:
            with may_run_out():
                state = self.intact(step, state)
                if self.may_repeat_calls:
                    self._lifeline.before_call(state)
                return self._call(step, state, inputs)
            self.plans.shrink(step, self._rewound() if is_lost(state) else state, inputs)

    def moved_on(self, repeat: Repeat | None) -> None:
        """The run has taken up the state that the last call gave."""
        self._lifeline.after_call(repeat)

    def intact(self, step: int, state: TrainState) -> TrainState:
        """`state`, computed again if a call that failed has consumed it."""
        if self._lifeline.state is None or not is_lost(state):
            return state
        state = self._rewound()
        for repeat in self._lifeline.calls:
            state = self._call(step, state, repeat.make_inputs()).state
        return state

    def _rewound(self) -> TrainState:
        state = self.job.update.devices.replicate(self._lifeline.state)
        take_over(state)
        return state

    def _call(self, step: int, state: TrainState, inputs: Inputs) -> Outcome:
        self.plans.select(step, state, inputs)
        while True:
            outcome = self._attempt(state, inputs)
            if not any(stats.cut_short for stats in outcome.stats):
                return outcome
            # An update that was cut short changed nothing, so it can be made again.
            state = outcome.state if self.run_plan.donates else state
            if not self.plans.raise_max_steps(step, state, inputs):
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
        self.plans.current.calls += 1
        with self.meter.warming_up() if self.warming_up else contextlib.nullcontext():
            after, rows, faults, call_s = self.allocator.run(timed, keep_nothing=self.warming_up)
        stats = [Stats.read(row, self.job.update.metric_names) for row in rows.tolist()]
        return Outcome(after._replace(frozen=state.frozen), stats, faults, call_s)

    def _load_scoring_code(self, state: TrainState) -> None:
        """An update in one kernel calls no library, so scoring would be the first to load them."""
        if Form.ONE_KERNEL in self.run_plan.plan._candidate.form:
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
            self.plans.limit_scored_piece(piece)
            self.meter.pause()
            self.run_plan.evaluators[name] = evaluator.in_pieces_of(piece, state)
            self.meter.rebase(device_bytes(state))
