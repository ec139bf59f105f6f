"""Shares each batch between CPU cores where that is faster.

One XLA program keeps to one core unless its operations are large. So each core is made a virtual
device with a share of the samples, and the budget is for all of them together.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import PyTree

from ..planning import BudgetError, cache
from ..planning.budget import format_seconds
from ..planning.race import Load
from .devices import Devices
from .engine import Engine
from .feed import Inputs, sample_count
from .job import Job
from .options import DISPATCH_BOUND_S
from .run_plan import RunPlan, seconds
from .state import TrainState

# With fewer samples on a core, an operation's dispatch takes longer than the operation.
_LEAST_SAMPLES = 8
# A shorter run is over before a second plan could be compiled.
_LEAST_RUN_S = 1.0
_LEAST_GAIN = 1.15
# Room for the solves to grow, as a later plan cannot go back to one core.
_HEADROOM = 2
# Large operations use several cores as it is, which leaves little to gain.
_MOST_BUSY_SHARE = 0.7
_PROBED_CALLS, _TIMED_ROUNDS = 3, 7
_UNRELATED_KEYS = ("run_dir", "progress", "resume", "seed", "tensorboard")


class _Started(NamedTuple):
    engine: Engine
    state: TrainState
    inputs: Inputs

    def step_s(self) -> float:
        return seconds(self.engine.run_plan.plan.step, self.state, self.inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Start:
    """What the first plan of a run is made from. `job` and `state` are for one core."""

    job: Job
    state: TrainState
    batch: PyTree
    done: int
    steps: int
    new_engine: Callable[[Job, TrainState, Inputs], Engine]
    # The `execution` of the run that this one resumes.
    earlier: dict[str, Any] | None

    def engine(self) -> Engine:
        """Started, on one core or on several."""
        if (count := self._possible_cores()) == 1:
            return self._on(1).engine
        if self.earlier:
            return self._on_or_on_one(self.earlier.get("cores", 1), count)
        if not self.job.options.times_strategies:
            return self._on(1).engine
        config = self.job.options.config or {}
        key = ["cores", count, {k: v for k, v in config.items() if k not in _UNRELATED_KEYS}]
        if config and (known := cache.recall(key)):
            return self._on_or_on_one(known.get("cores", 1), count)
        load, engine = Load(), self._faster(count)
        if config:
            cache.remember(key, {"cores": engine.job.update.devices.cores}, was_busy=load.is_high())
        return engine

    def _possible_cores(self) -> int:
        options, devices = self.job.options, self.job.update.devices
        is_asked = (options.cores or 1) > 1 and options.devices is None
        if not is_asked or devices.count > 1 or devices.has_own_memory:
            return 1
        samples = sample_count(self.batch) or 1
        most = min(options.cores or 1, jax.device_count(), samples // _LEAST_SAMPLES)
        return max((n for n in range(1, most + 1) if samples % n == 0), default=1)

    def _on(self, cores: int, rival: RunPlan | None = None) -> _Started:
        job, state = self.job, self.state
        if cores > 1:
            update = dataclasses.replace(job.update, devices=Devices(cores, are_cores=True))
            job, state = dataclasses.replace(job, update=update), update.devices.replicate(state)
        rows = job.options.updates_per_call or 1
        inputs = Inputs.of(job.update.devices, [self.batch], self.done, rows)
        engine = self.new_engine(job, state, inputs)
        engine.plans.start(state, inputs, self.earlier, rival)
        return _Started(engine, state, inputs)

    def _on_or_on_one(self, cores: int, possible: int) -> Engine:
        divides = (sample_count(self.batch) or 1) % cores == 0
        if 1 < cores <= possible and divides:
            try:
                return self._on(cores).engine
            except BudgetError:
                pass  # One core needs less.
        return self._on(1).engine

    def _faster(self, count: int) -> Engine:
        one = self._on(1)
        if not self._may_gain(one, count):
            return one.engine
        try:
            many = self._on(count, one.engine.run_plan)
        except BudgetError:
            return one.engine
        rounds = [(one.step_s(), many.step_s()) for _ in range(_TIMED_ROUNDS)]
        one_s, many_s = (statistics.median(times[1:]) for times in zip(*rounds, strict=True))
        winner, loser = (many, one) if one_s > _LEAST_GAIN * many_s else (one, many)
        loser.engine.close()
        winner.engine.plans.compile_s += loser.engine.plans.compile_s
        winner.engine.plans.note(
            f"A step takes {format_seconds(one_s)} with the whole batch on one core, and "
            f"{format_seconds(many_s)} with it shared between {count}."
        )
        return winner.engine

    def _may_gain(self, one: _Started, count: int) -> bool:
        run_plan = one.engine.run_plan
        plan = run_plan.plan
        has_room = _HEADROOM * plan.predicted_bytes + count * plan.margin_bytes < plan.budget_bytes
        # A solve of one state has no samples to share out.
        are_apart = any(solve.samples >= count for solve in plan._solves)
        if not (
            has_room and are_apart and run_plan.updates_per_call == run_plan.update.splits == 1
        ):
            return False
        one.step_s()  # The first call loads the code.
        cpu_started_s = time.process_time()
        step_s = statistics.mean(one.step_s() for _ in range(_PROBED_CALLS))
        busy_cores = (time.process_time() - cpu_started_s) / (_PROBED_CALLS * step_s)
        is_long = step_s > DISPATCH_BOUND_S and step_s * self.steps > _LEAST_RUN_S
        return is_long and busy_cores < _MOST_BUSY_SHARE * count
