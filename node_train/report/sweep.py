"""A sweep's rows: their CSV file, their table, and the budget that they recommend."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..runs.folder import FORMAT_VERSION, write_atomically
from ..units import format_bytes
from .cells import as_text

_NEAR_BEST = 1.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One budget, checkpoint count or baseline. What was not measured is None."""

    label: str
    model: str
    kind: str
    budget_bytes: int | None = None
    fits: bool | None = None
    strategy: str | None = None
    checkpoints: int | None = None
    splits: int | None = None
    predicted_bytes: int | None = None
    peak_bytes: int | None = None
    median_step_s: float | None = None
    step_s_p25: float | None = None
    step_s_p75: float | None = None
    forward_s: float | None = None
    recomputation_derived: float | None = None
    loss: float | None = None
    same_plan_as: str | None = None
    reason: str | None = None
    run: str | None = None
    planning_peak_bytes: int | None = None


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, bool):
            return str(value).lower()
        return as_text(value) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*(field.name for field in dataclasses.fields(Row)), "version"])
    writer.writerows([*map(cell, dataclasses.astuple(row)), FORMAT_VERSION] for row in rows)
    write_atomically(path, text.getvalue().encode())


def table(rows: Sequence[Row]) -> list[list[str]]:
    """For people to read. The first line is the header, and the last column is free text."""

    def line(row: Row) -> list[str]:
        plan = f"{row.strategy} {row.checkpoints}" if row.strategy else ""
        plan += f", {row.splits} splits" if (row.splits or 1) > 1 else ""
        time = f"{row.median_step_s * 1e3:.4g}" if row.median_step_s else ""
        if row.step_s_p25 and row.step_s_p75:
            time += f" ({row.step_s_p25 * 1e3:.4g} to {row.step_s_p75 * 1e3:.4g})"
        sizes = [
            format_bytes(size) if size else "" for size in (row.predicted_bytes, row.peak_bytes)
        ]
        loss = "" if row.loss is None else f"{row.loss:.5g}"
        note = row.reason or (f"same plan as {row.same_plan_as}" if row.same_plan_as else "")
        return [row.model, row.label, plan, *sizes, time, loss, note]

    header = ["Model", "Row", "Plan", "Predicted", "Peak", "Step ms (quartiles)", "Loss", "Note"]
    return [header, *map(line, rows)]


def recommendations(rows: Sequence[Row]) -> list[str]:
    models = dict.fromkeys(row.model for row in rows)
    return [
        (f"{model}: " if len(models) > 1 else "")
        + _recommend([row for row in rows if row.model == model and row.median_step_s])
        for model in models
    ]


def _recommend(timed: Sequence[Any]) -> str:
    budgets = sorted((row for row in timed if row.kind == "budget"), key=lambda r: r.budget_bytes)
    counts = sorted((row for row in timed if row.kind == "count"), key=lambda r: r.checkpoints)
    if not (choices := budgets or counts):
        return "No budget could be timed, so there is nothing to recommend."
    best_s = min(row.median_step_s for row in choices)
    choice = next(row for row in choices if row.median_step_s <= _NEAR_BEST * best_s)
    what = f"budget={choice.label}" if budgets else choice.label
    text = f"Recommended: {what}, the smallest within 5% of the best time."
    for row in timed:
        if row.kind == "baseline":
            text += (
                f" That is {row.median_step_s / choice.median_step_s:.2f}x diffrax's default speed."
            )
    if choice is choices[0] and len(choices) > 1:
        text += " More memory buys nothing."
    return text
