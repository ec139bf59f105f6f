"""`nt.fit`: sets a run up, trains, and sums it up."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from ..checks import require_count
from ..planning import Plan
from ..planning.budget import Budget, oversized
from ..runs.recorder import Recorder
from ..runs.snapshots import require_storable
from ..waiting import waiting
from . import resume
from .batches import Batches, host_batches
from .coming_batches import coming_batches
from .devices import Devices
from .evaluation import Evaluation
from .loop import Loop, OnStep
from .options import FitOptions, recorder_for
from .runner import Runner
from .setup import TrainingSetup
from .state import Progress


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """Holds the trained model and the record of its run, as `nt.fit` returns them.

    Attributes:
        model: The model that was best on validation, or without validation the latest.
        plan: The plan of the last update.
        summary: The contents of summary.json. Its "unsaved" names any file that was not written.
        optimizer_state: The optimiser's state after the last update, whichever model was the best.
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
        model: Any pytree, such as an Equinox module or Flax's parameters.
        loss: `loss(model, batch)` returns a value, `(value, solution)` or an `nt.Output`. Its
            solves are planned as in `nt.plan`. If it takes a `key`, it gets a new one at each step.
        optimizer: An optax optimiser.
        batches: An iterable, gone through as often as needed, or a function of the step number.
            A function is also called ahead of time, to find the largest batch that will come.
        steps: How many updates to make, counting those before a resume.
        budget: The memory on each device for all that training keeps there, such as "8GiB".
        run_dir: An empty or new folder for the cost log, the snapshots and the model.
        validation: Data to score during training. The model with the lowest "loss" is the result.
        test: Data to score once, at the end.
        trainable: An Equinox filter spec. The other arrays get no gradient, no weight decay and
            no optimiser state.
        on_step: `on_step(row, model)` gets each line of steps.jsonl. Returning True ends the run.
        options: The settings that most runs leave alone.

    Returns:
        The trained model, with its plan and a summary of the run.

    Raises:
        BudgetError: Before any step, if nothing fits, or if a later batch is known not to.
        TrainingError: If updates keep failing.
    """
    require_count("steps", steps)
    if run_dir is None and (options.resume or options.tensorboard or options.profile_steps):
        raise ValueError("resume, tensorboard and profile_steps need a run_dir.")
    if on_step is not None and not callable(on_step):
        raise ValueError(f"on_step must be a function of (row, model), not {on_step!r}.")
    devices, folder = (
        Devices(options.devices, options.state_axis),
        Path(run_dir) if run_dir is not None else None,
    )

    with (
        recorder_for(options, folder, steps, devices.is_writer) as recorder,
        contextlib.ExitStack() as preparing,
    ):
        is_shown = options.progress and devices.is_writer
        preparing.enter_context(waiting("tracing and compiling", is_shown=is_shown))
        stored, recorder.stored = recorder.stored, None
        done, plans = (stored.step, stored.metadata.get(resume.PLANS)) if stored else (0, None)
        # Hosts whose last batches differ in length could not make one batch of them.
        refills = stored.metadata.get("refills_batches", False) if stored else devices.hosts > 1
        stream = host_batches(batches, done, refills)
        first = next(stream, None)
        settings = {"trainable": trainable, "devices": devices, "options": options}
        setup = TrainingSetup.of(
            model, loss, optimizer, first, **settings, validation=validation, test=test
        )
        for message in setup.warnings:
            recorder.warn(done, message)

        progress, checksums = Progress(setup.initial_state(model)), {}
        if folder:
            require_storable(resume.snapshot_tree(setup.update, progress.state, None))
            checksums = resume.checksums(setup, progress.state, batches, None if done else first)
        if stored:
            progress = resume.restore(recorder, setup, stored, progress.state, checksums)
        # The runner gets the only reference to the state, and `on_step` sees every update.
        handed = [progress]
        del stored, progress
        coming = coming_batches(batches, first, done, steps, spans_hosts=devices.hosts > 1)
        runner = Runner.start(
            setup, recorder, handed.pop(), model, coming, budget, plans, may_share_calls=not on_step
        )
        del coming
        preparing.close()
        if warning := oversized(devices.first, runner.budget_bytes):
            recorder.warn(done, warning)
        if done > steps:
            recorder.warn(done, f"The run is past steps={steps} already, so none is made.")
        metadata = {"refills_batches": refills, resume.CHECKSUMS: checksums}
        with contextlib.closing(runner.memory):
            loop = Loop(runner, recorder, on_step, metadata)
            return _train(loop, runner, recorder, itertools.chain([first], stream))


def _train(loop: Loop, runner: Runner, recorder: Recorder, batches: Iterator[PyTree]) -> FitResult:
    devices, metrics, signals = runner.setup.devices, {}, recorder.recording(runner.step)
    try:
        with signals:
            recorder.status = loop.run(batches)
        last = devices.local_copy(runner.progress.state)
        best = jax.device_put(runner.progress.best or last.to_score(), devices.first)
        for name in runner.setup.evaluations:
            metrics |= {f"{name}_{key}": value for key, value in loop.score(name, best).items()}
    finally:
        counters = runner.progress.counters
        summary = recorder.finish(
            counters.step,
            runner.memory,
            skipped_steps=counters.skipped,
            best_step=counters.best_step or None,
            metrics=metrics,
            compile_s=runner.compile_s,
        )
    update = runner.run_plan.update
    model = update.layout.model(best, update.max_steps)
    optimiser_state = update.optimiser_structure.unflatten(last.optimiser_state)
    return FitResult(model, runner.run_plan.plan, summary.to_json(), optimiser_state)
