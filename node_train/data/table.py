"""Tables as people save them."""

import csv
import dataclasses
import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from . import files, numbers
from .header import (
    COMMENT,
    NAME_THEM,
    SEARCHED_LINES,
    Header,
    find_header,
    given_header,
    position,
    split,
)
from .margins import without_margins
from .text import read_text

# Short rows are filled up to the header's width, so the file's size alone does not bound memory.
MAX_CELLS = 200_000_000
# The text is held in several forms at once.
_LEAST_COPIES = 4


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user says about a file. Each is the `data` key of that name."""

    encoding: str | None = None
    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    sheet: str | None = None


def read_table(
    path: str | Path, columns: Sequence[str] | None = None, *, decimal: str | None = None
) -> tuple[tuple[str, ...], Float[np.ndarray, "rows columns"]]:
    """The names and values of a table's columns (by default all), none of which may have gaps."""
    table = open_table(path, column_names(columns), decimal=decimal)
    names = tuple(table.cells)
    values = [table.numbers(name) for name in names]
    for name, column in zip(names, values, strict=True):
        table.refuse(np.isnan(column), name, "the value is missing. Fill it in or delete the row.")
    return names, np.stack(values, axis=1)


def column_names(names: object) -> tuple[str, ...]:
    """Names from a config, which may give one without brackets, or a number for a name."""
    if names is None:
        return ()
    if isinstance(names, str) or not isinstance(names, Sequence):
        return (str(names),)
    return tuple(map(str, names))


@dataclasses.dataclass(frozen=True)
class Table:
    """Chosen columns of a file, without its blank rows and comments."""

    path: Path
    header: Header
    decimal: str
    cells: dict[str, pd.Series]  # of numbers, or of stripped strings
    rows: Int[np.ndarray, " rows"]  # as an editor counts them
    # Blank rows between others that a row of missing values would look the same as.
    hollow_rows: Int[np.ndarray, " hollow"]

    def where(self, index: int, name: str) -> str:
        return f"{self.path}, row {self.rows[index]}, column {name!r}"

    def refuse(self, bad: Bool[np.ndarray, " rows"], name: str, problem: str) -> None:
        """Raises for the first bad cell, if any. `{cell}` in `problem` stands for its content."""
        if bad.any():
            index = int(bad.argmax())
            cell = repr(str(self.cells[name].iloc[index])[:60])
            raise ValueError(f"{self.where(index, name)}: {problem.replace('{cell}', cell)}")

    def numbers(self, name: str) -> Float[np.ndarray, " rows"]:
        """A column's values, with NaN for missing ones."""
        cells = self.cells[name]
        if is_numeric(cells):
            values = cells.to_numpy(float)
        else:
            values, bad = numbers.parse(cells, self.decimal)
            problem = "{cell} is not a number. Correct it, or leave it empty if it is missing."
            other = numbers.OTHER_MARK[self.decimal]
            if bad.any() and numbers.shows_mark([cells.iloc[bad.argmax()]], other):
                problem = (
                    f"{{cell}} has the decimal mark {other!r}, but the file is read with "
                    f"{self.decimal!r}. Use one mark throughout, and name it: {_set(other)}."
                )
            self.refuse(bad, name, problem)
        self.refuse(np.isinf(values), name, "{cell} is not a finite number. Correct or remove it.")
        return values


def is_numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def open_table(
    path: str | Path,
    names: Sequence[str],
    *,
    text: Sequence[str] = (),
    decimal: str | None = None,
    dialect: Dialect = Dialect(),
) -> Table:
    """Reads the columns `names` (all, if there are none). Those also in `text` stay strings."""
    decimal = {"point": ".", "comma": ","}.get(str(decimal), decimal)
    if decimal not in (None, ".", ","):
        raise ValueError(f"data.decimal is {decimal!r}. It must be point or comma.")
    path = files.existing(path, files.MAX_TEXT_BYTES)
    with files.room_to_read(path, _LEAST_COPIES * path.stat().st_size):
        header, columns, above, body = _cut(path, names, text, dialect)
        numeric = [name for name in columns if name not in text]
        missing = {*numbers.MISSING, *map(str.lower, dialect.missing)}
        body = without_margins(path, header, above, body, [columns[x] for x in numeric], missing)
        usual = "," if header.separator == ";" else "."
        parse = functools.partial(_parse, path, header, columns, body, text, dialect.missing)
        table = parse(decimal or usual)
        if decimal is None and _has_other_mark(table, numeric):
            return parse(numbers.OTHER_MARK[usual])
        return table


def _cut(
    path: Path, names: Sequence[str], text: Sequence[str], dialect: Dialect
) -> tuple[Header, dict[str, int], list[str], bytes]:
    """The header, the columns' positions, the lines down to it, and the rest without comments."""
    content = read_text(path, dialect.encoding, dialect.sheet)
    lines = content.split("\n", SEARCHED_LINES)[:SEARCHED_LINES]
    try:
        if dialect.names:
            header = given_header(path, lines, dialect.names, names)
        else:
            header = find_header(path, lines, names)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table ({error}). Save it as CSV.") from None
    columns: dict[str, int] = {}
    for name in names or filter(None, header.names):
        if (index := position(path, header, name)) in columns.values():
            raise ValueError(f"{path}: column {name!r} is asked for twice. Name it only once.")
        columns[name] = index
    body = "\n" + "".join(content.split("\n", header.row)[header.row :])

    def blank(comment: re.Match[str]) -> str:
        cells = split(comment[0][1:1000], header.separator)
        first = next((name for name in text if columns[name] == 0), None)
        if first and len(cells) == len(header.names) > 1 and re.match(r"[#%]\w", cells[0]):
            row = header.row + body.count("\n", 0, comment.start()) + 1
            raise ValueError(
                f"{path}, row {row}, column {first!r}: {cells[0]!r} could be a value or the start "
                "of a comment. Put a value in double quotes, or a space after a comment's mark."
            )
        return "\n"

    rest = re.sub(rf"\n{COMMENT}.*", blank, body)[1:].encode()
    return header, columns, lines[: header.row], rest


