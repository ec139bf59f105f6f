"""Free-run simulation of the series in a file."""

import logging
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from node_train.data import Records, Source, read_series
from node_train.tasks.series.model import SeriesModel
from node_train.tasks.series.parts import check_like, fill_inputs, started
from node_train.tasks.series.windows import Cutter, Window

SERIES_AT_ONCE = 64


def predict(model: SeriesModel, data: Mapping[str, Any]) -> pd.DataFrame:
    """Simulates each series in `data["path"]` from its opening rows, at all of its times.

    Data keys that are not given are those of training. Rows before a series' first observation
    are NaN.
    """
    keys = dict(model.data)
    if data.get("time") is not None or data.get("dt") is not None:
        keys |= {"time": None, "dt": None}
    source = Source.from_keys(keys | dict(data))
    records = fill_inputs(read_series(source), model.hold)
    check_like(records, model.observed, model.inputs, model.dated)
    rows = started(records)

    def name(series: int) -> str:
        return f"{source.path}, series {records.ids[series]!r}" if source.id else source.path

    if (blank := ~rows[records.bounds[1:] - 1]).any():
        raise ValueError(
            f"{name(int(blank.argmax()))}: there is no observation to start from. "
            f"Give {', '.join(records.observed_names)} in the first {model.warmup} row(s)."
        )
    values = np.full_like(records.observed, np.nan)
    values[rows] = simulate(model, records.select(rows))
    if (failed := rows & ~np.isfinite(values).all(axis=1)).any():
        row = failed.argmax()
        raise ValueError(
            f"{name(int(records.series[row]))}: the simulation fails after time "
            f"{records.times[row]:g}. It blew up or ran out of solver steps, as it can when "
            "values, inputs or gaps in time are far outside those of training."
        )
    table = pd.DataFrame(values, columns=list(records.observed_names))
    times = records.times if records.dates is None else records.dates
    table.insert(0, source.time or "time", times, allow_duplicates=True)
    if source.id or len(records.ids) > 1:
        ids = np.array(records.ids, object)[records.series]
        table.insert(0, source.id or "series", ids, allow_duplicates=True)
    return table


def simulate(model: SeriesModel, records: Records) -> Float[np.ndarray, "rows observed"]:
    """Predictions in the user's units, NaN from the window in which a solve fails."""
    cutter = Cutter(records, model.scaling, model.window, model.warmup)
    if not (seen := cutter.opening(cutter.firsts).seen.any(axis=1)).all():
        logging.getLogger(__name__).warning(
            "%d series have no value of %r in their first %d row(s), so its start is a guess.",
            (~seen).any(axis=1).sum(),
            records.observed_names[int(seen.all(axis=0).argmin())],
            model.warmup,
        )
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
