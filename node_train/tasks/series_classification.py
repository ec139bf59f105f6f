"""Classifies series of unequal length, with gaps, by a neural CDE."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from ..data.labelled import SERIES, Labelled, read_labelled
from ..integrator import Integrator
from .pictures import draw_guesses
from .samples import Guesses, class_scores, moments, takes, three_parts
from .task import Task, shuffled

# Over a series of median length, time moves about as far as a standardised channel does.
_TIME_SPAN = 8.0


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


@final
class SeriesClassifier(eqx.Module):
    """The CDE runs from the first row with a value to the last, so padding changes nothing."""

    cde: Any
    integrator: Integrator
    mean: tuple[float, ...]
    std: tuple[float, ...]
    time_per_row: float
    labels: tuple[int, ...]

    def solve(
        self, x: Float[ArrayLike, "times channels"], adjoint: Any = None
    ) -> tuple[Float[Array, " classes"], diffrax.Solution]:
        series = jnp.asarray(x, float)
        series = series[:, None] if series.ndim == len(self.mean) == 1 else series
        if series.shape[1:] != (len(self.mean),) or not len(series):
            raise ValueError(
                f"This model takes one series of shape (times, {len(self.mean)}), but got "
                f"{series.shape}. For a batch, use jax.vmap."
            )
        series = (series - jnp.array([self.mean])) / jnp.array([self.std])
        series = jnp.pad(series, ((0, 1), (0, 0)), constant_values=jnp.nan)
        rows, is_seen = jnp.arange(len(series), dtype=float), ~jnp.isnan(series).all(1)
        first, last = rows[is_seen.argmax()], jnp.max(jnp.where(is_seen, rows, 0))
        values = jax.vmap(_filled, 1, 1)(series)
        path = _Polyline(jnp.column_stack([rows * self.time_per_row, values]))
        term = diffrax.ControlTerm(lambda t, z, cde: cde.matrix(z), path)
        options: dict[str, Any] = {"args": self.cde, "adjoint": adjoint}
        if self.integrator.dt:
            options["max_steps"] = math.ceil(len(series) / self.integrator.dt) + 1
        solution: Any = self.integrator.end(
            term, self.cde.initial(values[0]), first, last, **options
        )
        return jnp.where(is_seen.any(), self.cde.readout(solution.ys[0]), jnp.nan), solution

    def __call__(self, x: Float[ArrayLike, "times channels"]) -> Float[Array, " classes"]:
        """One series' logits, in the order of `labels`; NaN if it is empty or its solve failed."""
        logits, solution = self.solve(x)
        return jnp.where(diffrax.is_okay(solution.result), logits, jnp.nan)


def _loss(model: SeriesClassifier, batch: Any, *, adjoint: Any) -> tuple[Array, diffrax.Solution]:
    logits, solution = jax.vmap(model.solve, (0, None))(batch.x.mT, adjoint)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y), solution


def _measure(model: SeriesClassifier, batch: Any) -> dict[str, Array]:
    return class_scores(jax.vmap(model)(batch.x.mT), batch.y)


def dropped(x: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Without that share of each series' rows that hold a value. One always stays."""
    if not share:
        return x
    is_seen = ~np.isnan(x).all(1)
    ranks = np.where(is_seen, rng.random(is_seen.shape), 2).argsort(1).argsort(1)
    counts = is_seen.sum(1, keepdims=True)
    goes = ranks < np.minimum(np.round(share * counts), counts - 1)
    return np.where(goes[:, None], np.float32(np.nan), x)


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any],
    drop: float = 0.0,
    noise: float = 0.1,
    validation: float = 0.1,
    test: float = 0.2,
) -> Task:
    """Classify the series x in the NPZ file that `data` names, in which NaN marks a gap."""
    if not (isinstance(drop, int | float) and 0 <= drop < 1):
        raise ValueError(f"task.drop is a share from 0 to below 1, such as 0.3, not {drop!r}.")
    if not takes(field, "outputs"):
        raise ValueError("This experiment needs a controlled model. Use model=neural_cde.")
    samples = read_labelled(**data, layouts=SERIES, has_gaps=True)
    for name, part in {"x": samples.train, "x_test": samples.test}.items():
        if part and (empty := np.flatnonzero(np.isnan(part.x).all((1, 2)))).size:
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
    (mean, std), is_seen = moments(train.x, (0, 2)), ~np.isnan(train.x).all(1)
    std = np.where(std > 0, std, 1)
    lengths = is_seen.shape[1] - is_seen.argmax(1) - is_seen[:, ::-1].argmax(1)
    model = SeriesClassifier(
        cde=field(len(mean), key=jr.key(seed), outputs=len(samples.labels)),
        integrator=integrator,
        mean=tuple(mean.tolist()),
        std=tuple(std.tolist()),
        time_per_row=_TIME_SPAN / float(np.median(lengths)),
        labels=samples.labels,
    )
    clean, guesses = shuffled(train, batch_size, seed), Guesses()

    def batches(step: int) -> Labelled:
        # Each channel gets another gain and offset. Noise on each row would make the path rough.
        (x, y), rng = clean(step), np.random.default_rng([seed, step, 1])
        gain, offset = noise * rng.normal(size=(2, *x.shape[:2], 1))
        return Labelled(x + gain * (x - mean[:, None]) + offset * std[:, None], y)

    def present(model: SeriesClassifier, run_dir: Path) -> None:
        draw_guesses(held_out, guesses.classes, model.labels, run_dir / "paths.png")

    validated = checked and Guesses().evaluation(_measure, checked)
    return Task(model, _loss, batches, validated, guesses.evaluation(_measure, held_out), present)
