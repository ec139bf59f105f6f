"""A sweep's rows: their CSV file, their table, and the budget that they recommend."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..runs.folder import FORMAT_VERSION, write_atomically
from ..units import format_bytes
from .cells import as_text

_NEAR_BEST = 1.05
# Beyond the peak of a short run, for validation, snapshots and longer solves.
_HOST_HEADROOM = 1.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One budget, checkpoint count, batch size or baseline. What was not measured is None."""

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
    warmup_peak_bytes: int | None = None
    needed_bytes: int | None = None
    host_peak_bytes: int | None = None
    batch_size: int | None = None
    samples_per_s: float | None = None

    @property
    def step_peak_bytes(self) -> int | None:
        """The peak that is predicted, which leaves out what malloc keeps between steps."""
        return self.warmup_peak_bytes or self.peak_bytes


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
            format_bytes(size) if size else ""
            for size in (row.predicted_bytes, row.step_peak_bytes)
        ]
        loss = "" if row.loss is None else f"{row.loss:.5g}"
        rate = f"{row.samples_per_s:,.0f}" if row.samples_per_s else ""
        note = row.reason or (f"same plan as {row.same_plan_as}" if row.same_plan_as else "")
        # A refusal goes on to list arrays, which a cell has no room for.
        return [row.model, row.label, plan, *sizes, time, rate, loss, note.partition("\n")[0]]

    header = ["Model", "Row", "Plan", "Predicted", "Peak", "Step ms (quartiles)"]
    header += ["Samples/s", "Loss", "Note"]
    return [header, *map(line, rows)]


def recommendations(rows: Sequence[Row]) -> list[str]:
    models, found = dict.fromkeys(row.model for row in rows), []
    for model in models:
        timed = [row for row in rows if row.model == model and row.median_step_s]
        texts = [*_on_budgets(timed), *_on_batches(timed)]
        texts = texts or ["No budget could be timed, so there is nothing to recommend."]
        found += [f"{model}: {text}" if len(models) > 1 else text for text in texts]
    return found


def _on_budgets(timed: Sequence[Any]) -> Iterator[str]:
    budgets = sorted((row for row in timed if row.kind == "budget"), key=lambda r: r.budget_bytes)
    counts = sorted((row for row in timed if row.kind == "count"), key=lambda r: r.checkpoints)
    if not (choices := budgets or counts):
        return
    best_s = min(row.median_step_s for row in choices)
    choice = next(row for row in choices if row.median_step_s <= _NEAR_BEST * best_s)
    what = f"budget={choice.label}" if budgets else choice.label
    text = f"Recommended: {what}, the smallest within 5% of the best time."
    for row in timed:
        if row.kind == "baseline":
            speed = row.median_step_s / choice.median_step_s
            text += f" That is {speed:.2f}x diffrax's default speed."
    if choice is choices[0] and len(choices) > 1:
        text += " More memory buys nothing."
    if choice.needed_bytes:
        text += (
            f" The least budget that holds its plan is {math.ceil(choice.needed_bytes / 2**20)}MiB."
        )
    yield text + _on_the_host(choice)


def _on_batches(timed: Sequence[Any]) -> Iterator[str]:
    if rows := [row for row in timed if row.kind == "batch"]:
        best = max(rows, key=lambda row: row.samples_per_s)
        rate = f"{best.samples_per_s:,.0f} samples per second"
        yield f"{best.label} is the fastest, at {rate}.{_on_the_host(best)}"


def _on_the_host(row: Row) -> str:
    if not row.host_peak_bytes:
        return ""
    asked, took = (
        math.ceil(_HOST_HEADROOM * row.host_peak_bytes / 2**30),
        format_bytes(row.host_peak_bytes),
    )
    return f" Ask a cluster for {asked} GiB of host memory: the whole process took {took}."
