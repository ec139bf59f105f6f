"""Builds the task from a file, and scores a trained surrogate on another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.random as jr
import numpy as np

from ...checks import require_count
from ...data.grids import GridFile, Runs, is_same_step, read_grid_file
from ...integrator import Integrator
from ...waiting import say
from ..samples import takes
from ..task import NewData, Task
from . import scores
from .model import CONDITIONS, Surrogate
from .parts import Part, three_parts
from .presentation import present
from .scores import Rollouts
from .statistics import Statistics, statistics_of
from .windows import growing_windows

_FILE_KEYS = ("path", "variables", "axes", "group")
_DATA_KEYS = (*_FILE_KEYS, "frames_per_day", "any_scale")
# Validation only ranks a run's models, and the windows of a record are much alike.
_MOST_VALIDATED, _MOST_OF_A_RECORD = 32, 256
# Held-out data that differ by this factor in spread, or by so many spreads in mean, are suspect.
_OTHER_SCALE = 30


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: Mapping[str, Any],
    horizon: int = 4,
    grow_steps: int | None = 6000,
    lead: int | None = None,
    periodic: bool | list[bool] | None = None,
    time_of_day: bool | None = None,
    validation: float = 0.1,
    test: float = 0.2,
) -> Task:
    """Return the task of learning the file that `data` names. docs/surrogates.md has the keys."""
    require_count("task.horizon", horizon)
    require_count("task.grow_steps", grow_steps or 0, least=0)
    if not takes(field, "dims"):
        raise ValueError(
            "Trajectories need a model on a grid, whose builder takes dims=. Use "
            "model=residual_field, fourier_field, conv_field or unet_field."
        )
    file = _opened(data, lead)
    training, checked, held_out = three_parts(file, validation, test)
    found = statistics_of(training)
    if not found.change.any():
        raise ValueError(f"{file.runs.name}: no frame differs from the next. Check data.axes.")
    if horizon >= training.length:
        horizon = training.length - 1
        say(f"Note: training has {training.length} frames in a row, so its horizon is {horizon}.")
    step_days = _step_days(file, time_of_day, field)
    model = Surrogate(
        field=_network(field, file.runs, found, periodic, bool(step_days), seed),
        integrator=integrator,
        channels=file.runs.channels,
        mean=tuple(found.mean.tolist()),
        std=tuple(found.std.tolist()),
        change=tuple((found.change / found.std).tolist()),
        dims=len(file.runs.space),
        step=file.runs.clock.step,
        step_days=step_days,
    )
    for part in filter(None, (checked, held_out)):
        if part.source is not file.runs:
            _require_alike(part, model, data)
    batches = growing_windows(training, model, horizon, grow_steps or 0, batch_size, seed)
    validated = None
    if checked:
        shorter = lead and min(lead, checked.length - 1)
        rollouts = Rollouts(checked, model, shorter, _MOST_VALIDATED)
        validated = rollouts.evaluation(scores.validation_scores)
    return Task(model, scores.loss, batches, validated, *_tested(held_out, model, lead))


def _on_new_data(model: Surrogate, keys: Mapping[str, Any]) -> NewData:
    """Return the scoring of a file's test runs, or of the whole file if it has none."""
    file = _opened(keys["data"], keys.get("lead"))
    part = Part.whole(file.test or file.runs)
    # A file of one run is a record, in which any frame can be the first.
    part = dataclasses.replace(part, is_stretch=not file.test and part.source.count == 1)
    _require_alike(part, model, keys["data"])
    return NewData(*_tested(part, model, keys.get("lead")))


build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]


def _tested(part: Part, model: Surrogate, lead: int | None) -> tuple[Any, Callable]:
    rollouts = Rollouts(part, model, lead, _MOST_OF_A_RECORD if part.is_stretch else None)
    return rollouts.evaluation(scores.final_scores), functools.partial(present, rollouts)


