"""Free-run simulation of the series in a file."""

import logging
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from node_train.data import Records, Source, read_series
from node_train.tasks.series import cautions
from node_train.tasks.series.model import SeriesModel
from node_train.tasks.series.parts import SELECTORS, check_like, chosen, fill_inputs, started
from node_train.tasks.series.squares.fitted import FreeRun
from node_train.tasks.series.squares.model import IdentifiedModel
from node_train.tasks.series.squares.simulator import Simulator
from node_train.tasks.series.windows import Cutter, Window

SERIES_AT_ONCE = 64
Model = SeriesModel | IdentifiedModel


def predict(model: Model, data: Mapping[str, Any]) -> pd.DataFrame:
    """Simulates each series in `data["path"]` from its opening rows, at all of its times.

    Data keys that are not given are those of training. Rows before a series' first observation
    are NaN, unless the model starts from doses or from the first row's columns.
    """
    keys = dict(model.data)
    if data.get("time") is not None or data.get("dt") is not None:
        keys |= {"time": None, "dt": None}
    source = Source.from_keys(keys | {k: v for k, v in data.items() if k not in SELECTORS})
    records = fill_inputs(read_series(source), model.hold)
    records = records.stretches(chosen(records, data, "data"))
    check_like(records, model.observed, model.inputs, model.dated)
    if len(source.doses) != len(trained := model.data.get("doses", ())):
        raise ValueError(f"data.doses must name as many columns as in training, {list(trained)}.")
    rows = started(records) | starts_at_first_row(model.field, records)

    def name(series: int) -> str:
        return f"{source.path}, series {records.ids[series]!r}" if source.id else source.path

    if (blank := ~rows[records.bounds[1:] - 1]).any():
        raise ValueError(
            f"{name(int(blank.argmax()))}: there is no observation to start from. "
            f"Give {', '.join(records.observed_names)} in the first {model.warmup} row(s)."
        )
    values = np.full_like(records.observed, np.nan)
    simulated = records.select(rows)
    values[rows], is_determined = free_run(model, simulated)
    if (failed := rows & ~np.isfinite(values).all(axis=1)).any():
        row = failed.argmax()
        raise ValueError(
            f"{name(int(records.series[row]))}: the simulation fails after time "
            f"{records.times[row]:g}. It blew up or ran out of solver steps, as it can when "
            "values, inputs or gaps in time are far outside those of training."
        )
    doubts = [
        *cautions.about_opening(simulated, model.warmup, is_determined),
        *cautions.about_range(records, values, model.ranges),
    ]
    if skipped := np.count_nonzero(~rows):
        doubts.append(f"{skipped} row(s) come before a first observation, and are left blank.")
    for doubt in doubts:
        logging.getLogger(__name__).warning("Warning: %s", doubt)
    table = pd.DataFrame(values, columns=list(records.observed_names))
    times = records.times if records.dates is None else records.dates
    table.insert(0, source.time or "time", times, allow_duplicates=True)
    if source.id or len(set(records.ids)) > 1:
        ids = np.array(records.ids, object)[records.series]
        table.insert(0, source.id or "series", ids, allow_duplicates=True)
    return table


def starts_at_first_row(field: Any, records: Records) -> bool:
    """Whether what comes before a series' first observation matters."""
    return records.doses is not None or getattr(field, "initial", None) is not None


def opening_rows(model: Model, records: Records) -> Bool[np.ndarray, " rows"]:
    """The rows that may set the initial state, and so are never scored."""
    if isinstance(model, IdentifiedModel):
        return records.offsets < model.warmup
    return records.offsets < Cutter(records, model.scaling, model.window, model.warmup).warmup_rows


def free_run(model: Model, records: Records, simulator: Simulator | None = None) -> FreeRun:
    """In the user's units. A `simulator` from `simulator_of` saves compiling again."""
    if isinstance(model, IdentifiedModel):
        return model.run(simulator or model.simulator(records), records)
    seen = ~np.isnan(records.observed) & opening_rows(model, records)[:, None]
    counts = np.add.reduceat(seen, records.bounds[:-1], dtype=int)
    return FreeRun(
        simulate(model, records), counts.all(axis=1) & (counts.sum(axis=1) >= model.size)
    )


def simulator_of(model: Model, records: Records) -> Simulator | None:
    return model.simulator(records) if isinstance(model, IdentifiedModel) else None


def simulate(model: SeriesModel, records: Records) -> Float[np.ndarray, "rows observed"]:
    """Predictions in the user's units, NaN from the window in which a solve fails."""
    cutter = Cutter(records, model.scaling, model.window, model.warmup)
    scaled = np.empty_like(records.observed)
    size = min(len(records.ids), SERIES_AT_ONCE)
    # Series of like length go together, one window at a time, so all calls have the same shapes.
    firsts = cutter.firsts[np.argsort(records.lengths)]
    for group in np.split(firsts, range(size, len(firsts), size)):
        group = np.resize(group, size)
        last = cutter.ends[group, None] - 1
        state = _start(model, cutter.opening(group))
        for piece in range(cutter.pieces(group)):
            rows = group[:, None] + piece * (model.window - 1) + np.arange(model.window)
            states = np.asarray(_states(model, state, cutter.cut(np.minimum(rows, last)[:, 0])))
            scaled[rows[rows <= last]] = states[rows <= last][:, : len(model.observed)]
            state = states[:, -1]
    return model.scaling.restore(scaled)


@eqx.filter_jit
def _start(model: SeriesModel, openings: Window) -> Float[Array, "series state"]:
    return jax.vmap(model.start)(openings)


@eqx.filter_jit
def _states(model: SeriesModel, states: Any, windows: Window) -> Float[Array, "series rows state"]:
    return jax.vmap(model.states)(states, windows)
