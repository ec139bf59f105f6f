"""The training, validation and test parts of a user's data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from ..data.likeness import other_range
from ..data.table import column_names
from .readers import SeriesData, Source, read_series

# With fewer series, holding out whole ones would cost too much of the data.
WHOLE_SERIES_FROM = 5
PARTS = ("training", "validation", "test")
_OF_PARTS = (*PARTS, "any_scale")
SELECTORS = {"rows", "series"}


def source_of(data: Mapping[str, Any]) -> Source:
    return Source.from_keys({key: value for key, value in data.items() if key not in _OF_PARTS})


def whole_parts(
    data: Mapping[str, Any], validation: float, test: float, hold: bool, is_strict: bool = True
) -> dict[str, SeriesData]:
    """Return every row of each part. Without `is_strict`, axes and scales are taken on trust."""
    source, named = source_of(data), {part: _keys_of(data, part) for part in PARTS}
    shares = {
        "validation": 0 if named["validation"] else validation,
        "test": 0 if named["test"] or named["training"] else test,
    }
    if min(shares.values()) < 0 or sum(shares.values()) >= 1:
        raise ValueError(
            f"task.validation={validation} and task.test={test} must be shares of the data that "
            "add up to less than 1."
        )
    records = read_series(source, doubts_axes=is_strict)
    whole, parts = fill_inputs(records, hold), {}
    taken = np.zeros(len(records.times), bool)
    for part in ("test", "validation", "training"):
        if named[part].keys() - SELECTORS:
            parts[part] = _separate(source, records, part, named[part], hold)
            if is_strict and not data.get("any_scale"):
                _check_scale(records, parts[part], part)
        elif named[part]:
            rows = chosen(records, named[part], f"data.{part}")
            if (rows & taken).any():
                raise ValueError(f"data.{part} shares rows with a held-out part. Keep them apart.")
            parts[part] = (records if part == "training" else whole).stretches(rows)
            taken |= rows
    rest = parts.pop("training") if named["training"] else records.stretches(~taken)
    rows = _split(rest, {name: share for name, share in shares.items() if share})
    # Filled on its own, so that no held-out input is interpolated into the training rows.
    parts["training"] = fill_inputs(rest.select(rows.pop("training")), hold)
    parts |= {name: fill_inputs(rest, hold).select(keep) for name, keep in rows.items()}
    return {part: parts[part] for part in PARTS if part in parts}


def chosen(records: SeriesData, keys: Mapping[str, Any], where: str) -> Bool[np.ndarray, " rows"]:
    """The rows that the keys `rows` and `series` both allow."""
    assert records.places is not None
    keep = np.ones(len(records.times), bool)
    if (ranges := keys.get("rows")) is not None:
        count = int(records.places.max()) + 1
        is_list = isinstance(ranges, Sequence) and any(isinstance(x, Sequence) for x in ranges)
        pairs: Any = ranges if is_list else [ranges]
        keep[:] = False
        for pair in pairs:
            is_pair = isinstance(pair, Sequence) and list(map(type, pair)) == [int, int]
            if not (is_pair and 0 <= pair[0] < pair[1] <= count):
                raise ValueError(
                    f"{where}.rows is {ranges}. Give [FIRST,END] or a list of such pairs, counted "
                    f"from 0 with END left out, within the file's {count} rows of data."
                )
            keep |= (pair[0] <= records.places) & (records.places < pair[1])
    if names := column_names(keys.get("series")):
        if unknown := [name for name in names if name not in records.ids]:
            raise ValueError(
                f"{where}.series names {unknown[0]!r}, but the series are {list(records.ids[:20])}"
                f"{' and more' * (len(records.ids) > 20)}. Check data.id, and quote a name like 01."
            )
        keep &= np.isin(records.ids, names)[records.series]
    return keep


def names_part(data: Mapping[str, Any], part: str) -> bool:
    return bool(_keys_of(data, part))


def _keys_of(data: Mapping[str, Any], part: str) -> dict[str, Any]:
    if not isinstance(keys := data.get(part) or {}, Mapping):
        raise ValueError(
            f"data.{part} names rows, series or a record. For a share, set task.{part}."
        )
    keys = {key: value for key, value in keys.items() if value is not None}
    if part == "training" and keys.keys() - SELECTORS:
        raise ValueError("data.training takes only the keys rows and series.")
    return keys


def _separate(
    source: Source, records: SeriesData, part: str, keys: dict[str, Any], hold: bool
) -> SeriesData:
    """A part that has a file or columns of its own."""
    own = {key: value for key, value in keys.items() if key not in SELECTORS}
    other = Source.from_keys(dataclasses.asdict(source) | own)
    if other == source:
        raise ValueError(f"data.{part} names the training record itself. Name another, or null.")
    found = fill_inputs(read_series(other), hold)
    check_like(found, records.observed_names, records.input_names, records.dated)
    return found.stretches(chosen(found, keys, f"data.{part}"))


def _check_scale(records: SeriesData, other: SeriesData, part: str) -> None:
    """Refuse a separate record that seems to be in other units."""
    names = *other.observed_names, *other.input_names
    columns = (np.hstack([each.observed, each.inputs]).T for each in (records, other))
    for name, known, column in zip(names, *columns, strict=True):
        if difference := other_range(known, column):
            raise ValueError(
                f"Column {name!r} of data.{part} is on another scale than in training: "
                f"{difference}. Give both in the same units. If they are, set "
                "data.any_scale=true."
            )


def usable_parts(
    whole: dict[str, SeriesData], data: Mapping[str, Any], from_first_row: bool
) -> dict[str, SeriesData]:
    """Without the series that have too little to fit, or the rows before a first observation."""
    source = source_of(data)
    parts = {name: _usable(part, from_first_row) for name, part in whole.items()}
    for name, part in parts.items():
        if not part.ids:
            rows = sum(len(part.times) for part in whole.values())
            raise ValueError(
                f"{source.path} has {rows} rows, which leaves no series with two observed rows "
                f"for {name}. Change the shares task.validation and task.test (0 turns one off), "
                "or check data.id."
            )
    training = parts["training"]
    values = np.hstack([training.observed, training.inputs])
    if (empty := np.isnan(values).all(axis=0)).any():
        name = (*training.observed_names, *training.input_names)[empty.argmax()]
        raise ValueError(f"{source.path}, column {name!r}: the training part has no value in it.")
    return parts


def check_like(
    records: SeriesData, observed: tuple[str, ...], inputs: tuple[str, ...], dated: bool
) -> None:
    """Refuses a record that a model of these columns cannot simulate."""
    for kind, names, trained in (
        ("observed", records.observed_names, observed),
        ("input", records.input_names, inputs),
    ):
        # Columns are matched by place, so that they can go by other names in another file.
        if len(names) != len(trained) or (names != trained and set(names) == set(trained)):
            raise ValueError(
                f"The {kind} columns {list(names)} do not match those of training, "
                f"{list(trained)}. Name as many, in the same order."
            )
    if records.dated != dated:
        raise ValueError(
            f"The times of training were {'dates' if dated else 'numbers'} and these are not, so "
            "their units may differ. Write them the same way."
        )


def _split(records: SeriesData, shares: dict[str, float]) -> dict[str, Bool[np.ndarray, " rows"]]:
    count, series = len(records.ids), records.series
    if count >= WHOLE_SERIES_FROM:
        # Not the run's seed: runs that differ in it should be scored on the same series.
        rank, total = np.random.default_rng(0).permutation(count)[series], np.array(count)
    else:
        rank, total = np.arange(len(series)) - records.bounds[series], records.lengths[series]
    rows, end = {}, total
    for name, share in reversed(shares.items()):
        start = end - np.maximum(np.round(share * total), 1)
        rows[name], end = (start <= rank) & (rank < end), start
    return {"training": rank < end} | dict(reversed(rows.items()))


def has_observation(records: SeriesData) -> Bool[np.ndarray, " rows"]:
    return np.any(~np.isnan(records.observed), axis=1)


def started(records: SeriesData) -> Bool[np.ndarray, " rows"]:
    """The rows from each series' first observation on."""
    so_far = np.append(0, np.cumsum(has_observation(records)))
    return so_far[1:] > so_far[records.bounds[records.series]]


