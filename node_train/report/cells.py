"""Text on its way into a CSV file."""

import re


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    runs = cell.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+][\d.]+", cell)
    return f"'{cell}" if runs else cell
