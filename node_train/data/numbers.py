"""Numbers in the cells that pandas left as text."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

MISSING = ("", ".", "na", "n/a", "nan", "null", "none", "#n/a", "<na>")
OTHER_MARK = {".": ",", ",": "."}
_GROUPING = " '\u2019\u00a0\u202f"


def shows_mark(cells: Iterable[str], mark: str) -> bool:
    """Whether a cell has `mark` where it can only be the decimal mark: 1,5 but not 1,500."""
    own, other = re.escape(mark), re.escape(OTHER_MARK[mark])
    decimal = re.compile(rf"[-+\u2212]?[\d{other}{_GROUPING}]*{own}\d+([eE][-+]?\d+)?")
    grouped = re.compile(grouped_by(mark))
    return any(mark in c and decimal.fullmatch(c) and not grouped.fullmatch(c) for c in cells)


def grouped_by(marks: str) -> str:
    """A pattern for whole numbers with one of `marks` between their thousands."""
    return rf"[-+\u2212]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+"


def parse(
    cells: pd.Series, mark: str
) -> tuple[Float[np.ndarray, " rows"], Bool[np.ndarray, " rows"]]:
    """The numbers, with NaN for missing ones, and which cells are neither."""
    # Flags, gaps and coarse readings repeat, and the work below is per distinct cell.
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct, dtype=object).str.lower()
    missing = text.isin(MISSING)
    if text[~missing].isin(("true", "false")).all():
        text = text.replace({"true": "1", "false": "0"})
    values = _floats(text, mark)
    rest = np.isnan(values) & ~missing.to_numpy()
    if rest.any():
        groups = OTHER_MARK[mark] + _GROUPING
        odd = text.loc[rest].str.replace("\u2212", "-")
        grouped = odd.str.fullmatch(rf"{grouped_by(groups)}(?:[{mark}]\d*)?")
        values[rest] = _floats(odd.mask(grouped, odd.replace(f"[{groups}]", "", regex=True)), mark)
    return values[codes], (np.isnan(values) & ~missing.to_numpy())[codes]


def _floats(text: pd.Series, mark: str) -> Float[np.ndarray, " rows"]:
    if mark == ",":
        text = text.str.translate({ord(","): ".", ord("."): ","})
    return np.array(pd.to_numeric(text, errors="coerce"), dtype=float)
