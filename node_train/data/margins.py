"""Lines of a table that hold no data: units, repeated headers, totals and the end of a log."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..waiting import say
from .header import Header, split

_NUMBER = r"[-+\u2212]?[\d.,' ]*\d[.,]?(e[-+]?\d*)?|[-+]?inf(inity)?|true|false|#.+"
_DATE = r"\d{1,4}(?P<mark>[-/. ])\w+(?P=mark)\d+|([a-z]{3,9},? ){1,2}\d+,? \d{4}|\d+:\d\d"
_DATA = re.compile(rf"{_NUMBER}|({_DATE})[-+\d:.,tz ]*([ap]m|utc)?")
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?")
# At either end of the data.
_MOST_LINES = 3
# A last line is judged by so many above it, if there are enough of them.
_COMPARED_LINES, _FEWEST_COMPARED = 50, 10


def without_margins(
    path: Path,
    header: Header,
    above: Sequence[str],
    body: bytes,
    numeric: Sequence[int],
    missing: Collection[str],
) -> bytes:
    """`body` with those lines blanked.

    `above` are the lines down to the header, and `numeric` the columns that should hold numbers.
    """
    blank = b' \t\n"' + header.separator.encode()

    def cells(line: bytes) -> list[str]:
        return [
            cell.lower() for cell in split(line[:10_000].decode(errors="ignore"), header.separator)
        ]

    def has_text(row: list[str]) -> bool:
        return any(row[i] not in missing for i in numeric if i < len(row))

    def line_at(inside: int) -> slice:
        end = body.find(b"\n", inside)
        return slice(body.rfind(b"\n", 0, inside) + 1, end if end >= 0 else len(body))

    def notice(inside: int, kind: str) -> None:
        row = header.row + body.count(b"\n", 0, inside) + 1
        say(f"{path}, row {row} is skipped, as it {kind}.")

    def without(line: slice, kind: str) -> bytes:
        notice(line.start, kind)
        return body[: line.start] + body[line.stop :]

    if _is_cut_off([cells(line) for line in body.rsplit(b"\n", _COMPARED_LINES + 1)[1:]]):
        body = without(line_at(len(body)), "seems to be cut off. If it is whole, end the line")

    headings = [line.encode() for line in above]
    for _ in range(_MOST_LINES):
        line = line_at(len(body) - len(body.lstrip(blank)))
        first = cells(body[line])
        # The unit of a pure number is 1, which is told from a value by the text that leads it.
        if first[:1] != ["1"] and 0 in numeric and has_text(first[:1]):
            first = ["" if cell == "1" else cell for cell in first]
        if not has_text(first) or any(map(_DATA.fullmatch, first)):
            break
        headings.append(body[line])
        body = without(line, "holds units and no numbers")

    # A logger writes its headings again when it restarts, and so does joining files.
    worded = [(x, row) for x in headings if (row := cells(x)) and not _DATA.fullmatch(row[0])]
    texts = [line for line, row in worded if has_text(row) or len(row) == 1 < len(header.names)]
    repeated = re.compile(rb"\n(?:\xef\xbb\xbf)?(?:%b)(?=\n|\Z)" % b"|".join(map(re.escape, texts)))
    if texts and (found := repeated.search(body)):
        notice(found.end(), "repeats a heading, and so is any later one like it")
        body = repeated.sub(b"\n", body)

    for _ in range(_MOST_LINES):
        line = line_at(max(len(body.rstrip(blank)) - 1, 0))
        last, earlier = cells(body[line]), body[: line.start].rstrip(blank)
        # A series may be called Total or End, but then it has more than one row.
        if not earlier or cells(earlier.rpartition(b"\n")[2])[:1] == last[:1]:
            break
        is_remark = len(header.names) > 1 and (len(last) == 1 or has_text(last))
        if any(map(_SUMMARY.fullmatch, last[:1])):
            body = without(line, "holds totals")
        elif is_remark and last[0] not in missing and not any(map(_DATA.fullmatch, last)):
            body = without(line, "holds text and no numbers")
        else:
            break
    return body


def _is_cut_off(lines: list[list[str]]) -> bool:
    """Whether the last line, which has no line break, is shorter than each of those above it."""
    earlier = [line for line in lines[:-1] if line]
    if (
        len(earlier) < _FEWEST_COMPARED
        or not (last := lines[-1])
        or not re.search(r"\d", "".join(last))
    ):
        return False
    if len(last) < min(map(len, earlier)):
        return True
    column = [line[len(last) - 1] for line in earlier if len(line) == len(last)]
    if len(column) < len(earlier) or not all(map(_DATA.fullmatch, column)):
        return False
    # The digits before a decimal mark come and go with the value's size.
    before = r"^[^.,]*" if all(re.search("[.,]", cell) for cell in column) else r"^[-+]"
    lengths = [len(re.sub(before, "", cell)) for cell in (*column, last[-1])]
    return lengths[-1] < min(lengths[:-1])
