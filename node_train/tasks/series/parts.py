"""The training, validation and test parts of a user's data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from node_train.data import Records, Source, read_series

# With fewer series, holding out whole ones would cost too much of the data.
WHOLE_SERIES_FROM = 5


def read_parts(
    data: Mapping[str, Any], validation: float, test: float, hold: bool
) -> dict[str, Records]:
    """The parts that are asked for, by name. Each series in them starts with an observation."""
    keys = {key: value for key, value in data.items() if key != "test"}
    source = Source.from_keys(keys)
    if not isinstance(separate := data.get("test") or {}, Mapping):
        raise ValueError("data.test names a separate record. For a share, set task.test.")
    separate = {key: value for key, value in separate.items() if value is not None}
    shares = {"validation": validation, "test": 0 if separate else test}
    if min(shares.values()) < 0 or sum(shares.values()) >= 1:
        raise ValueError(
            f"task.validation={validation} and task.test={test} must be shares of the data that "
            "add up to less than 1."
        )
    records = read_series(source)
    whole = fill_inputs(records, hold)
    rows = _split(records, {name: share for name, share in shares.items() if share})
    # Filled on its own, so that no held-out input is interpolated into the training rows.
    parts = {"training": fill_inputs(records.select(rows.pop("training")), hold)}
    parts |= {name: whole.select(keep) for name, keep in rows.items()}
    if separate:
        other = Source.from_keys(keys | separate)
        if other == source:
            raise ValueError("data.test names the training record itself. Name another, or null.")
        parts["test"] = fill_inputs(read_series(other), hold)
        check_like(parts["test"], records.observed_names, records.input_names, records.dated)
    parts = {name: _usable(part) for name, part in parts.items()}
    for name, part in parts.items():
        if not part.ids:
            raise ValueError(
                f"{source.path} has {len(records.times)} rows in {len(records.ids)} series, which "
                f"leaves no series with two observed rows for {name}. Change the shares "
                "task.validation and task.test (0 turns one off), or check data.id."
            )
    training = parts["training"]
    values = np.hstack([training.observed, training.inputs])
    if (empty := np.isnan(values).all(axis=0)).any():
        name = (*training.observed_names, *training.input_names)[empty.argmax()]
        raise ValueError(f"{source.path}, column {name!r}: the training part has no value in it.")
    return parts


def check_like(
    records: Records, observed: tuple[str, ...], inputs: tuple[str, ...], dated: bool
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


def _split(records: Records, shares: dict[str, float]) -> dict[str, Bool[np.ndarray, " rows"]]:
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


def has_observation(records: Records) -> Bool[np.ndarray, " rows"]:
    return np.any(~np.isnan(records.observed), axis=1)


def started(records: Records) -> Bool[np.ndarray, " rows"]:
    """The rows from each series' first observation on."""
    so_far = np.append(0, np.cumsum(has_observation(records)))
    return so_far[1:] > so_far[records.bounds[records.series]]


def _usable(records: Records) -> Records:
    counts = np.bincount(records.series, has_observation(records), len(records.ids))
    complete = np.bincount(records.series, np.isnan(records.inputs).any(axis=1), len(counts)) == 0
    return records.select(started(records) & ((counts >= 2) & complete)[records.series])


def fill_inputs(records: Records, hold: bool) -> Records:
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
    return dataclasses.replace(records, inputs=inputs)
