"""The series task for `nt.fit`: gradient descent on batches of windows."""

import functools
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from node_train.data import Records
from node_train.integrator import Integrator
from node_train.tasks.series import batches, scores
from node_train.tasks.series.initial import Inferred, Learned, filled
from node_train.tasks.series.model import SeriesModel
from node_train.tasks.series.parts import source_of
from node_train.tasks.series.presentation import Models, judge
from node_train.tasks.series.scaling import Scaling, ranges, spacing
from node_train.tasks.series.squares.identify import Identification
from node_train.tasks.series.windows import Cutter
from node_train.tasks.task import Task
from node_train.zoo.known import KnownField
from node_train.zoo.structured import CorrectedLinearField


def descent_task(
    setup: Identification,
    made: Any,
    integrator: Integrator,
    *,
    batch_size: int,
    initial: str,
    grow_steps: int,
    shares: tuple[float, float],
    is_released: bool,
) -> Task:
    """`made` is the field. `is_released` asks for the task as the first release built it."""
    parts, scaling, size, linear = setup.parts, setup.scaling, setup.size, None
    training = parts["training"]
    observed, inputs = len(training.observed_names), len(training.input_names)
    field_key, encoder_key = jax.random.split(jax.random.key(setup.seed))
    _check_gradient_can(made, training, setup.interpolation)
    if setup.field is None and not is_released:
        linear = setup.linear_models(_lengths(training, scaling, 1, setup.window, setup.warmup)[1])
    if linear and isinstance(linear.final.field, CorrectedLinearField):
        first_part = jax.tree.map(lambda x: jnp.asarray(x, float), linear.final.field.linear)
        size = len(first_part.weight)
        made = setup.builder(size, key=field_key, inputs=inputs)
        made = eqx.tree_at(lambda field: field.linear, made, first_part)
    hidden = size - observed
    window, warmup = _lengths(training, scaling, hidden, setup.window, setup.warmup)
    _check_max_steps(training, integrator, window)
    cutter = Cutter(training, scaling, window, warmup)
    if initial == "learned":
        starts = batches.abutting_starts(training, cutter)
        first = jax.vmap(filled)(cutter.opening(starts))[:, 0]
        start = Learned(jnp.pad(first, ((0, 0), (0, hidden))))
    else:
        starts = batches.sliding_starts(training, cutter)
        start = Inferred(observed, hidden, inputs, warmup, key=encoder_key)
    model = SeriesModel(
        field=made,
        initial=start,
        integrator=integrator,
        scaling=scaling,
        data=source_of(setup.data).to_store(),
        observed=training.observed_names,
        inputs=training.input_names,
        dated=training.dated,
        hold=setup.interpolation != "linear",
        window=window,
        warmup=warmup,
        validation=shares[0],
        test=shares[1],
        ranges=() if is_released else ranges(training),
    )
    validated = None
    if held_out := parts.get("validation"):
        validated = (
            scores.on_free_runs(model, held_out, "validation")
            if not is_released
            else scores.on_windows(model, held_out)
        )

    def present(model: SeriesModel, run_dir: Path) -> None:
        baselines = linear or (None if is_released else setup.linear_models(model.warmup))
        chosen = {"method": "gradient", "hidden": hidden, "window": window, "warmup": warmup}
        judge(Models(model, model), baselines, parts, chosen).present(run_dir)

    return Task(
        model,
        scores.loss,
        functools.partial(
            batches.draw,
            cutter=cutter,
            starts=starts,
            batch_size=batch_size,
            seed=setup.seed,
            grow_steps=grow_steps,
        ),
        validated,
        scores.on_free_runs(model, parts["test"]) if "test" in parts else None,
        present,
    )


def _lengths(
    training: Records, scaling: Scaling, hidden: int, window: int | None, warmup: int | None
) -> tuple[int, int]:
    """Rows in a window and in its opening, chosen from the data where they are not given."""
    if warmup is None:
        # One complete row is the whole state. Otherwise it has to be pieced together.
        gaps = np.isnan(training.observed).mean(axis=0).max()
        warmup = int(min(8 / (1 - gaps), 64, (window or 128) / 2)) if hidden or gaps else 1
    if window is None:
        window = int(np.clip(round(8 * scaling.time_unit / spacing(training)), 16, 128))
        window = max(window, 2 * warmup)
    longest = int(training.lengths.max())
    return min(window, longest), min(warmup, longest // 2)


def _check_gradient_can(field: Any, training: Records, interpolation: str | None) -> None:
    needs = {
        "task.interpolation=cubic": interpolation == "cubic",
        "data.doses": training.doses is not None,
        "model.initial": isinstance(field, KnownField) and field.initial,
        "model.output": isinstance(field, KnownField) and field.output,
    }
    for key in filter(needs.get, needs):
        raise ValueError(
            f"{key} works only in `node-train train` with task.method=least_squares. That takes "
            "explicit solver steps on one CPU, and no strategy, init_from or freeze."
        )


def _check_max_steps(training: Records, integrator: Integrator, window: int) -> None:
    rows = np.arange(len(training.times))
    last = np.minimum(rows + window, training.bounds[1:][training.series]) - 1
    if integrator.dt is not None:
        needed = int(np.ceil((training.times[last] - training.times).max() / integrator.dt - 1e-6))
    else:
        needed = window - 1 if training.input_names else 0
    if needed > integrator.max_steps:
        raise ValueError(
            f"A window of {window} rows can take {needed} solver steps, and solver.max_steps is "
            f"{integrator.max_steps}. Raise it or solver.dt, or lower task.window."
        )
