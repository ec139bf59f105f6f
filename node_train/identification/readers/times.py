"""A table's time column: numbers, or dates in a form that can be read only one way."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ...data import numbers
from ...data.table import Table, is_numeric

_DAY_AND_MONTH = re.compile(r"\d{1,2}([./-])\d{1,2}\1(\d{4}|\d{2})\b")
_SHORT_NAMED = re.compile(r"\d{1,2}([ /-])[A-Za-z]{3}\1\d{2}\b")
_ZONE = r"\d:\d\d.*(?:Z|UTC|[-+]\d\d:?(?:\d\d)?)$"
_NO_TIME = "the time is missing. Fill it in or delete the row."
# Of dates with a month's name: so many forms are guessed, and each is checked on so many rows.
_GUESSES, _CHECKED_ROWS = 6, 200


def with_joined_times(table: Table, columns: Sequence[str], name: str) -> Table:
    """With one more column, `name`, of the date and the time of day in `columns`."""
    for column in columns:
        table.refuse((table.cells[column] == "").to_numpy(), column, _NO_TIME)
    dates, clocks = (table.cells[column] for column in columns)
    # A workbook gives each date the time of midnight.
    joined = dates.str.removesuffix(" 00:00:00") + " " + clocks
    return dataclasses.replace(table, cells=table.cells | {name: joined})


def read_times(table: Table, name: str, time_format: str | None) -> np.ndarray:
    """Floats, or datetime64 in UTC."""
    cells = table.cells[name]
    if time_format == "number" or (time_format is None and _holds_numbers(cells, table.decimal)):
        times = table.numbers(name)
        table.refuse(np.isnan(times), name, _NO_TIME)
        if time_format is None and _could_be_dates(times):
            raise ValueError(
                f"{table.where(0, name)}: {times[0]:.0f} could be a date or a number. "
                "Set data.time_format=%Y%m%d or data.time_format=number."
            )
        return times
    table.refuse((cells == "").to_numpy(), name, _NO_TIME)
    formats = [time_format] if time_format else _formats(cells.iloc[0])
    # A form that fails early need not be tried on a million rows.
    formats = [f for f in formats if _dates(cells.iloc[:50], f).notna().all()] or formats
    readings = {form: _dates(cells, form) for form in formats}
    best = min(readings, key=lambda form: readings[form].isna().sum())
    dates = readings[best]
    like = f"in the form {best}" if dates.notna().any() or time_format else "or a number"
    table.refuse(
        dates.isna().to_numpy(),
        name,
        f"{{cell}} is not a date {like}. Correct it, or give the form in strftime codes, such as "
        "data.time_format=%d/%m/%Y or data.time_format=%H:%M:%S.",
    )
    for form, other in readings.items():
        if other.notna().all():
            table.refuse(
                (other != dates).to_numpy(),
                name,
                "the order of day, month and year in {cell} is ambiguous. "
                f"Set \"data.time_format='{best}'\" or \"data.time_format='{form}'\".",
            )
    if best in ("ISO8601", "mixed") and _may_have_zones(cells):
        zoned = cells.str.contains(_ZONE).to_numpy(bool)
        table.refuse(
            zoned != zoned[0], name, "some times have a zone and some do not. Give all or none one."
        )
    return dates.dt.tz_localize(None).to_numpy()


def _holds_numbers(cells: pd.Series, decimal: str) -> bool:
    # By majority, so that a slip in the first row is reported as the slip that it is.
    return is_numeric(cells) or bool(numbers.parse(cells.iloc[:50], decimal)[1].mean() <= 0.5)


def _may_have_zones(cells: pd.Series) -> bool:
    # One search of the whole column, which is many times faster than one for each cell.
    return bool(re.search(r":\d\d[\d.]* ?[-+ZU]", "\n".join(cells.tolist())))


def _could_be_dates(times: np.ndarray) -> bool:
    if not ((times >= 1900_01_01) & (times <= 2100_12_31) & (times % 1 == 0)).all():
        return False
    return bool(_dates(pd.Series(np.unique(times).astype(int).astype(str)), "%Y%m%d").notna().all())


def _formats(first: str) -> list[str]:
    """Every form that the first cell could be in."""
    if match := _DAY_AND_MONTH.match(first):
        mark, year = match[1], "%Y" if len(match[2]) == 4 else "%y"
        orders = [("%d", "%m", year), ("%m", "%d", year)] + [(year, "%m", "%d")] * (year == "%y")
        return [mark.join(order) + _clock(first[match.end() :]) for order in orders]
    if match := _SHORT_NAMED.match(first):
        return [match[1].join(("%d", "%b", "%y")) + _clock(first[match.end() :])]
    # A month's name and a full year leave no doubt, however the rest is laid out.
    if re.search("[A-Za-z]{3}", first) and re.search(r"\d{4}", first):
        return ["mixed"]
    return ["ISO8601"]


def _clock(text: str) -> str:
    """The form of what follows a date."""
    clock = text.upper()
    clock = re.sub(r"\d+:\d+", "%I:%M" if clock.endswith("M") else "%H:%M", clock, count=1)
    for pattern, code in (r"(?<=%M):\d+", ":%S"), (r"(?<=%S.)\d+", "%f"), ("[AP]M$", "%p"):
        clock = re.sub(pattern, code, clock)
    return clock


def _dates(cells: pd.Series, form: str) -> pd.Series:
    return _named_dates(cells) if form == "mixed" else _parsed(cells, form)


def _named_dates(cells: pd.Series) -> pd.Series:
    """The loose reading is slow, so it only checks guessed forms, and takes what they leave."""
    found = []
    while len(cells) > _CHECKED_ROWS and len(found) < _GUESSES:
        loose = _parsed(cells.iloc[:: len(cells) // _CHECKED_ROWS], "mixed").dropna()
        if loose.empty or not (form := guess_datetime_format(cells.loc[loose.index[0]])):
            break
        dates = _parsed(cells, form).dropna()
        checked = loose.index.intersection(dates.index)
        if checked.empty or (dates.loc[checked] != loose.loc[checked]).any():
            break
        found.append(dates)
        cells = cells.drop(dates.index)
    if len(cells):
        found.append(_parsed(cells, "mixed"))
    return pd.Series(pd.concat(found)).sort_index()


def _parsed(cells: pd.Series, form: str) -> pd.Series:
    # pandas reads "now" and "today" as dates, and the loose form fills in a missing year.
    if form == "mixed":
        cells = cells.where(cells.str.contains(r"\d{4}") & cells.str.contains("[A-Za-z]{3}"))
    cells = cells.mask(cells.isin(("now", "today")))
    try:
        return pd.to_datetime(cells, format=form, errors="coerce", utc=True, cache=False)
    except (ValueError, re.error) as error:
        raise ValueError(
            f"Dates cannot be read as {form!r}: {error}. Set data.time_format."
        ) from None
