"""Builds the series task from a file and a few settings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from node_train.data import Records, Source
from node_train.integrator import Integrator
from node_train.tasks.series import batches, scores
from node_train.tasks.series.initial import Inferred, Learned, filled
from node_train.tasks.series.model import SeriesModel, state_scales
from node_train.tasks.series.parts import read_parts
from node_train.tasks.series.presentation import present
from node_train.tasks.series.scaling import Scaling, spacing
from node_train.tasks.series.windows import Cutter
from node_train.tasks.task import Task
from node_train.zoo.known import KnownField


def build(
    *,
    field: Callable[..., Any],
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: Mapping[str, Any],
    hidden: int = 0,
    initial: str = "inferred",
    warmup: int | None = None,
    window: int | None = None,
    grow_steps: int = 0,
    interpolation: str = "hold",
    log: bool = False,
    validation: float = 0.15,
    test: float = 0.15,
) -> Task:
    """The task of fitting the series that `data` names. docs/data.md explains each setting."""
    _check_choice("initial", initial, "inferred", "learned")
    _check_choice("interpolation", interpolation, "hold", "linear")
    _check_count("hidden", hidden, 0)
    _check_count("grow_steps", grow_steps, 0)
    hold = interpolation == "hold"
    parts = read_parts(data, validation, test, hold)
    training = parts["training"]
    scaling = Scaling.fit(training, log)
    window, warmup = _lengths(training, scaling, hidden, window, warmup)
    _check_max_steps(training, integrator, window)
    cutter = Cutter(training, scaling, window, warmup)

    field_key, encoder_key = jax.random.split(jax.random.key(seed))
    observed, inputs = len(training.observed_names), len(training.input_names)
    if initial == "learned":
        starts = batches.abutting_starts(training, cutter)
        first = jax.vmap(filled)(cutter.opening(starts))[:, 0]
        start = Learned(jnp.pad(first, ((0, 0), (0, hidden))))
    else:
        starts = batches.sliding_starts(training, cutter)
        start = Inferred(observed, hidden, inputs, warmup, key=encoder_key)
    keys = dataclasses.asdict(Source.from_keys({k: v for k, v in data.items() if k != "test"}))
    model = SeriesModel(
        field=_field(field, observed + hidden, inputs, scaling, field_key),
        initial=start,
        integrator=integrator,
        scaling=scaling,
        data={key: value for key, value in keys.items() if key != "path"},
        observed=training.observed_names,
        inputs=training.input_names,
        dated=training.dated,
        hold=hold,
        window=window,
        warmup=warmup,
        validation=validation,
        test=test,
    )
    return Task(
        model,
        scores.loss,
        functools.partial(
            batches.draw,
            cutter=cutter,
            starts=starts,
            batch_size=batch_size,
            seed=seed,
            grow_steps=grow_steps,
        ),
        scores.on_windows(model, parts["validation"]) if "validation" in parts else None,
        scores.on_free_runs(model, parts["test"]) if "test" in parts else None,
        functools.partial(present, data=data),
    )


def _lengths(
    training: Records, scaling: Scaling, hidden: int, window: int | None, warmup: int | None
) -> tuple[int, int]:
    """Rows in a window and in its opening, chosen from the data where they are not given."""
    if warmup is None:
        # One complete row is the whole state. Otherwise it has to be pieced together.
        gaps = np.isnan(training.observed).mean(axis=0).max()
        warmup = int(min(8 / (1 - gaps), 64, (window or 128) / 2)) if hidden or gaps else 1
    elif window is not None:
        _check_count("warmup", warmup, 1)
        _check_count("window", window, warmup + 1)
    if window is None:
        _check_count("warmup", warmup, 1)
        window = int(np.clip(round(8 * scaling.time_unit / spacing(training)), 16, 128))
        window = max(window, 2 * warmup)
    _check_count("window", window, 2)
    longest = int(training.lengths.max())
    return min(window, longest), min(warmup, longest // 2)


def _field(
    builder: Callable[..., Any], size: int, inputs: int, scaling: Scaling, key: PRNGKeyArray
) -> Callable[..., Array]:
    parameters = inspect.signature(builder).parameters
    open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if inputs and "inputs" not in parameters and not open_ended:
        raise ValueError(
            "This model takes no measured inputs. Use model=driven, or drop data.inputs."
        )
    field = builder(size, key=key, inputs=inputs) if inputs else builder(size, key=key)
    if not isinstance(field, KnownField):
        return field
    centre, spread = map(np.array, state_scales(scaling, size))
    if scaling.log:
        centre, spread = np.exp(centre), np.exp(centre) * spread
    return dataclasses.replace(
        field,
        centre=(*centre.tolist(), *scaling.input_centre),
        spread=(*spread.tolist(), *scaling.input_spread),
        time_unit=scaling.time_unit,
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


def _check_choice(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"task.{key} is {value!r}. It must be {' or '.join(choices)}.")


def _check_count(key: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"task.{key} is {value!r}. It must be a whole number of {least} or more.")
