"""Rows at the edges of a table that hold no data: its units and its totals."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from .header import Header, split

_DATA = re.compile(r".*\d\d.*|[-+]?[\d.,]+([eE][-+]?\d)?|[-+]?inf(inity)?|true|false|#.+")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?")


def without_margins(
    path: Path, header: Header, body: bytes, numeric: Sequence[int], missing: Collection[str]
) -> bytes:
    """`body` with those rows blanked. `numeric` are the columns that should hold numbers."""
    blank = b' \t\n"' + header.separator.encode()

    def cells(line: bytes) -> list[str]:
        return [
            cell.lower() for cell in split(line[:10_000].decode(errors="ignore"), header.separator)
        ]

    def without_line(inside: int, kind: str) -> bytes:
        start, end = body.rfind(b"\n", 0, inside) + 1, body.find(b"\n", inside)
        row = header.row + body.count(b"\n", 0, start) + 1
        logging.getLogger(__name__).warning(
            "%s, row %d is skipped, as it holds %s.", path, row, kind
        )
        return body[:start] + (body[end:] if end >= 0 else b"")

    inside = len(body) - len(body.lstrip(blank))
    first = cells(body[body.rfind(b"\n", 0, inside) + 1 :].partition(b"\n")[0])
    has_text = any(first[i] not in missing for i in numeric if i < len(first))
    if has_text and not any(map(_DATA.fullmatch, first)):
        body = without_line(inside, "units and no numbers")

    trimmed = body.rstrip(blank)
    # A series may be called Total, but then it has more than one row.
    ends = [cells(line)[:1] for line in trimmed.rsplit(b"\n", 2)[-2:]]
    if len(ends) == 2 and ends[0] != ends[1] and any(map(_SUMMARY.fullmatch, ends[1])):
        body = without_line(len(trimmed) - 1, "totals")
    return body
