"""`nt.fit`: sets a run up, trains, and sums it up."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ..planning import BudgetError, Plan, strategies
from ..planning.budget import Budget
from ..planning.planner import pinned
from ..planning.program import Program, device_bytes
from . import progress as stored
from .arrangement import Request, reserved_bytes
from .devices import Devices
from .engine import Engine, seconds
from .evaluation import Evaluation, Evaluator
from .feed import Batches, host_batches, sample_count
from .folder import claimed, require_free, write_json
from .log import Log
from .loop import Loop, call_inputs
from .options import DISPATCH_BOUND_S, UPDATES_PER_CALL, FitOptions, require_count
from .progress import Progress
from .update import Update

# Compiling a version that makes several updates in a call pays only in a long run.
_LONG_RUN_STEPS = 5000


@dataclasses.dataclass(frozen=True, eq=False)
class FitResult:
    """The trained model (the best, if there was validation), its last plan, and summary.json."""

    model: PyTree
    plan: Plan
    summary: dict[str, Any]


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
    options: FitOptions = FitOptions(),
) -> FitResult:
    """Train the floating-point arrays in `model` for `steps` updates, inside `budget`.

    Args:
        model: Any pytree.
        loss: `loss(model, batch, *, adjoint)` returns `(value, solution)`. It passes `adjoint` and
            `throw=False` to its solves. If it takes a `key`, it gets a new one at every step.
        optimizer: From optax.
        batches: An iterable, gone through as often as needed, or a function of the step number.
        steps: How many updates to make, counting those before a resume.
        budget: Memory on each device, for all that training keeps there.
        run_dir: An empty or new folder for the cost log, the snapshots and the model.
        validation: Scored during training. The model with its lowest "loss" is the result.
        test: Scored once, at the end.
        options: Everything else.

    Raises:
        BudgetError: Before any step, if nothing fits.
        TrainingError: If updates keep failing.
    """
    require_count("steps", steps)
    if run_dir is None and (options.resume or options.tensorboard or options.profile_steps):
        raise ValueError("resume, tensorboard and profile_steps need a run_dir.")
    started, devices = time.perf_counter(), Devices(options.devices)
    source = None if run_dir is None else Path(run_dir)
    folder = source if devices.is_writer else None

    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(claimed(folder, **_folder_rules(options.resume)))
        log = Log(folder, options, steps, shown=options.progress and devices.is_writer)
        stack.callback(log.close)

        optimiser_state = initial_state(model, optimizer)
        progress, earlier = Progress(stored.trained(model), jax.tree.leaves(optimiser_state)), None
        if options.resume and source:
            warn = lambda message: log.event(0, "warning", message)  # noqa: E731
            found = stored.restore(source, model, optimiser_state, options.seed, warn)
            progress, earlier = found or (progress, None)
        parameters, leaves = devices.replicate(progress.state)
        progress = dataclasses.replace(progress, parameters=parameters, optimiser_state=leaves)

        stream = host_batches(batches, progress.step)
        first = next(stream, None)
        update = make_update(model, loss, optimizer, first, devices, options.seed)
        inputs = call_inputs(devices, [first], progress.step, options.updates_per_call or 1)
        budget_bytes = Program(update.train, (*progress.state, *inputs)).budget_bytes(budget)
        strategy = pinned(options.strategy, options.checkpoints)
        request = Request(budget_bytes, strategy, options.splits, steps=steps - progress.step)
        engine = Engine(update, request, options, log, folder)
        stack.callback(engine.meter.close)
        scorers = _prepare(
            engine, progress, first, earlier, options, validation=validation, test=test
        )
        del inputs

        engine.announce(progress.step, "Resumed." if earlier else None)
        log.open(progress.step)
        if folder and options.config is not None:
            write_json(folder / "config.json", dict(options.config))
        loop = Loop(engine, log, options, steps, folder, scorers.get("validation"), progress)
        metrics: dict[str, float] = {}
        try:
            loop.run(itertools.chain([first], stream))
            best = loop.progress.best_parameters or devices.local_copy(loop.progress.parameters)
            for name, score in scorers.items():
                engine.make_room()
                metrics |= {f"{name}_{key}": value for key, value in score(best).items()}
        finally:
            summary = _summary(loop, metrics, time.perf_counter() - started)
            if folder:
                write_json(folder / "summary.json", summary)
    return FitResult(update.model(best), engine.arrangement.plan, summary)


def _folder_rules(resume: bool) -> dict[str, Any]:
    remedy = "Choose another run_dir, or continue a run with resume=true."
    return {"continues": "plan.json" if resume else None, "remedy": remedy}


def require_free_run_dir(run_dir: Path, resume: bool) -> None:
    """What `fit` will check, for callers that have slow work to do first."""
    require_free(run_dir, **_folder_rules(resume))


def initial_state(model: PyTree, optimizer: optax.GradientTransformation) -> PyTree:
    state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    return jax.tree.map(jnp.asarray, state)


def make_update(
    model: PyTree,
    loss: Callable,
    optimizer: optax.GradientTransformation,
    batch: PyTree,
    devices: Devices,
    seed: int,
) -> Update:
    if batch is None:
        raise ValueError(
            "There are no batches to train on. If they came from an iterator, it is used up."
        )
    params, frozen = eqx.partition(model, eqx.is_inexact_array)
    if not jax.tree.leaves(params):
        raise ValueError("The model has no floating-point arrays to train.")
    samples, local = sample_count(batch), len(devices.local)
    if devices.count > 1 and (samples is None or samples % local):
        raise ValueError(
            f"To be shared by {local} devices, all arrays in a batch must start with a sample axis "
            f"whose length is a multiple of {local}. Change batch_size or devices."
        )
    state_structure = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    structure = jax.tree.structure(params)
    return Update(
        loss,
        optimizer,
        frozen,
        structure,
        state_structure,
        devices,
        seed,
        samples and samples // local,
    )


def _prepare(
    engine: Engine,
    progress: Progress,
    first: PyTree,
    earlier: dict[str, Any] | None,
    options: FitOptions,
    **evaluations: Evaluation | None,
) -> dict[str, Evaluator]:
    """Compile all that the run needs, or raise the `BudgetError` with the largest need."""
    refusals, scorers, update = [], {}, engine.update

    def inputs(rows: int) -> tuple:
        return call_inputs(update.devices, [first], progress.step, rows)

    try:
        if not (earlier and _plan_as_before(engine, progress.state, inputs, earlier)):
            _plan_afresh(engine, progress.state, inputs, options)
    except BudgetError as error:
        refusals.append(error)
    batch = inputs(engine.updates_per_call)
    held = reserved_bytes(progress.state, batch)
    held |= {
        "optimiser state": device_bytes(progress.optimiser_state),
        "training batch": device_bytes(batch),
    }
    parameters = update.devices.local_copy(progress.parameters)
    # Pieces no larger than a training batch seldom add to the peak.
    piece = (update.samples or 1) // (1 if refusals else engine.arrangement.update.splits)
    for name, evaluation in evaluations.items():
        try:
            if evaluation is not None:
                scorers[name] = Evaluator(
                    evaluation, update.model, parameters, engine.budget_bytes, held, piece
                )
                engine.compile_s += scorers[name].compile_s
        except BudgetError as error:
            refusals.append(error)
    if refusals:
        raise max(refusals, key=lambda error: error.minimum_bytes)
    return scorers


def _plan_as_before(
    engine: Engine, state: tuple, inputs: Callable, earlier: dict[str, Any]
) -> bool:
    """The same program gives the same bits, so use it again if nothing that shaped it changed."""
    engine.request = dataclasses.replace(engine.request, max_steps=earlier["max_steps"])
    # "auto" and shares come out a little different each time.
    same_budget = abs(earlier["budget_bytes"] / engine.budget_bytes - 1) < 0.2
    if not (same_budget and earlier["settings"] == engine.settings()):
        return False
    adjoint = strategies.from_json(earlier["adjoint"])
    try:
        engine.plan(
            state, inputs(earlier["updates_per_call"]), strategy=adjoint, splits=earlier["splits"]
        )
    except BudgetError:
        return False
    engine.planned_steps = earlier["planned_steps"]
    return True


def _plan_afresh(engine: Engine, state: tuple, inputs: Callable, options: FitOptions) -> None:
    one = inputs(options.updates_per_call or 1)
    engine.plan(state, one)
    is_long = (engine.request.steps or 0) >= _LONG_RUN_STEPS
    if options.updates_per_call or not is_long or engine.update.devices.hosts > 1:
        return
    plan, splits = engine.arrangement.plan, engine.arrangement.update.splits
    if min(seconds(plan.step, *state, *one) for _ in range(5)) < DISPATCH_BOUND_S:
        with contextlib.suppress(BudgetError):
            engine.plan(state, inputs(UPDATES_PER_CALL), strategy=plan.adjoint, splits=splits)


def _summary(loop: Loop, metrics: dict[str, float], wall_s: float) -> dict[str, Any]:
    engine, progress = loop.engine, loop.progress
    return {
        "status": loop.status,
        "steps": progress.step,
        "skipped_steps": progress.skipped,
        "best_step": progress.best_step or None,
        "metrics": metrics,
        "compile_s": engine.compile_s,
        "wall_s": wall_s,
        **loop.log.medians(),
        "peak_bytes": engine.meter.peak_bytes(),
        "predicted_bytes": engine.arrangement.plan.predicted_bytes,
        "budget_bytes": engine.budget_bytes,
        "plans": engine.plans,
    }
