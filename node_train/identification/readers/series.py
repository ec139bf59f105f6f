"""Measured series from a table, or from the arrays of an NPZ or MAT file."""

import dataclasses
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ...data import files, npz
from ...data.likeness import may_have_time_last
from ...data.table import open_table
from ...waiting import say
from . import mat
from .clock import first_step_back
from .records import SeriesData, Source
from .times import read_times, with_joined_times

Columns = dict[str, Float[np.ndarray, " rows"]]


class _Rows(NamedTuple):
    """A file's rows, in the file's order."""

    ids: np.ndarray | None
    times: np.ndarray | None
    observed: Columns
    inputs: Columns
    doses: Columns
    place: Callable[[int], str]
    written_time: Callable[[int], object]


def read_series(source: Source, *, doubts_axes: bool = False) -> SeriesData:
    """Read the file. With `doubts_axes`, refuse arrays that seem to have their times last."""
    with files.room_to_read(Path(source.path)):
        load = {".npz": npz.load, ".mat": mat.load}.get(Path(source.path).suffix.lower())
        arrays = load(source.path, source.columns) if load else None
        rows = _from_table(source) if arrays is None else _from_arrays(source, dict(arrays))
        # An array of times settles which axis is theirs.
        if arrays and doubts_axes and not source.time:
            _check_axes(source, arrays)
        _warn_of_totals(source, rows)
        return _one_row_for_each_time(source, _in_order(source, rows), rows)


