"""Classifies series of unequal length, with gaps, by a neural CDE."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..cautions import caution
from ..data.labelled import SERIES, Labelled, read_labelled
from ..data.spread import moments, pieces
from ..integrator import Integrator
from ..runs.migrations import REVISION, task_settings
from .classifier_task import Classified, classifier_task, scored_on
from .levels import Levels, features_of, fitted_levels
from .origin import from_origin
from .samples import (
    channel_scales,
    moved_parts,
    new_samples,
    require_sample_shape,
    takes,
    three_parts,
)
from .task import NewData, Task, shuffled

# Over a series of median length, time moves about as far as a standardised channel does.
_TIME_SPAN = 8.0
# The most that the squares of a typical path's increments add up to. The state of a CDE wanders
# about as far as the root of that sum, and noise in a long series would drown what it has read.
_ROUGHEST = 8.0
# The CDE's share of the logits starts this small, so that it need not first unlearn its noise.
_FIRST_SHARE = 0.1
# Fewer series are restrained no harder, or the CDE could not outweigh a poor linear model.
_FEW_SERIES = 250


@final
class _Polyline(diffrax.AbstractPath):
    """Straight lines through a point at each whole time, which need no search to find."""

    points: Float[Array, "times size"]

    t0 = property(lambda self: 0)  # pyright: ignore
    t1 = property(lambda self: len(self.points) - 1)  # pyright: ignore

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Float[Array, " size"]:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        row = jnp.clip(jnp.floor(t0), 0, len(self.points) - 2)
        before, after = jax.lax.dynamic_slice_in_dim(self.points, row.astype(int), 2)
        return before + (t0 - row).astype(before.dtype) * (after - before)


def _filled(values: Float[Array, " times"]) -> Float[Array, " times"]:
    """Straight across each gap, and level before the first value and after the last."""
    rows, is_seen, values = jnp.arange(len(values)), ~jnp.isnan(values), jnp.nan_to_num(values)
    before = jax.lax.cummax(jnp.where(is_seen, rows, -1))
    after = jax.lax.cummin(jnp.where(is_seen, rows, len(rows)), reverse=True)
    before, after = (
        jnp.where(before < 0, after, before),
        jnp.where(after == len(rows), before, after),
    )
    start, end = (jnp.take(values, ends, mode="clip") for ends in (before, after))
    return start + (rows - before) / jnp.maximum(after - before, 1) * (end - start)


def _spanned(series: Float[Array, "times channels"]) -> Float[Array, "times channels"]:
    """Return the series with its gaps filled, and NaN before its first row and after its last."""
    is_seen = ~jnp.isnan(series).all(1)
    is_inside = (is_seen.cumsum() > 0) & (is_seen[::-1].cumsum()[::-1] > 0)
    return jnp.where(is_inside[:, None], jax.vmap(_filled, 1, 1)(series), jnp.nan)


@final
class SeriesClassifier(eqx.Module):
    """The CDE runs from the first row with a value to the last, so padding changes nothing.

    A CDE is driven by increments, and is slow to learn from them at what level a series lies. So
    `levels` adds the logits of a linear model on each channel's mean and spread.
    """

    cde: Any
    integrator: Integrator
    mean: tuple[float, ...]  # from `origin`, if there is one
    std: tuple[float, ...]
    time_per_row: float
    labels: tuple[int, ...]
    origin: tuple[float, ...] = ()
    levels: Levels | None = None
    # What the standardised values are multiplied by to make the path.
    gain: float = 1.0
    stops_on_rows: bool = False

    def solve(
        self, x: Float[ArrayLike, "times channels"], adjoint: Any = None
    ) -> tuple[Float[Array, " classes"], diffrax.Solution]:
        """Return one series' logits and the CDE's solution."""
        of_levels, of_path, solution = self.shares(x, adjoint)
        return of_levels + of_path, solution

    def shares(
        self, x: Float[ArrayLike, "times channels"], adjoint: Any = None
    ) -> tuple[Float[Array, " classes"], Float[Array, " classes"], diffrax.Solution]:
        """Return what the linear model and the CDE each add to the logits, and the solution."""
        shape, channels = jnp.asarray(x, float).shape, len(self.mean)
        if not (shape[1:] == (channels,) or len(shape) == channels == 1) or not shape[0]:
            raise ValueError(
                f"This model takes one series of shape (times, {channels}), but got {shape}. For "
                "a batch, use jax.vmap."
            )
        series = from_origin(x, self.origin, -1).reshape(-1, channels)
        series = (series - jnp.array([self.mean])) / jnp.array([self.std])
        series = jnp.pad(series, ((0, 1), (0, 0)), constant_values=jnp.nan)
        rows, is_seen = jnp.arange(len(series), dtype=float), ~jnp.isnan(series).all(1)
        first, last = rows[is_seen.argmax()], jnp.max(jnp.where(is_seen, rows, 0))
        values = self.gain * jax.vmap(_filled, 1, 1)(series)
        path = _Polyline(jnp.column_stack([rows * self.time_per_row, values]))
        term = diffrax.ControlTerm(lambda t, z, cde: cde.matrix(z), path)
        options = {"args": self.cde, "adjoint": adjoint} | self._steps(rows)
        solution: Any = self.integrator.end(
            term, self.cde.initial(values[0]), first, last, **options
        )
        of_path = jnp.where(is_seen.any(), self.cde.readout(solution.ys[0]), jnp.nan)
        of_levels = (
            jnp.zeros_like(of_path) if self.levels is None else self.levels(_spanned(series))
        )
        return of_levels, of_path, solution

    def _steps(self, rows: Float[Array, " times"]) -> dict[str, Any]:
        """Return the options that end a step on each row, as a step sees only its own two ends."""
        own = self.integrator
        if own.dt:
            dt = 1 / max(math.ceil(1 / own.dt - 1e-6), 1) if self.stops_on_rows else own.dt
            return {"dt": dt, "max_steps": math.ceil(len(rows) / dt) + 1}
        if not self.stops_on_rows:
            return {}
        adaptive = diffrax.PIDController(own.rtol, own.atol)
        controller = diffrax.ClipStepSizeController(adaptive, step_ts=rows)
        return {"stepsize_controller": controller, "max_steps": own.max_steps + len(rows)}

    def __call__(self, x: Float[ArrayLike, "times channels"]) -> Float[Array, " classes"]:
        """One series' logits, in the order of `labels`; NaN if it is empty or its solve failed."""
        logits, solution = self.solve(x)
        return jnp.where(diffrax.is_okay(solution.result), logits, jnp.nan)


