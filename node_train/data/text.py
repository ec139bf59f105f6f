"""The text of a table. Workbooks and Parquet files become CSV, and are then read like any other."""

import codecs
from pathlib import Path

import pandas as pd

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_text(path: Path, encoding: str | None, sheet: str | None) -> str:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _from_workbook(path, sheet)
    if suffix == ".parquet":
        return _from_parquet(path)
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"data.encoding is {encoding!r}. Try cp1252, latin-1 or utf-16.") from None
    try:
        content = path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise _not_text(path, before.count(b"\n") + 1, encoding) from None
    # pandas would end the cell there without a word.
    if (null := content.find("\0")) >= 0:
        raise _not_text(path, content.count("\n", 0, null) + 1, encoding)
    return content


def _from_workbook(path: Path, sheet: str | None) -> str:
    from python_calamine import CalamineError

    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            sheets = book.sheet_names
            if (sheet is None and len(sheets) > 1) or sheet not in (None, *sheets):
                raise ValueError(f"{path} has the sheets {sheets}. Name one: data.sheet=NAME.")
            frame = pd.read_excel(book, sheet or 0, header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise ValueError(f"{path} is not a readable workbook ({error}). Save it again.") from None
    # A cell of several lines would put the rows out of step with the sheet's.
    frame = frame.map(lambda cell: " ".join(str(cell).splitlines()))
    return frame.to_csv(index=False, header=False, lineterminator="\n")


def _from_parquet(path: Path) -> str:
    try:
        frame = pd.read_parquet(path)
    except ImportError:
        raise ValueError(f'Reading {path} needs: pip install ".[parquet]"') from None
    except ValueError as error:
        raise ValueError(f"{path} is not a readable Parquet file ({error}).") from None
    return frame.to_csv(index=any(frame.index.names), na_rep="NA", lineterminator="\n")


def _not_text(path: Path, row: int, encoding: str | None) -> ValueError:
    return ValueError(
        f"{path}, row {row}: this is not {encoding or 'UTF-8'} text. Name its encoding, such as "
        "data.encoding=cp1252 or data.encoding=utf-16, or save the file as CSV UTF-8."
    )