def _opened(data: Mapping[str, Any], lead: int | None) -> GridFile:
    if lead is not None:
        require_count("task.lead", lead)
    if unknown := [
        key for key, value in data.items() if key not in _DATA_KEYS and value is not None
    ]:
        raise ValueError(f"Nothing reads data.{unknown[0]}. The keys are {', '.join(_DATA_KEYS)}.")
    file = read_grid_file(*map(data.get, _FILE_KEYS))
    if (per_day := data.get("frames_per_day")) is None:
        return file
    if type(per_day) not in (int, float) or not 0 < per_day < math.inf:
        raise ValueError(f"data.frames_per_day must be a positive number, not {per_day!r}.")

    def timed(runs: Runs | None) -> Any:
        return runs and dataclasses.replace(runs, clock=runs.clock._replace(step_days=1 / per_day))

    return GridFile(*map(timed, file))


def _step_days(file: GridFile, is_wanted: bool | None, field: Callable) -> float | None:
    """Return the days between frames if the model is to read the time of day, or else None."""
    if is_wanted not in (None, True, False):
        raise ValueError(f"task.time_of_day must be true, false or null, not {is_wanted!r}.")
    step_days = file.runs.clock.step_days if all(x.clock.step_days for x in file if x) else None
    if is_wanted and not step_days:
        raise ValueError(
            f"{file.runs.name}: task.time_of_day needs dates as the times, or data.frames_per_day."
        )
    if is_wanted and not takes(field, "conditions"):
        raise ValueError("task.time_of_day needs a model whose builder takes conditions=.")
    if is_wanted is None:
        is_wanted = bool(step_days and step_days < 1) and takes(field, "conditions")
    return step_days if is_wanted else None


def _network(
    field: Callable, runs: Runs, found: Statistics, periodic: Any, is_timed: bool, seed: int
) -> Callable:
    """Build the field, with those facts of the grid that its builder takes and the config lacks."""
    if periodic is None:
        periodic = list(found.is_periodic)
        kinds = ", ".join("periodic" if each else "closed" for each in periodic)
        say(f"The grid's boundaries look {kinds}. task.periodic overrides that.")
    elif not takes(field, "periodic") and np.any(periodic):
        raise ValueError("task.periodic needs a model whose builder takes periodic=.")
    offered = {"periodic": periodic, "pooled": False}
    # A bias for each place would spoil a periodic grid's symmetry, unless the network knows that.
    if takes(field, "kernel") or not np.any(periodic):
        offered["space"] = runs.space
    if is_timed:
        offered["conditions"] = CONDITIONS
    bound = getattr(field, "keywords", {})
    keys = {key: value for key, value in offered.items() if takes(field, key) and key not in bound}
    net = field(len(runs.channels), key=jr.key(seed), dims=len(runs.space), **keys)
    if net is None:
        raise ValueError("Trajectories need a field. Use model=residual_field.")
    return net


def _require_alike(part: Part, model: Surrogate, data: Mapping[str, Any]) -> None:
    """Refuse runs that are not of the kind that the model has been trained on."""
    source = part.source
    if (len(source.channels), len(source.space)) != (len(model.channels), model.dims):
        raise ValueError(
            f"{source.name}: it has the channels {list(source.channels)} on a grid of "
            f"{source.space}, but the model takes {list(model.channels)} in {model.dims}-D."
        )
    if source.channels != model.channels and sorted(source.channels) == sorted(model.channels):
        raise ValueError(f"{source.name}: list data.variables as in training, {model.channels}.")
    step = source.clock.step
    if step and model.step and not is_same_step(step, model.step):
        raise ValueError(
            f"{source.name}: its frames are {step:g} apart, and those of training {model.step:g}. "
            "Resample it."
        )
    if model.step_days and not source.clock.step_days:
        raise ValueError(
            f"{source.name}: the model reads the time of day. Save dates as the times, or set "
            "data.frames_per_day."
        )
    found, std = statistics_of(part), np.array(model.std)
    is_far = np.abs(found.mean - model.mean) > _OTHER_SCALE * std
    is_off = is_far | (np.abs(np.log(found.std / std)) > np.log(_OTHER_SCALE)) & (found.change > 0)
    if is_off.any() and not data.get("any_scale"):
        n = int(is_off.argmax())
        raise ValueError(
            f"{source.name} is on another scale than the training data. Channel {n} has the mean "
            f"{found.mean[n]:.3g} and the spread {found.std[n]:.3g}, against {model.mean[n]:.3g} "
            f"and {std[n]:.3g}. Save both in the same units. If they are, set data.any_scale=true."
        )
