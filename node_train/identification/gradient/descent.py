"""Prepares a series for `nt.fit`: gradient descent on batches of windows."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...integrator import Integrator
from ...sizes import require_room
from ...training import Evaluation
from ...zoo.known import KnownField
from ...zoo.structured import CorrectedLinearField
from ..conditions import Conditions
from ..least_squares.fit import LeastSquares
from ..parts import source_of
from ..problem import SeriesProblem
from ..readers import SeriesData
from ..results import Models, judge
from ..scaling import Scaling, ranges, spacing
from . import batches, scores
from .initial import Inferred, Learned, filled
from .model import SeriesModel
from .windows import WindowSampler


class Descent(NamedTuple):
    """The arguments of `nt.fit` for a series, and the function that presents the trained model."""

    model: SeriesModel
    loss: Callable
    batches: Callable
    validation: Evaluation | None
    test: Evaluation | None
    present: Callable[[SeriesModel, Path], None]


def gradient_descent(
    problem: SeriesProblem,
    made: Any,
    integrator: Integrator,
    *,
    batch_size: int,
    initial: str,
    grow_steps: int,
    shares: tuple[float, float],
) -> Descent:
    """Return what `nt.fit` needs to train the field `made` on the problem's series."""
    parts, scaling, size, linear = problem.parts, problem.scaling, problem.size, None
    training = parts["training"]
    observed, inputs = len(training.observed_names), len(training.input_names)
    field_key, encoder_key = jax.random.split(jax.random.key(problem.seed))
    _check_gradient_can(made, training, problem.interpolation)
    if problem.field is None:
        linear = LeastSquares(problem).linear_models(
            _lengths(training, scaling, 1, problem.window, problem.warmup)[1]
        )
    if linear and isinstance(linear.final.field, CorrectedLinearField):
        first_part = jax.tree.map(lambda x: jnp.asarray(x, float), linear.final.field.linear)
        size = len(first_part.weight)
        made = problem.builder(size, key=field_key, inputs=inputs)
        made = eqx.tree_at(lambda field: field.linear, made, first_part)
    hidden = size - observed
    window, warmup = _lengths(training, scaling, hidden, problem.window, problem.warmup)
    _check_max_steps(training, integrator, window)
    batch_bytes = 8 * batch_size * window * (observed + inputs + 1)
    require_room("A batch", batch_bytes, {"batch_size": batch_size, "task.window": window})
    sampler = WindowSampler(training, scaling, window, warmup)
    if initial == "learned":
        starts = batches.abutting_starts(training, sampler)
        first = jax.vmap(filled)(sampler.opening(starts))[:, 0]
        start = Learned(jnp.pad(first, ((0, 0), (0, hidden))))
    else:
        starts = batches.sliding_starts(training, sampler)
        start = Inferred(observed, hidden, inputs, warmup, key=encoder_key)
    model = SeriesModel(
        field=made,
        initial=start,
        integrator=integrator,
        scaling=scaling,
        data=source_of(problem.data).to_store(),
        observed=training.observed_names,
        inputs=training.input_names,
        dated=training.dated,
        hold=problem.interpolation != "linear",
        window=window,
        warmup=warmup,
        validation=shares[0],
        test=shares[1],
        ranges=ranges(training.observed),
        conditions=Conditions.of(training),
    )

    def present(model: SeriesModel, run_dir: Path) -> None:
        baselines = linear or LeastSquares(problem).linear_models(model.warmup)
        chosen = {"method": "gradient", "hidden": hidden, "window": window, "warmup": warmup}
        judge(Models(model, model), baselines, parts, chosen).present(run_dir)

    return Descent(
        model,
        scores.loss,
        functools.partial(
            batches.draw,
            sampler=sampler,
            starts=starts,
            batch_size=batch_size,
            seed=problem.seed,
            grow_steps=grow_steps,
        ),
        scores.on_free_runs(model, parts["validation"], "validation")
        if "validation" in parts
        else None,
        scores.on_free_runs(model, parts["test"]) if "test" in parts else None,
        present,
    )


def _lengths(
    training: SeriesData, scaling: Scaling, hidden: int, window: int | None, warmup: int | None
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


def _check_gradient_can(field: Any, training: SeriesData, interpolation: str | None) -> None:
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


def _check_max_steps(training: SeriesData, integrator: Integrator, window: int) -> None:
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
