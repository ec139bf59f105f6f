"""`nt.fit`: sets a run up, trains, and sums it up."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from ..checks import require_count
from ..planning import Plan
from ..planning.budget import Budget
from ..planning.pool import oversized
from ..runs.folder import claimed, require_free, write_json
from ..runs.log import Log
from .cores import Start
from .devices import Devices
from .engine import Engine
from .evaluation import Evaluation
from .feed import Batches, Inputs, host_batches
from .job import Job
from .keeper import Keeper, Stored, ingredients
from .lifeline import on_host
from .loop import Loop, OnStep
from .more_steps import model_with_more_steps
from .options import FitOptions
from .plans import first_request
from .state import Progress, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """What `fit` returns.

    Attributes:
        model: The best on validation, or else the latest.
        plan: The last one in force.
        summary: As in summary.json. Its "unsaved" names any file that could not be written.
        optimizer_state: After the last update, whichever model was the best.
    """

    model: PyTree
    plan: Plan
    summary: dict[str, Any]
    optimizer_state: PyTree = None


def fit(
    model: PyTree,
    loss: Callable,
    optimizer: optax.GradientTransformation,
    batches: Batches,
    *,
    steps: int,
    budget: Budget = "auto",
    run_dir: str | os.PathLike | None = None,
    validation: Evaluation | None = None,
    test: Evaluation | None = None,
    trainable: PyTree = None,
    on_step: OnStep | None = None,
    options: FitOptions = FitOptions(),
) -> FitResult:
    """Train the floating-point arrays in `model` for `steps` updates, inside `budget`.

    Args:
        model: Any pytree.
        loss: `loss(model, batch, *, adjoint)` returns `(value, solution)` or an `nt.Output`. It
            passes `adjoint` and `throw=False` to its solves. If it takes a `key`, it gets a new
            one at every step.
        optimizer: From optax.
        batches: An iterable, gone through as often as needed, or a function of the step number.
        steps: How many updates to make, counting those before a resume.
        budget: Memory on each device, for all that training keeps there.
        run_dir: An empty or new folder for the cost log, the snapshots and the model.
        validation: Scored during training. The model with its lowest "loss" is the result.
        test: Scored once, at the end.
        trainable: An Equinox filter spec. The other arrays get no gradient, no weight decay and
            no optimiser state.
        on_step: `on_step(row, model)` gets each line of steps.jsonl. Returning True ends the run.
        options: Everything else.

    Raises:
        BudgetError: Before any step, if nothing fits.
        TrainingError: If updates keep failing.
    """
    require_count("steps", steps)
    if run_dir is None and (options.resume or options.tensorboard or options.profile_steps):
        raise ValueError("resume, tensorboard and profile_steps need a run_dir.")
    if on_step is not None and not callable(on_step):
        raise ValueError(f"on_step must be a function of (row, model), not {on_step!r}.")
    started, devices = time.perf_counter(), Devices(options.devices, options.state_axis)
    source = None if run_dir is None else Path(run_dir)
    folder = source if devices.is_writer else None

    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(claimed(folder, **_folder_rules(options.resume)))
        log = Log(folder, steps, options.progress and devices.is_writer, options.tensorboard)
        stack.callback(log.close)

        stored = None
        if options.resume and source:
            stored = Stored.find(source, steps, lambda message: log.event(0, "warning", message))
        done = stored.step if stored else 0
        # Hosts whose last batches differ in length could not make one batch of them.
        refills = stored.refills_batches if stored else devices.hosts > 1
        stream = host_batches(batches, done, refills)
        first = next(stream, None)
        settings = {"trainable": trainable, "devices": devices, "options": options}
        job = Job.of(model, loss, optimizer, first, **settings, validation=validation, test=test)
        for message in job.warnings:
            log.event(done, "warning", message)

        progress, facts = Progress(job.initial_state(model)), {"refills_batches": refills}
        keeper = Keeper(job, facts)
        if source:
            keeper.require_storable(progress.state)
            found = ingredients(job, progress.state, batches, None if done else first)
            keeper = Keeper(job, facts | {"ingredients": found}, stored.model_step if stored else 0)
        if stored:
            progress = keeper.restore(stored, progress.state, log)
        progress = _placed(progress, devices)

        left = max(steps - done, 1)

        def new_engine(job: Job, state: TrainState, inputs: Inputs) -> Engine:
            request = first_request(job, model, state, inputs, budget, left)
            # `on_step` is to see the model after every update.
            may_share_calls = request.may_share_calls and not on_step
            request = dataclasses.replace(request, may_share_calls=may_share_calls)
            return stack.enter_context(contextlib.closing(Engine(job, request, log)))

        earlier = stored.facts["execution"] if stored else None
        engine = Start(job, progress.state, first, done, left, new_engine, earlier).engine()
        if engine.job is not job:
            keeper = dataclasses.replace(keeper, job=engine.job)
            progress = _placed(progress, engine.job.update.devices)
        engine.plans.announce(done, "Resumed." if stored else None)
        if warning := oversized(devices.first, engine.budget_bytes):
            log.event(done, "warning", warning)
        if done > steps:
            log.event(done, "warning", f"The run is past steps={steps} already, so none is made.")
        log.open(done)
        if folder and options.config is not None:
            write_json(folder / "config.json", dict(options.config))

        loop = Loop(engine, keeper, log, steps, folder, on_step, progress)
        stream = itertools.chain([first], stream)
        # The loop lets go of each state in turn, and nothing else may keep one alive.
        del stored, progress, first
        return _train(loop, stream, started)


def _placed(progress: Progress, devices: Devices) -> Progress:
    state, best = devices.replicate(progress.state), progress.best
    if best and devices.has_own_memory:
        best = on_host(best._replace(frozen=devices.local_copy(state.frozen)))
    return dataclasses.replace(progress, state=state, best=best)


def _train(loop: Loop, batches: Iterator[PyTree], started: float) -> FitResult:
    engine, update, metrics = loop.engine, loop.engine.job.update, {}
    try:
        loop.run(batches)
        last = update.devices.local_copy(loop.progress.state)
        best = jax.device_put(loop.progress.best or last.of_model(), update.devices.first)
        for name in engine.job.evaluations:
            metrics |= {f"{name}_{key}": value for key, value in loop.score(name, best).items()}
    finally:
        summary = loop.log.write_summary(_summary(loop, metrics, time.perf_counter() - started))
    model = model_with_more_steps(update.anatomy.model(best), engine.run_plan.update.max_steps)
    optimiser_state = update.optimiser_structure.unflatten(last.optimiser_state)
    return FitResult(model, engine.run_plan.plan, summary, optimiser_state)


def _folder_rules(resume: bool) -> dict[str, Any]:
    remedy = "Choose another run_dir, or continue a run with resume=true."
    return {"continues": "plan.json" if resume else None, "remedy": remedy}


def require_free_run_dir(run_dir: Path, resume: bool) -> None:
    """What `fit` will check, for callers that have slow work to do first."""
    require_free(run_dir, **_folder_rules(resume))


def _summary(loop: Loop, metrics: dict[str, float], wall_s: float) -> dict[str, Any]:
    engine, counters = loop.engine, loop.progress.counters
    return {
        "status": loop.status or "failed",
        "steps": counters.step,
        "skipped_steps": counters.skipped,
        "best_step": counters.best_step or None,
        "metrics": metrics,
        "compile_s": engine.plans.compile_s,
        "wall_s": wall_s,
        **loop.log.medians(),
        "peak_bytes": engine.meter.peak_bytes(),
        "warmup_peak_bytes": engine.meter.warm_up_peak_bytes,
        "planning_peak_bytes": engine.meter.planning_peak_bytes,
        "memory_wait_s": engine.allocator.waited_s,
        "predicted_bytes": engine.run_plan.plan.predicted_bytes,
        "budget_bytes": engine.budget_bytes,
        "plans": engine.plans.count,
    }
