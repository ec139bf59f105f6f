"""What a finished series run shows: its choices, its scores, its constants and its fit."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..cautions import caution
from ..data.spread import moments
from ..data.table import column_names
from ..runs.folder import plain, write_json
from ..zoo.known import KnownField
from ..zoo.structured import CorrectedLinearField
from . import cautions, plot, verdict
from .prediction import FreeRun, Model
from .readers import SeriesData

PLOTTED_SERIES = 12
ASSUMPTION = (
    "Standard errors assume that the equations are right, and that the residuals are independent "
    "and equally large relative to each column's spread."
)


class Uncertainty(NamedTuple):
    standard_errors: dict[str, float]
    undetermined: list[str]
    # Of each residual with the next. Far from 0, it breaks the assumption.
    residual_correlation: float


class Models(NamedTuple):
    # Fitted on the training part alone, and so the one to score on the validation part.
    held_out: Model
    final: Model


@dataclasses.dataclass(frozen=True, eq=False)
class FitReport:
    model: Model
    chosen: Mapping[str, Any]
    scores: list[verdict.Score]
    uncertainty: Uncertainty | None
    warnings: list[str]
    panels: list[plot.Panel]
    metrics: dict[str, float]

    def present(self, run_dir: Path) -> None:
        """Prints it, and writes scores.json, fit.png and for known equations constants.json."""
        lines = verdict.table(self.scores)
        scores = [plain(score._asdict()) for score in self.scores]
        content = {"chosen": dict(self.chosen), "scores": scores, "table": lines}
        write_json(Path(run_dir, "scores.json"), content | {"warnings": self.warnings})
        settings = (
            f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in self.chosen.items()
        )
        print("Fitted with", ", ".join(settings))
        print(f"Free runs, scored after the {self.model.warmup} opening row(s) of each series:")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print(" ", "  ".join(map(str.ljust, line, widths)).rstrip())
        if self.chosen.get("refit"):
            print("The validation rows were scored first, and then fitted too.")
        constants = self._present_constants(run_dir)
        time_name = " ".join(column_names(self.model.data["time"])) or "time"
        plot.draw_fit(
            self.panels, self.model.observed, time_name, constants, Path(run_dir, "fit.png")
        )
        sys.stdout.flush()
        for warning in self.warnings:
            caution(warning)

    def _present_constants(self, run_dir: Path) -> dict[str, float]:
        field, found = self.model.field, self.uncertainty
        if not isinstance(field, KnownField):
            return {}
        constants = {name: float(value) for name, value in field.constants.items()}
        extra = found._asdict() | {"assumption": ASSUMPTION} if found else {}
        write_json(Path(run_dir, "constants.json"), {"constants": constants} | extra)
        print("Constants:")
        for name, value in constants.items():
            note = " (fixed)" if name in field.fixed else ""
            if found and name in found.standard_errors:
                note = f" ± {found.standard_errors[name]:.2g}"
                note += " (not determined)" * (name in found.undetermined)
            print(f"  {name} = {value:.4g}{note}")
        if found:
            print(ASSUMPTION)
        if found and found.residual_correlation > 0.5:
            print(
                f"Here each residual has a correlation of {found.residual_correlation:.2f} with "
                "the next, so the true errors are larger."
            )
        return constants


def judge(
    models: Models,
    linear: Models | None,
    parts: Mapping[str, SeriesData],
    chosen: Mapping[str, Any],
    uncertainty: Uncertainty | None = None,
    warnings: Sequence[str] = (),
) -> FitReport:
    """Simulates every part from its opening rows, as `predict` would."""
    model, means = models.final, np.nanmean(parts["training"].observed, axis=0)
    scores, panels, doubts = [], [], []
    baselines = _free_runs(linear, parts) if linear else {}
    for part, (values, is_determined) in _free_runs(models, parts).items():
        # A separate record may have other names for its columns.
        records = dataclasses.replace(parts[part], observed_names=model.observed)
        baseline = baselines[part].outputs if baselines else None
        is_opening = model.opening_rows(records)
        scores += verdict.scores_of(part, records, ~is_opening, values, baseline, means)
        shown = records.series < PLOTTED_SERIES
        times = records.times if records.dates is None else records.dates
        columns = times, records.observed, values, is_opening, records.series
        panels.append(plot.Panel(part, *(x[shown] for x in columns)))
        if part != "training":
            found = cautions.about_opening(records, model.warmup, is_determined)
            found = [*found, *cautions.about_range(records, values, model.ranges)]
            doubts += [f"In the {part} part: {doubt}" for doubt in found]
    if uncertainty and uncertainty.undetermined:
        doubts.append(
            f"The data do not determine {', '.join(uncertainty.undetermined)}. Give one of them a "
            "known value with model.fixed, or measure more."
        )
    is_linear = isinstance(model.field, CorrectedLinearField) and model.field.net is None
    faults = verdict.faults(scores, isinstance(model.field, KnownField), is_linear)
    # A spread of logarithms is no unit for an error in the user's units.
    trained = moments(parts["training"].observed, 0)
    spreads = np.where(trained.is_constant, 1, trained.std)
    metrics = verdict.metrics(scores, dict(zip(model.observed, spreads, strict=True)))
    return FitReport(
        model, chosen, scores, uncertainty, [*warnings, *doubts, *faults], panels, metrics
    )


def _free_runs(models: Models, parts: Mapping[str, SeriesData]) -> dict[str, FreeRun]:
    free_run = models.final.simulator(parts["training"])
    return {
        part: free_run(models.held_out if part == "validation" else models.final, records)
        for part, records in parts.items()
    }
