"""The training loss, and the errors on held-out rows."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...training import Evaluation
from ..readers import SeriesData
from ..scaling import State
from .batches import Draw
from .initial import Learned
from .model import SeriesModel, saved
from .windows import Window, WindowSampler


def loss(model: SeriesModel, batch: Draw) -> tuple[Float[Array, ""], diffrax.Solution]:
    def one(sample: Draw) -> tuple[Float[Array, ""], diffrax.Solution]:
        window, initial = sample.window, model.initial
        learned = initial.states if isinstance(initial, Learned) else None
        state = model.start(sample.opening) if learned is None else learned[sample.start]
        solution = model.solve(state, window, is_checked=False)
        states = saved(solution)
        misfit = jnp.where(window.seen, states[:, : len(model.observed)] - window.observed, 0)
        value = jnp.sum(misfit**2) / jnp.maximum(window.seen.sum(), 1)
        if learned is not None:
            # Multiple shooting: the pieces are pulled together into one trajectory.
            gap = jnp.where(sample.joined, states[-1] - learned[sample.start + 1], 0)
            value += jnp.mean(gap**2)
        return value, solution

    values, solutions = jax.vmap(one)(batch)
    return values.mean(), solutions


def on_free_runs(model: SeriesModel, records: SeriesData, part: str = "test") -> Evaluation:
    """Errors of simulating each series to its end from its opening rows."""
    sampler = WindowSampler(records, model.scaling, model.window, model.warmup)
    starts = sampler.firsts
    windows = sampler.scored(starts, sampler.pieces(starts))
    if not windows.seen.any():
        raise ValueError(
            f"The {part} part has no observation to score after the {model.warmup} rows that set "
            f"the initial state. Lower task.warmup, or raise task.window or task.{part}."
        )
    summarise = functools.partial(_summarise, model.observed)
    return Evaluation(_measure, (sampler.opening(starts), windows), summarise)


def _measure(model: SeriesModel, batch: tuple[Window, Window]) -> dict[str, Array]:
    """Sums of squared errors by series and column, scaled and in the user's units."""
    centre, spread = jnp.array([model.scaling.centre]), jnp.array([model.scaling.spread])

    def advance(state: State, window: Window) -> tuple[State, dict[str, Array]]:
        states = model.states(state, window)
        scaled = states[:, : len(model.observed)] - window.observed
        error = scaled * spread
        if model.scaling.log:
            error = jnp.exp(centre + spread * window.observed) * jnp.expm1(error)
        terms = {"scaled": scaled**2, "squares": error**2, "count": jnp.ones_like(error)}
        return states[-1], {k: jnp.where(window.seen, v, 0).sum(axis=0) for k, v in terms.items()}

    def one(opening: Window, windows: Window) -> dict[str, Array]:
        _, sums = jax.lax.scan(advance, model.start(opening), windows)
        return {key: value.sum(axis=0) for key, value in sums.items()}

    return jax.vmap(one)(*batch)


def _summarise(names: tuple[str, ...], sums: dict[str, np.ndarray]) -> dict[str, float]:
    scaled, squares, count = (
        sums[key].sum(axis=0, dtype=float) for key in ("scaled", "squares", "count")
    )
    metrics = {"loss": scaled.sum() / count.sum(), "rmse": np.sqrt(squares.sum() / count.sum())}
    if len(names) > 1:
        for name, total, n in zip(names, squares, count, strict=True):
            if n:
                metrics[f"rmse_{name}"] = np.sqrt(total / n)
    return {key: float(value) for key, value in metrics.items()}