def _parse(
    path: Path,
    header: Header,
    columns: dict[str, int],
    body: bytes,
    text: Sequence[str],
    missing: Sequence[str],
    decimal: str,
) -> Table:
    width = len(header.names)
    frame = _frame(path, header, body, [columns[name] for name in text], missing, decimal)
    filled = frame.notna().to_numpy()
    rows = np.arange(len(frame)) + header.row + 1
    used, hollow = np.array(filled.any(axis=1)), np.zeros(len(frame), bool)
    # A row of NA is a sample and a blank row is not, but pandas returns the same for both.
    if not used.all() and len(lines := body.splitlines()) == len(frame):
        for i in np.flatnonzero(~used):
            used[i] = bool(lines[i].strip(b' \t"' + header.separator.encode()))
            hollow[i] = width == 1 or header.separator.encode() in lines[i]
    if not used.any():
        raise ValueError(f"{path} has no rows of data below its header in row {header.row}.")
    if (long := filled[:, width:].any(axis=1)).any():
        raise _too_long(path, header, rows[long.argmax()])
    if header.separator == " " and (short := used & ~filled[:, width - 1]).any():
        raise ValueError(
            f"{path}, row {rows[short.argmax()]}: it has fewer than {width} cells, and spaces do "
            "not show which are missing. Write NA for each missing value."
        )
    hollow &= ~used & (rows > rows[used][0]) & (rows < rows[used][-1])
    cells = {}
    for name, index in columns.items():
        column = frame[index].loc[used]
        if header.separator == " " and missing and name not in text:
            # pandas is not told of them here, as a missing cell would look like a short row.
            marks = pd.Series(pd.to_numeric(pd.Series(missing), errors="coerce")).dropna()
            is_mark = pd.Series(pd.to_numeric(column, errors="coerce")).isin(marks)
            column = column.mask(is_mark | column.isin(missing))
        if not is_numeric(column):
            strings = column.to_numpy(object, na_value="")
            column = pd.Series([str(cell).strip() for cell in strings], dtype=object)
        cells[name] = column
    return Table(path, header, decimal, cells, rows[used], rows[hollow])


def _frame(
    path: Path, header: Header, body: bytes, text: Sequence[int], marks: Sequence[str], decimal: str
) -> pd.DataFrame:
    """One row for each row of the file, so that errors can name it."""
    # Room for trailing separators. pandas drops or shifts cells if the first rows are too long.
    separator = header.separator
    first = body.split(b"\n", SEARCHED_LINES)[:SEARCHED_LINES]
    width = len(header.names) + 1
    if separator == " ":
        width = max(width, *(len(line.split()) for line in first))
    else:
        width = max(width, *(line.count(separator.encode()) + 1 for line in first))
    if (cells := width * (body.count(b"\n") + 1)) > MAX_CELLS:
        raise ValueError(
            f"{path} has {cells:,} cells, over the limit of {MAX_CELLS:,}. "
            "Remove the rows and columns that are not needed."
        )
    # Other spellings of a missing value take the slower way through `numbers.parse`.
    numeric = set(range(len(header.names))) - set(text) if separator != " " else set()
    missing = {i: ["", "NA", "NaN", "nan", *marks] if i in numeric else [""] for i in range(width)}
    try:
        return pd.read_csv(
            io.BytesIO(body),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            names=range(width),
            dtype=dict.fromkeys(text, object),
            decimal=decimal,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=missing,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if "out of memory" in str(error):
            raise MemoryError from None
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise _too_long(path, header, header.row + int(line[1])) from None
        if line := re.search(r"string starting at row (\d+)", str(error)):
            raise ValueError(
                f"{path}, row {header.row + int(line[1]) + 1}: a double quote is never closed. "
                "Close or remove it."
            ) from None
        raise ValueError(f"{path} is not a table ({error}). Save it as CSV.") from None


def _has_other_mark(table: Table, names: Sequence[str]) -> bool:
    """Whether the decimal mark is not the one that usually goes with the file's separator."""
    other = numbers.OTHER_MARK[table.decimal]
    parsed = [table.cells[name] for name in names if is_numeric(table.cells[name])]
    unparsed = {name: table.cells[name] for name in names if not is_numeric(table.cells[name])}
    if not unparsed or any((np.modf(cells.to_numpy(float))[0] ** 2 > 0).any() for cells in parsed):
        return False
    if any(numbers.shows_mark(cells, table.decimal) for cells in unparsed.values()):
        return False
    if any(numbers.shows_mark(cells, other) for cells in unparsed.values()):
        return True
    for name, cells in unparsed.items():
        table.refuse(
            cells.str.fullmatch(numbers.grouped_by(other)).to_numpy(bool),
            name,
            f"the {other!r} in {{cell}} could mark decimals or thousands. "
            f"Set {_set(other)} for decimals, or {_set(table.decimal)} for thousands.",
        )
    return False


def _set(mark: str) -> str:
    return f"data.decimal={'point' if mark == '.' else 'comma'}"


def _too_long(path: Path, header: Header, row: int) -> ValueError:
    width = len(header.names)
    return ValueError(
        f"{path}, row {row}, column {width + 1}: the row has more cells than the {width} names in "
        f"row {header.row}. Put quotes around cells that contain {header.separator!r}, or "
        f"{NAME_THEM}."
    )