def _started_from_levels(model: SeriesClassifier, train: Labelled) -> SeriesClassifier:
    """Return the model as the best linear one on levels, to which its CDE adds little yet."""
    mean, std = np.array(model.mean), np.array(model.std)

    @jax.jit
    @jax.vmap
    def described(series: Float[Array, "times channels"]) -> tuple[Array, Array]:
        series = _spanned(series)
        return features_of(series), jnp.nansum(jnp.diff(series, axis=0) ** 2)

    # On the host, as these series are no part of the budget.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        found = [described((piece.mT - mean) / std) for piece in pieces(train.x)]
    features, roughness = (np.concatenate(each, dtype=float) for each in zip(*found, strict=True))
    levels = fitted_levels(features, np.asarray(train.y), len(model.labels))
    quiet = jax.tree.map(
        lambda x: _FIRST_SHARE * x if eqx.is_inexact_array(x) else x, model.cde.readout
    )
    cde = eqx.tree_at(lambda cde: cde.readout, model.cde, quiet)
    gain = math.sqrt(_ROUGHEST / max(np.median(roughness), _ROUGHEST))
    return dataclasses.replace(model, cde=cde, levels=levels, gain=gain, stops_on_rows=True)


def dropped(x: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Without that share of each series' rows that hold a value. One always stays."""
    if not share:
        return x
    is_seen = ~np.isnan(x).all(1)
    ranks = np.where(is_seen, rng.random(is_seen.shape), 2).argsort(1).argsort(1)
    counts = is_seen.sum(1, keepdims=True)
    goes = ranks < np.minimum(np.round(share * counts), counts - 1)
    return np.where(goes[:, None], np.float32(np.nan), x)


def _first_scales(x: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Return what `channel_scales` does, as a run of revision 1 has stored it."""
    mean, std, _ = moments(x, (0, 2))
    return (), tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist())


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any],
    drop: float = 0.0,
    noise: float = 0.1,
    restraint: float = 5.0,
    validation: float = 0.1,
    test: float = 0.2,
    revision: int = REVISION,
) -> Task:
    """Classify the series x in the NPZ file that `data` names, in which NaN marks a gap."""
    if not (isinstance(drop, int | float) and 0 <= drop < 1):
        raise ValueError(f"task.drop is a share from 0 to below 1, such as 0.3, not {drop!r}.")
    if not (isinstance(restraint, int | float) and 0 <= restraint < math.inf):
        raise ValueError(f"task.restraint must be a number from 0, not {restraint!r}.")
    if not takes(field, "outputs"):
        raise ValueError("This experiment needs a controlled model. Use model=neural_cde.")
    settings = task_settings(revision)
    samples = read_labelled(**data, layouts=SERIES, has_gaps=True, is_strict=settings.checks_files)
    for name, part in samples.by_name.items():
        if (empty := np.flatnonzero(np.isnan(part.x).all((1, 2)))).size:
            raise ValueError(
                f"{data['path']}, array {name!r}: series {empty[0]} is all NaN. Remove it."
            )
    # The same points go whatever the seed of training.
    rng = np.random.default_rng(0)
    train, checked, held_out = (
        part and Labelled(dropped(part.x, drop, rng), part.y)
        for part in three_parts(samples, validation, test)
    )
    assert train and held_out
    origin, mean, std = (channel_scales if settings.scales_exactly else _first_scales)(train.x)
    train, checked, held_out = moved_parts((train, checked, held_out), origin)
    is_seen = ~np.isnan(train.x).all(1)
    lengths = is_seen.shape[1] - is_seen.argmax(1) - is_seen[:, ::-1].argmax(1)
    model = SeriesClassifier(
        cde=field(len(mean), key=jr.key(seed), outputs=len(samples.labels)),
        integrator=integrator,
        mean=mean,
        std=std,
        time_per_row=_TIME_SPAN / float(np.median(lengths)),
        labels=samples.labels,
        origin=origin,
    )
    if settings.reads_levels:
        model = _started_from_levels(model, train)
    elif (integrator.dt or math.inf) > 1:
        caution(
            "this run began with a model that steps over rows, and goes on with it. "
            "Train in a new run_dir for one that reads every row."
        )
    # Like any prior, it counts for less against more data.
    weight = restraint / max(len(train.x), _FEW_SERIES) if settings.reads_levels else 0.0
    centre, unit = np.array(mean)[:, None], np.array(std)[:, None]
    clean = shuffled(train, batch_size, seed)

    def batches(step: int) -> Labelled:
        # Each channel gets another gain and offset. Noise on each row would make the path rough.
        (x, y), rng = clean(step), np.random.default_rng([seed, step, 1])
        gain, offset = noise * rng.normal(size=(2, *x.shape[:2], 1))
        return Labelled(x + gain * (x - centre) + offset * unit, y)

    def classify(model: SeriesClassifier, x: Float[Array, "channels times"]) -> Classified:
        of_levels, of_path, solution = model.shares(x.T)
        # Unchecked, the CDE learns a small training set by heart, and spoils what the levels show.
        return Classified(of_levels + of_path, solution, weight * jnp.sum(of_path**2))

    return classifier_task(model, classify, batches, checked, held_out, "paths.png")


def _on_new_data(model: SeriesClassifier, keys: Mapping[str, Any]) -> NewData:
    path = keys["data"]["path"]
    samples = read_labelled(**keys["data"], layouts=SERIES, has_gaps=True)
    x, y = new_samples(samples, model.labels, path)
    require_sample_shape(x, (len(model.mean), None), path)
    part = Labelled(dropped(x, keys.get("drop", 0.0), np.random.default_rng(0)), y)
    return scored_on(model, lambda model, x: Classified(*model.solve(x.T)), part, "paths.png")


build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]
