"""Shares each batch between CPU cores where that is faster.

One XLA program keeps to one core unless its operations are large. So each core is made a virtual
device with a share of the samples, and the budget is for all of them together.
"""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import PyTree

from ..planning import BudgetError, cache
from ..planning.timing import MachineLoad, seconds
from ..units import format_seconds
from . import replanning
from .batches import Inputs, sample_count
from .devices import Devices
from .options import DISPATCH_BOUND_S
from .run_plan import Request, RunPlan
from .setup import TrainingSetup
from .state import TrainState

# With fewer samples on a core, an operation's dispatch takes longer than the operation.
_LEAST_SAMPLES = 8
# The share of a run's time that more cores may save, which has to pay for a second plan.
_HOPED_GAIN = 0.3
_LEAST_GAIN = 1.15
# Room for the solves to grow, as a later plan cannot go back to one core.
_HEADROOM = 2
# Large operations use several cores as it is, which leaves little to gain.
_MOST_BUSY_SHARE = 0.7
_PROBED_CALLS, _TIMED_ROUNDS = 3, 7
_UNRELATED_KEYS = ("run_dir", "progress", "resume", "seed", "tensorboard", "optimizer")


def choose_cores(
    setup: TrainingSetup,
    state: TrainState,
    batch: PyTree,
    done: int,
    request: Request,
    stored: Mapping[str, Any] | None,
) -> tuple[RunPlan, Request]:
    """Return a run's first plan, on one core or on several if that is faster.

    `stored` are the plans of the run that it resumes, if any.
    """
    options, count = setup.options, _possible_cores(setup, batch)

    def plan_on(cores: int, rival: RunPlan | None = None) -> tuple[RunPlan, Request]:
        own = setup.on(Devices(cores, are_cores=True)) if cores > 1 else setup
        asked = replanning.resumed(request, own, stored) if stored else request
        rows = stored["updates_per_call"] if stored and asked.winner else options.updates_per_call
        inputs = Inputs.of(own.devices, [batch], done, rows or 1)
        return replanning.plan_shape(own, own.devices.replicate(state), inputs, asked, rival), asked

    def plan_on_or_on_one(cores: int) -> tuple[RunPlan, Request]:
        if 1 < cores <= count and (sample_count(batch) or 1) % cores == 0:
            with contextlib.suppress(BudgetError):  # One core needs less.
                return plan_on(cores)
        return plan_on(1)

    if stored or count == 1 or not options.times_strategies:
        return plan_on_or_on_one(stored["cores"] if stored else 1)
    config = {k: v for k, v in (options.config or {}).items() if k not in _UNRELATED_KEYS}
    if config and (known := cache.recall(["cores", count, config])):
        return plan_on_or_on_one(known.get("cores", 1))
    load, found = MachineLoad(), plan_on(1)[0]
    if _may_gain(found, count, request.steps or 1, _timer(found, state, batch)):
        with contextlib.suppress(BudgetError):
            found = _faster(found, plan_on(count, found)[0], state, batch)
    if config:
        choice = {"cores": found.update.devices.cores}
        cache.remember(["cores", count, config], choice, was_busy=load.is_high())
    return found, request


def _possible_cores(setup: TrainingSetup, batch: PyTree) -> int:
    options, samples = setup.options, sample_count(batch) or 1
    if options.devices is not None or setup.devices.count > 1 or setup.devices.is_accelerator:
        return 1
    most = min(options.cores or 1, jax.device_count(), samples // _LEAST_SAMPLES)
    return max((n for n in range(1, most + 1) if samples % n == 0), default=1)


def _timer(found: RunPlan, state: TrainState, batch: PyTree) -> Callable[[], float]:
    devices = found.update.devices
    args = devices.replicate(state), Inputs.of(devices, [batch], 0, found.updates_per_call)
    return functools.partial(seconds, found.plan.step, *args)


def _may_gain(one: RunPlan, count: int, steps: int, time_step: Callable[[], float]) -> bool:
    plan = one.plan
    has_room = _HEADROOM * plan.predicted_bytes + count * plan.margin_bytes < plan.budget_bytes
    # A solve of one state has no samples to share out.
    are_apart = any(solve.samples >= count for solve in plan.solves)
    if one.has_effects or not (
        has_room and are_apart and one.updates_per_call == one.update.splits == 1
    ):
        return False
    time_step()  # The first call loads the code.
    cpu_started_s = time.process_time()
    step_s = statistics.mean(time_step() for _ in range(_PROBED_CALLS))
    busy_cores = (time.process_time() - cpu_started_s) / (_PROBED_CALLS * step_s)
    is_long = step_s > DISPATCH_BOUND_S and _HOPED_GAIN * step_s * steps > one.compile_s
    return is_long and busy_cores < _MOST_BUSY_SHARE * count


def _faster(one: RunPlan, many: RunPlan, state: TrainState, batch: PyTree) -> RunPlan:
    timers = [_timer(each, state, batch) for each in (one, many)]
    rounds = [[timer() for timer in timers] for _ in range(_TIMED_ROUNDS)]
    one_s, many_s = (statistics.median(times[1:]) for times in zip(*rounds, strict=True))
    winner = many if one_s > _LEAST_GAIN * many_s else one
    return dataclasses.replace(winner, compile_s=one.compile_s + many.compile_s).with_note(
        f"A step takes {format_seconds(one_s)} with the whole batch on one core, and "
        f"{format_seconds(many_s)} with it shared between {many.update.devices.cores}."
    )