def _usable(records: SeriesData, from_first_row: bool) -> SeriesData:
    counts = np.bincount(records.series, has_observation(records), len(records.ids))
    complete = np.bincount(records.series, np.isnan(records.inputs).any(axis=1), len(counts)) == 0
    is_enough = ((counts >= 2 - from_first_row) & (records.lengths >= 2) & complete)[records.series]
    return records.select((started(records) | from_first_row) & is_enough)


def fill_inputs(records: SeriesData, hold: bool) -> SeriesData:
    """Gives each row the value that u(t) has there. The first and last values extend outwards."""
    missing = np.isnan(records.inputs)
    if not missing.any():
        return records
    times = np.where(missing, np.nan, records.times[:, None])
    known = pd.DataFrame(np.hstack([records.inputs, times])).groupby(records.series)
    before, before_time = np.hsplit(known.ffill().to_numpy(), 2)
    after, after_time = np.hsplit(known.bfill().to_numpy(), 2)
    inputs = np.where(np.isnan(before), after, before)
    if not hold:
        gap = after_time - before_time
        share = (records.times[:, None] - before_time) / np.where(gap > 0, gap, 1)
        inputs = np.where(gap > 0, before + share * (after - before), inputs)
    return dataclasses.replace(records, inputs=inputs, was_blank=missing)
