"""The training loss, and the errors on held-out rows."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from node_train.data import Records
from node_train.tasks.series.batches import Draw
from node_train.tasks.series.initial import Learned, State
from node_train.tasks.series.model import SeriesModel, saved
from node_train.tasks.series.parts import has_observation
from node_train.tasks.series.windows import Cutter, Window
from node_train.training import Evaluation

MAX_VALIDATION_WINDOWS = 256


def loss(
    model: SeriesModel, batch: Draw, *, adjoint: diffrax.AbstractAdjoint
) -> tuple[Float[Array, ""], diffrax.Solution]:
    def one(sample: Draw) -> tuple[Float[Array, ""], diffrax.Solution]:
        window, initial = sample.window, model.initial
        learned = initial.states if isinstance(initial, Learned) else None
        state = model.start(sample.opening) if learned is None else learned[sample.start]
        solution = model.solve(state, window, adjoint)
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


def on_windows(model: SeriesModel, records: Records) -> Evaluation:
    """Errors over the horizon of training, which is how the first release chose its model."""
    cutter = Cutter(records, model.scaling, model.window, model.warmup)
    rows = np.arange(len(records.times))
    usable = has_observation(records) & (cutter.ends - rows > 2 * cutter.warmup_rows)
    # The first usable row in each half window.
    halves = rows - (rows - cutter.firsts[records.series]) % max(model.window // 2, 1)
    starts = np.union1d(
        cutter.firsts, rows[usable][np.unique(halves[usable], return_index=True)[1]]
    )
    starts = starts[:: -(-len(starts) // MAX_VALIDATION_WINDOWS)]
    return _evaluation(model, cutter, starts, 1, "validation")


def on_free_runs(model: SeriesModel, records: Records, part: str = "test") -> Evaluation:
    """Errors of simulating each series to its end from its opening rows."""
    cutter = Cutter(records, model.scaling, model.window, model.warmup)
    return _evaluation(model, cutter, cutter.firsts, cutter.pieces(cutter.firsts), part)


def _evaluation(
    model: SeriesModel, cutter: Cutter, starts: np.ndarray, pieces: int, part: str
) -> Evaluation:
    windows = cutter.scored(starts, pieces)
    if not windows.seen.any():
        raise ValueError(
            f"The {part} part has no observation to score after the {model.warmup} rows that set "
            f"the initial state. Lower task.warmup, or raise task.window or task.{part}."
        )
    summarise = functools.partial(_summarise, model.observed)
    return Evaluation(_measure, (cutter.opening(starts), windows), summarise)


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
