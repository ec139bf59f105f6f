"""Finds a table's header line and separator among titles and comments."""

import csv
import difflib
import re
import statistics
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..waiting import say

SEARCHED_LINES = 500
# The comma follows the separators that decimal commas go with. A space stands for any run of them.
SEPARATORS = ("\t", ";", ",", "|", " ")
# A spreadsheet's #N/A or #DIV/0! is a cell, not the start of a comment.
COMMENT = r"[ ]*(?:%|#(?!N/A|[A-Z/0]+[!?]))"
NAME_THEM = "name every column in order with 'data.names=[A,B,C]'"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


class Header(NamedTuple):
    row: int  # counted from 1, as an editor shows it
    separator: str
    names: list[str]


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    if separator == " ":
        line = line.replace("\t", " ").strip()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(path: Path, lines: Sequence[str], wanted: Sequence[str]) -> Header:
    """The first line with all the wanted names, or else the line that comes closest."""
    plain, comments = _plain_and_comments(lines)
    # A column's own name may start as a comment does, such as %RH.
    marked = [(row, lines[row - 1]) for row, _ in comments]
    keys = {_key(name) for name in wanted}
    best, most = None, 0
    for row, line in (*plain, *comments, *marked) if keys else ():
        for separator in SEPARATORS:
            # Any title that mentions the names would pass for a header split at its spaces.
            if separator == " " and _separator(plain) != " ":
                continue
            names = split(line, separator)
            found = len(keys.intersection(map(_key, names)))
            if found > most:
                best, most = Header(row, separator, names), found
        if best and most == len(keys):
            break
    return best or _by_shape(path, plain, comments)


def given_header(
    path: Path, lines: Sequence[str], names: Sequence[str], wanted: Sequence[str]
) -> Header:
    """A header of the user's `names`, unless the file has a whole one with the `wanted` names."""
    plain, comments = _plain_and_comments(lines)
    separator = _separator(plain)
    rows = [(row, split(line, separator)) for row, line in plain]
    # Empty cells at the end of a row do not show, but spaces cannot leave any empty.
    least = len(names) if separator == " " else len(names) // 2 + 1
    data = [(n, x) for n, x in rows if len(x) >= least and any(map(_NUMBER.fullmatch, x))]
    if not data:
        raise ValueError(
            f"{path} has no row of numbers for the {len(names)} columns of data.names."
        )
    start, width = data[0][0], statistics.median_high(len(cells) for _, cells in data)
    given = {_key(name): index for index, name in enumerate(names)}
    for row, cells in (*rows, *((row, split(line, separator)) for row, line in comments)):
        own = [_key(cell) for cell in cells]
        moved = [cells[i] for i, key in enumerate(own) if given.get(key, i) != i]
        if row >= start or len(cells) < width:
            continue
        if wanted and all(own.count(_key(name)) == 1 for name in wanted):
            if own != list(given):
                say(f"{path}, row {row}: this header is used in place of data.names.")
            return Header(start - 1, separator, cells)
        if moved and len(cells) == width:
            raise ValueError(
                f"{path}, row {row}: the header has {moved[0]!r} in another column than "
                f"data.names={list(names)}. Give the names in this file's order, or delete the "
                "header if it is wrong."
            )
    return Header(start - 1, separator, list(names))


def _plain_and_comments(lines: Sequence[str]) -> tuple[list[tuple[int, str]], ...]:
    """Numbered lines. numpy.savetxt writes its header as the last comment, so that comes first."""
    plain, comments = [], []
    for row, line in enumerate(lines, 1):
        if re.match(COMMENT, line):
            comments.append((row, line.lstrip(" #%")))
        else:
            plain.append((row, line))
    return plain, comments[::-1]


def _separator(plain: Sequence[tuple[int, str]]) -> str:
    """The first separator that splits most of the last lines, which are data."""
    sample = [line for _, line in plain if line.strip(" \t;,")][-20:]
    for separator in SEPARATORS:
        if 2 * sum(len(split(line, separator)) > 1 for line in sample) > len(sample):
            return separator
    return ","


def _by_shape(
    path: Path, plain: Sequence[tuple[int, str]], comments: Sequence[tuple[int, str]]
) -> Header:
    separator = _separator(plain)
    rows = [(row, cells) for row, line in plain if (cells := split(line, separator))]
    if not rows:
        raise ValueError(f"{path} is empty. It needs a line of column names and rows of numbers.")
    width = statistics.median_high(len(cells) for _, cells in rows[-20:])
    for row, cells in rows:
        numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
        if len(cells) < width:
            continue
        # pandas names the columns of a plain array 0, 1, 2, ...
        counted = [cell for cell in cells if cell] == [str(n) for n in range(sum(numbers))]
        if not any(numbers) or (counted and width > 1):
            return Header(row, separator, cells)
        if all(numbers):
            above = next((line for n, line in comments if n == row - 1), "")
            if len(names := split(above, separator)) == width:
                return Header(row - 1, separator, names)
            break
    raise ValueError(
        f"{path}, row {rows[0][0]}: no line names each of the {width} columns. "
        f"Add a line of column names above the numbers, or {NAME_THEM}."
    )


def position(path: Path, header: Header, name: str) -> int:
    """Where a column is. Case and spaces count only where they tell two columns apart."""
    found = [i for i, cell in enumerate(header.names) if cell == name]
    found = found or [i for i, cell in enumerate(header.names) if _key(cell) == _key(name)]
    where = f"{path}, row {header.row}"
    if len(found) > 1:
        raise ValueError(
            f"{where}: columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. "
            "Rename one of them."
        )
    if not found:
        close = difflib.get_close_matches(name, header.names, n=1)
        listed = ", ".join(map(repr, header.names[:30])) + ", ..." * (len(header.names) > 30)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        hint += f" If that header is wrong, {NAME_THEM}."
        raise ValueError(f"{where}: there is no column {name!r}. The columns are {listed}.{hint}")
    return found[0]


def _key(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
