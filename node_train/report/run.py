"""A run's folder, read back."""

import dataclasses
from pathlib import Path
from typing import Any

import pandas as pd

from ..runs import migrations
from ..runs.folder import read_json, read_lines
from ..runs.records import Event, PlanRecord, Summary
from ..units import format_bytes, format_seconds

_FIGURES = (
    "step loss step_s data_s memory_wait_s forward_s updates_in_call solver_steps_mean "
    "solver_steps_max rejected_steps_mean recomputation_derived predicted_bytes peak_bytes "
    "warmup skipped"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    plan: PlanRecord
    summary: Summary
    config: dict[str, Any]
    events: list[Event]
    # A row of floats for each update, NaN where a figure was not measured.
    steps: Any
    # The same for the metrics that the loss returned.
    metrics: Any
    # Of a series run: its choices, free-run scores and warnings.
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The dtypes and shapes of each update's batch, as far as the log has them.
    batches: Any = None

    @classmethod
    def read(cls, folder: Path) -> "Run":
        def optional(name: str) -> dict[str, Any]:
            return read_json(folder / name) if (folder / name).exists() else {}

        records = list(read_lines(folder / "steps.jsonl"))
        # There is no summary while the run is going, or if it was killed.
        so_far = {"status": "not finished" if records else "planned only", "steps": len(records)}
        return cls(
            plan=PlanRecord.from_json(migrations.plan(read_json(folder / "plan.json"))),
            summary=Summary.from_json(so_far | optional("summary.json")),
            config=optional("config.json"),
            events=list(map(Event.from_json, read_lines(folder / "events.jsonl"))),
            steps=pd.DataFrame(records, columns=_FIGURES.split()).astype(float),
            metrics=pd.DataFrame([record.get("metrics", {}) for record in records]).astype(float),
            scores=optional("scores.json"),
            batches=pd.Series([record.get("batch") for record in records], dtype="string").ffill(),
        )

    @property
    def steady(self) -> Any:
        """The updates that were neither warm-up nor skipped."""
        return self.steps[(self.steps.warmup == 0) & (self.steps.skipped == 0)]

    def by_shape(self) -> list[list[str]]:
        """Return a table of the updates' times for each shape of batch, if there are several."""
        table = []
        for shape, steps in self.steps.groupby(self.batches, sort=False):
            steady = steps[(steps.warmup == 0) & (steps.skipped == 0)]
            median = format_seconds((steady if len(steady) else steps).step_s.median())
            times = [median + " (warm-up)" * steady.empty, format_seconds(steps.step_s.sum())]
            table.append(
                [str(len(steps)), *times, format_bytes(steps.predicted_bytes.max()), shape]
            )
        header = ["Updates", "Median step", "In all", "Predicted peak", "Batch"]
        return [header, *table] if len(table) > 1 else []

    def time_parts(self) -> dict[str, float]:
        """Seconds over the whole run. The steps' time is shared out by the forward timings."""
        total_s, steady = self.steps.step_s.sum(), self.steady
        parts = {"compiling": self.summary.compile_s or self.plan.compile_s}
        parts["waiting for data"] = self.steps.data_s.sum()
        parts["waiting for freed memory"] = self.steps.memory_wait_s.sum()
        share = (steady.forward_s / steady.step_s).dropna()
        if share.empty:
            return parts | {"steps": total_s}
        forward_s = min(share.median(), 1) * total_s
        again_s = min(
            steady.recomputation_derived.fillna(0).mean() * forward_s, total_s - forward_s
        )
        return parts | {
            "forward (derived)": forward_s,
            "recomputation (derived)": again_s,
            "backward and update (derived)": total_s - forward_s - again_s,
        }