def _check_axes(source: Source, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if array.ndim == 3 and may_have_time_last(array):
            raise ValueError(
                f"{source.path}, array {name!r}: its shape {array.shape} looks like [series, "
                f"channels, times]. If it is, save {name}.transpose(0, 2, 1). If each series does "
                f"have {array.shape[1]} times, save them as an array, and name it with data.time."
            )


def _in_order(source: Source, rows: _Rows) -> SeriesData:
    observed = np.stack(list(rows.observed.values()), axis=1)
    inputs = np.array(list(rows.inputs.values())).reshape(len(rows.inputs), len(observed)).T
    ids, series = _number_series(rows.ids, len(observed))
    bounds = np.append(0, np.cumsum(np.bincount(series)))
    dates = None
    if rows.times is None:
        order = np.argsort(series, kind="stable")
        times = (np.arange(len(order)) - bounds[series[order]]) * float(source.dt or 0)
    else:
        order, times = np.lexsort((rows.times, series)), rows.times
        if times.dtype.kind == "M":
            dates, times = times[order], (times - np.datetime64(0, "s")) / np.timedelta64(1, "D")
        _check_clock(source, rows, times, series)
        times = times[order]
    for name, values in rows.inputs.items():
        if (empty := np.bincount(series, ~np.isnan(values)) == 0).any():
            start = int(order[bounds[empty.argmax()]])
            raise ValueError(
                f"{source.path}, {rows.place(start)}, column {name!r}: "
                "this input has no value in the series that starts here. Give it at least one."
            )
    names = tuple(rows.observed), tuple(rows.inputs)
    doses = None
    if rows.doses:
        amounts = np.nan_to_num(np.stack(list(rows.doses.values()), axis=1))[order]
        doses = np.stack([amounts, np.zeros_like(amounts)], axis=1)
    return SeriesData(
        ids, bounds, times, observed[order], inputs[order], *names, dates, doses, order
    )


def _check_clock(
    source: Source, rows: _Rows, times: Float[np.ndarray, " rows"], series: Int[np.ndarray, " rows"]
) -> None:
    """Sorting would move a log's end to its start, or shuffle two stretches into each other."""
    assert rows.times is not None
    # A time of day with no date is read as one in 1900.
    has_years = rows.times.dtype.kind == "M" and rows.times.min() >= np.datetime64("1901")
    # A file may list each column's rows, or the doses, in a block of their own.
    kinds = [~np.isnan(column) for column in rows.observed.values()]
    kinds += [np.nan_to_num(column) != 0 for column in rows.doses.values()]
    for among in (*kinds, ~np.any(kinds, axis=0)):
        if found := first_step_back(times, series, among, can_wrap=not has_years):
            before, after = found
            raise ValueError(
                f"{source.path}, {rows.place(after)}, column {source.time_name!r}: the clock steps "
                f"{'back' if times[after] < times[before] else 'forward'}, from "
                f"{rows.written_time(before)} in {rows.place(before)} to "
                f"{rows.written_time(after)}. For midnight, add the date: 'data.time=[DATE,TIME]'. "
                "For summer time, write each time with its zone. For a reset, name a column that "
                "tells the stretches apart: data.id=NAME. If the rows are evenly spaced, set "
                "data.time=null and data.dt=SPACING. If the times are right, sort the file by them."
            )


def _one_row_for_each_time(source: Source, records: SeriesData, rows: _Rows) -> SeriesData:
    """Joins rows of one time that complete each other, such as a dose and an observation."""
    is_new = (records.offsets == 0) | (np.diff(records.times, prepend=np.nan) != 0)
    if is_new.all():
        return records
    assert records.places is not None and rows.times is not None
    begins, group = np.flatnonzero(is_new), np.cumsum(is_new) - 1
    counts = np.add.reduceat(~np.isnan(records.observed), begins, dtype=int)
    inputs = np.fmax.reduceat(records.inputs, begins)
    differ = inputs > np.fmin.reduceat(records.inputs, begins)
    if (clashes := (counts > 1).any(axis=1) | differ.any(axis=1)).any():
        first, second = records.places[begins[clashes.argmax()] :][:2]
        hint = "" if source.id else ", or name the column that tells series apart: data.id=NAME"
        raise ValueError(
            f"{source.path}, {rows.place(second)}, column {source.time_name!r}: the time "
            f"{rows.times[second]} is also in {rows.place(first)}. Remove one of them{hint}."
        )
    doses = records.doses
    if doses is not None:
        earlier = np.append(0, np.cumsum(~np.isnan(records.observed).all(axis=1)))[:-1]
        follows_observation = (earlier > earlier[begins][group])[:, None, None]
        doses = np.add.reduceat(np.where(follows_observation, doses[:, ::-1], doses), begins)
    observed = np.fmax.reduceat(records.observed, begins)
    return dataclasses.replace(
        records.select(is_new), observed=observed, inputs=inputs, doses=doses
    )


def _warn_of_totals(source: Source, rows: _Rows) -> None:
    """A totals row gives itself away by its numbers, in whatever language it is labelled."""
    columns = [x for x in (*rows.observed.values(), *rows.inputs.values()) if not np.isnan(x[-1])]
    sums = [np.nansum(x[:-1]) for x in columns]
    is_sum = np.allclose([x[-1] for x in columns], sums, rtol=1e-4, atol=0)
    if is_sum and any(np.count_nonzero(np.nan_to_num(x)) > 3 for x in columns):
        place = rows.place(len(columns[0]) - 1)
        say(
            f"{source.path}, {place} holds the sums of the rows above it. If it is a totals row, "
            "delete it."
        )


def _number_series(
    ids: np.ndarray | None, rows: int
) -> tuple[tuple[str, ...], Int[np.ndarray, " rows"]]:
    """Numbers series in the order of their names, so that the order of rows changes nothing."""
    if ids is None:
        return ("",), np.zeros(rows, int)
    codes, spellings = pd.factorize(ids)
    normal = [unicodedata.normalize("NFKC", str(name)) for name in spellings]
    names, merged = np.unique(np.array(normal, object), return_inverse=True)
    # Aa and aa can be two genotypes, so a likely slip is pointed out and not corrected.
    seen: dict[str, str] = {}
    for name in names:
        if (like := seen.setdefault(name.casefold().rstrip("."), name)) != name:
            say(f"{like!r} and {name!r} are read as two series.")
            break
    order = np.argsort(np.asarray(pd.to_numeric(names, errors="coerce"), float), kind="stable")
    return tuple(map(str, names[order])), np.argsort(order)[merged[codes]]


def _from_table(source: Source) -> _Rows:
    text = [source.id] if source.id else []
    if source.time_format not in (None, "number") or len(source.time_columns) > 1:
        text += source.time_columns
    table = open_table(
        source.path, source.columns, text=text, decimal=source.decimal, dialect=source.dialect
    )
    only_observed = len(table.header.names) == len(source.observed)
    if only_observed and len(table.hollow_rows):
        raise ValueError(
            f"{table.path}, row {table.hollow_rows[0]}, column {source.observed[0]!r}: with no "
            "time column, an empty row could be a missing sample or nothing at all. "
            "Write NA in it, or delete it."
        )
    ids = None
    if source.id:
        ids = table.cells[source.id].to_numpy(object)
        table.refuse(ids == "", source.id, "the series has no name. Name it in every row.")
    if len(source.time_columns) > 1:
        table = with_joined_times(table, source.time_columns, source.time_name)
    return _Rows(
        ids,
        read_times(table, source.time_name, source.time_format) if source.time else None,
        {name: table.numbers(name) for name in source.observed},
        {name: table.numbers(name) for name in source.inputs},
        {name: table.numbers(name) for name in source.doses},
        lambda index: f"row {table.rows[index]}",
        lambda index: table.cells[source.time_name].iloc[index],
    )


def _from_arrays(source: Source, arrays: dict[str, np.ndarray]) -> _Rows:
    path, marks = source.path, pd.to_numeric(pd.Series(source.missing), errors="coerce")
    ids = arrays.pop(source.id) if source.id else None
    if len(source.time_columns) > 1:
        raise ValueError(f"{path}: data.time can name only one array. Add the two, and name that.")
    times = arrays.pop(source.time_name) if source.time else None
    for name, array in arrays.items():
        npz.check_numbers(path, name, array, missing=True)
    if times is not None and times.dtype.kind != "M":
        npz.check_numbers(path, source.time_name, times, missing=True)
        times = times.astype(float)
    shape = _leading_shape(source, arrays, times)
    size = int(np.prod(shape))

    def check(name: str | None, array: np.ndarray, fits: bool) -> None:
        if not fits:
            raise ValueError(
                f"{path}, array {name!r}: its shape {array.shape} does not go with "
                f"{'[series, times]' if len(shape) == 2 else '[rows]'} = {list(shape)}."
            )

    def columns(names: tuple[str, ...]) -> Columns:
        found = {}
        for name in names:
            array = arrays[name]
            check(name, array, shape in (array.shape, array.shape[:-1]))
            flat = array.reshape(size, -1).astype(float)
            flat[np.isin(flat, np.asarray(marks, float))] = np.nan
            for i, column in enumerate(flat.T):
                found[name if flat.shape[1] == 1 else f"{name}[{i}]"] = column
        return found

    observed, inputs = columns(source.observed), columns(source.inputs)
    if ids is not None:
        check(source.id, ids, ids.shape == shape[:1])
        ids = ids.astype(str).astype(object)
    if len(shape) == 2:
        ids = np.repeat(np.arange(shape[0]) if ids is None else ids, shape[1])

    def place(index: int) -> str:
        return f"index {list(map(int, np.unravel_index(index, shape)))}"

    kept = np.arange(size)
    if times is not None:
        check(source.time_name, times, times.shape in (shape, shape[-1:]))
        times = np.broadcast_to(times, shape).ravel()
        # Series of different lengths are padded with NaN times.
        padding = np.isnan(times)
        measured = np.any([~np.isnan(column) for column in observed.values()], axis=0)
        if (lost := padding & (measured | padding.all())).any():
            raise ValueError(
                f"{path}, {place(int(lost.argmax()))}, array {source.time_name!r}: the time is "
                "missing. Fill it in, or make the observations there NaN too."
            )
        kept = kept[~padding]
    return _Rows(
        None if ids is None else ids[kept],
        None if times is None else times[kept],
        {name: column[kept] for name, column in observed.items()},
        {name: column[kept] for name, column in inputs.items()},
        {name: column[kept] for name, column in columns(source.doses).items()},
        lambda index: place(int(kept[index])),
        lambda index: None if times is None else times[kept[index]],
    )


def _leading_shape(
    source: Source, arrays: dict[str, np.ndarray], times: np.ndarray | None
) -> tuple[int, ...]:
    """[rows] or [series, times]: what comes before an array's optional axis of channels."""
    for name, array in arrays.items():
        if array.ndim not in (1, 2, 3):
            raise ValueError(
                f"{source.path}, array {name!r}: its shape is {array.shape}. "
                "Save it as [rows] or [series, times, channels]."
            )
    for array in arrays.values():
        if array.ndim != 2:
            return array.shape[:2]
    name, array = next(iter(arrays.items()))
    if times is not None and times.ndim == 2 and times.shape[1] > 1:
        return times.shape
    if times is not None and array.shape.count(times.size) == 1:
        return array.shape[:1] if array.shape[0] == times.size else array.shape
    raise ValueError(
        f"{source.path}, array {name!r}: the times do not show whether its shape {array.shape} "
        "is [series, times] or [rows, channels]. Save it as [series, times, channels]."
    )
