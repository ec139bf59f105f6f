"""Measured series in memory, and the keys that say where they are in a file."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from ...data.table import Dialect, column_names


@dataclasses.dataclass(frozen=True)
class Source:
    """The `data` keys of a config."""

    path: str
    observed: tuple[str, ...]
    time: str | tuple[str, str] | None = None  # a pair is a date and a time of day
    dt: float | None = None
    inputs: tuple[str, ...] = ()
    id: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    doses: tuple[str, ...] = ()
    encoding: str | None = None
    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    sheet: str | None = None

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(keys) - set(known)):
            raise ValueError(f"There is no key data.{unknown[0]}. There are: {', '.join(known)}.")
        given = {key: value for key, value in keys.items() if value is not None}
        if "path" not in given:
            raise ValueError("Name the file to read: data.path=FILE.")
        values: dict[str, Any] = {k: v if k == "dt" else str(v) for k, v in given.items()}
        lists = ("observed", "inputs", "doses", "names", "missing")
        values |= {key: column_names(given.get(key)) for key in lists}
        if times := column_names(given.get("time")):
            values["time"] = times if len(times) > 1 else "".join(times)
        return cls(**values)

    def __post_init__(self) -> None:
        if not self.observed:
            raise ValueError("Name the measured columns to fit: 'data.observed=[A,B]'.")
        if (self.time is None) == (self.dt is None):
            raise ValueError(
                "Give exactly one of data.time=COLUMN and, for evenly spaced rows without a time "
                "column, data.dt=SPACING. Set the other to null."
            )
        if len(self.time_columns) > 2:
            raise ValueError("data.time names one column, or two: 'data.time=[DATE,TIME]'.")
        if self.dt is not None and not (
            isinstance(self.dt, int | float) and 0 < self.dt < math.inf
        ):
            raise ValueError(f"data.dt is {self.dt!r}. It must be a number above zero.")
        if twice := [name for name in self.columns if self.columns.count(name) > 1]:
            raise ValueError(f"Column {twice[0]!r} is named twice in the data keys. Keep one.")

    @property
    def columns(self) -> tuple[str, ...]:
        named = (self.id, *self.time_columns, *self.observed, *self.inputs, *self.doses)
        return tuple(name for name in named if name is not None)

    @property
    def time_columns(self) -> tuple[str, ...]:
        return column_names(self.time)

    @property
    def time_name(self) -> str:
        return " ".join(self.time_columns) or "time"

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.encoding, self.names, self.missing, self.sheet)

    def to_store(self) -> dict[str, Any]:
        """The keys that a model keeps. The seldom used ones count only if they are set."""
        keys, seldom = dataclasses.asdict(self), ("doses", *dataclasses.asdict(self.dialect))
        return {k: v for k, v in keys.items() if k != "path" and (v or k not in seldom)}


@dataclasses.dataclass(frozen=True)
class SeriesData:
    """Series end to end, each in order of time. NaN marks a missing value."""

    ids: tuple[str, ...]
    bounds: Int[np.ndarray, " series+1"]  # series i is rows bounds[i]:bounds[i + 1]
    times: Float[np.ndarray, " rows"]  # dates are days since 1970, in UTC
    observed: Float[np.ndarray, "rows observed"]
    inputs: Float[np.ndarray, "rows inputs"]
    observed_names: tuple[str, ...]
    input_names: tuple[str, ...]
    dates: np.ndarray | None = None  # `times` as datetime64, if the file had dates
    # The amounts given just before each row's observation, and just after it.
    doses: Float[np.ndarray, "rows 2 doses"] | None = None
    places: Int[np.ndarray, " rows"] | None = None  # among the file's rows of data, from 0
    # Which inputs were blank in the file, once they have been filled in.
    was_blank: Bool[np.ndarray, "rows inputs"] | None = None

    @property
    def dated(self) -> bool:
        return self.dates is not None

    @property
    def lengths(self) -> Int[np.ndarray, " series"]:
        return np.diff(self.bounds)

    @functools.cached_property
    def series(self) -> Int[np.ndarray, " rows"]:
        """Which series each row belongs to."""
        return np.repeat(np.arange(len(self.ids)), self.lengths)

    @property
    def offsets(self) -> Int[np.ndarray, " rows"]:
        """Each row's place in its series."""
        return np.arange(len(self.times)) - self.bounds[self.series]

    def stretches(self, keep: np.ndarray) -> Self:
        """The rows where `keep` is true. Each unbroken stretch of them is a series of its own."""
        begins = (keep & ((self.offsets == 0) | ~np.roll(keep, 1)))[keep]
        return dataclasses.replace(
            self.select(keep),
            ids=tuple(self.ids[index] for index in self.series[keep][begins]),
            bounds=np.append(np.flatnonzero(begins), len(begins)),
        )

    def select(self, keep: np.ndarray) -> Self:
        """The rows where `keep` is true, without the series that are left empty."""
        lengths = np.bincount(self.series[keep], minlength=len(self.ids))
        return dataclasses.replace(
            self,
            ids=tuple(name for name, length in zip(self.ids, lengths, strict=True) if length),
            bounds=np.append(0, np.cumsum(lengths[lengths > 0])),
            times=self.times[keep],
            observed=self.observed[keep],
            inputs=self.inputs[keep],
            dates=None if self.dates is None else self.dates[keep],
            doses=None if self.doses is None else self.doses[keep],
            places=None if self.places is None else self.places[keep],
            was_blank=None if self.was_blank is None else self.was_blank[keep],
        )
