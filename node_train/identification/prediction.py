"""Free-run simulation of the series in a file."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ..cautions import caution
from . import cautions
from .conditions import Conditions
from .parts import SELECTORS, check_like, chosen, fill_inputs, started
from .readers import SeriesData, Source, read_series


class FreeRun(NamedTuple):
    outputs: Float[np.ndarray, "rows observed"]
    is_determined: Bool[np.ndarray, " series"]  # whether the opening rows fixed the state


class Model(Protocol):
    """What either method makes of a series."""

    data: dict[str, Any]
    dated: bool
    hold: bool
    warmup: int
    ranges: tuple[tuple[float, float], ...]
    conditions: Conditions | None

    @property
    def field(self) -> Any: ...

    @property
    def observed(self) -> tuple[str, ...]: ...

    @property
    def inputs(self) -> tuple[str, ...]: ...

    def opening_rows(self, records: SeriesData) -> Bool[np.ndarray, " rows"]:
        """The rows that may set the initial state, and so are never scored."""
        ...

    def simulator(self, records: SeriesData) -> Callable[[Self, SeriesData], FreeRun]:
        """Simulates any model of this structure on data with these columns, in the user's units."""
        ...


def _free_runs(model: Model, data: Mapping[str, Any]) -> tuple[Source, SeriesData, np.ndarray]:
    """Simulate each series in `data["path"]` from its opening rows, at all of its times.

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
    # These come first, since they may be why the simulation fails.
    _warn(cautions.about_conditions(records, model.conditions) if model.conditions else ())
    values = np.full_like(records.observed, np.nan)
    simulated = records.select(rows)
    values[rows], is_determined = model.simulator(simulated)(model, simulated)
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
    _warn(doubts)
    return source, records, values


def free_run_errors(model: Model, data: Mapping[str, Any]) -> dict[str, float]:
    """Return each column's root mean square error over the rows after the opening ones."""
    source, records, values = _free_runs(model, data)
    errors = (values - records.observed)[~model.opening_rows(records)]
    if np.isnan(errors).all():
        raise ValueError(f"{source.path} has no observation to score after its opening rows.")
    columns = zip(records.observed_names, errors.T, strict=True)
    seen = {name: x[~np.isnan(x)] for name, x in columns}
    return {f"rmse_{name}": float(np.mean(x**2) ** 0.5) for name, x in seen.items() if x.size}


def predict(model: Model, data: Mapping[str, Any]) -> pd.DataFrame:
    """Return the free run of each series in `data["path"]`, as a table."""
    source, records, values = _free_runs(model, data)
    table = pd.DataFrame(values, columns=list(records.observed_names))
    times = records.times if records.dates is None else records.dates
    table.insert(0, source.time_name, times, allow_duplicates=True)
    if source.id or len(set(records.ids)) > 1:
        ids = np.array(records.ids, object)[records.series]
        table.insert(0, source.id or "series", ids, allow_duplicates=True)
    return table


def _warn(doubts: Iterable[str]) -> None:
    for doubt in doubts:
        caution(doubt)


def starts_at_first_row(field: Any, records: SeriesData) -> bool:
    """Whether what comes before a series' first observation matters."""
    return records.doses is not None or getattr(field, "initial", None) is not None
