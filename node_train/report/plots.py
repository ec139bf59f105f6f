"""The figures of a report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .run import Run
from .sweep import Row

_MIB = 2**20


def _blank(height: float = 3.0, **labels: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.6, height), layout="constrained")
    axes = figure.add_subplot(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _legend(axes: Any) -> None:
    for text in axes.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)  # Dollar signs in a user's names are not mathematics.


def _logarithmic(axes: Any, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def shares(parts: Mapping[str, float], label: Callable[[float], str]) -> Figure:
    figure, axes = _blank()
    shown = {name: size for name, size in parts.items() if size}
    bars = axes.barh(range(len(shown)), list(shown.values()), height=0.6)
    axes.set_yticks(range(len(shown)), list(shown), parse_math=False)
    axes.bar_label(bars, [label(size) for size in shown.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    return figure


def _over_steps(steps: Any, ylabel: str, lines: Mapping[str, Any]) -> tuple[Figure, Any]:
    figure, axes = _blank(xlabel="step", ylabel=ylabel)
    for label, values in lines.items():
        # Figures that are measured now and then have no neighbours to draw a line to.
        sparse = values.notna().mean() < 0.5 or len(values) == 1
        axes.plot(steps, values, "." if sparse else "-", label=label, linewidth=1)
    axes.xaxis.get_major_locator().set_params(integer=True)
    if len(lines) > 1:
        axes.set_ylim(0, 1.35 * axes.get_ylim()[1])
        _legend(axes)
    return figure, axes


def _of_validation(run: Run) -> dict[str, Figure]:
    scored = [event for event in run.events if event.kind == "validation"]
    if not scored:
        return {}
    losses = pd.Series([(event.metrics or {})["loss"] for event in scored], dtype=float)
    steps = [event.step for event in scored]
    return {"Validation loss": _over_steps(steps, "loss", {"loss": losses})[0]}


def of_training(run: Run) -> dict[str, Figure]:
    steps, steady = run.steps, run.steady if len(run.steady) else run.steps
    loss, axes = _over_steps(steps.step, "loss", {"loss": steps.loss})
    if steps.loss.max() > 20 * steps.loss.min() > 0:
        axes.set_yscale("log")
    counts = {
        "slowest sample": steps.solver_steps_max,
        "mean": steps.solver_steps_mean,
        "rejected (mean)": steps.rejected_steps_mean,
    }
    times = {"step": steady.step_s, "forward only": steady.forward_s, "data wait": steady.data_s}
    sizes = {"measured peak": steps.peak_bytes, "predicted": steps.predicted_bytes}
    if run.plan.budget_bytes < 3 * steps.predicted_bytes.max():
        sizes["budget"] = 0 * steps.step + run.plan.budget_bytes
    own = {
        f"Metric: {name}": _over_steps(steps.step, "", {name: values})[0]
        for name, values in run.metrics.items()
    }
    return {
        "Loss": loss,
        **_of_validation(run),
        **own,
        "Solver steps": _over_steps(steps.step, "solver steps", counts)[0],
        "Step time": _over_steps(steady.step, "ms", {k: v * 1e3 for k, v in times.items()})[0],
        "Predicted and measured peak": _over_steps(
            steps.step, "MiB", {k: v / _MIB for k, v in sizes.items()}
        )[0],
    }


def memory_over_the_step(profile: Sequence[int]) -> Figure:
    figure, axes = _blank(
        xlabel="operations in order, each loop once (%)", ylabel="live arrays (MiB)"
    )
    axes.stairs(np.divide(profile, _MIB), np.linspace(0, 100, len(profile) + 1), fill=True)
    return figure


def _by_model(rows: Sequence[Row], kind: str) -> Iterator[tuple[str, str, list[Any]]]:
    """Each model's name, colour and rows of that kind."""
    for number, model in enumerate(dict.fromkeys(row.model for row in rows)):
        if own := [row for row in rows if (row.model, row.kind) == (model, kind)]:
            yield model, f"C{number}", own


def _scale(axes: Any) -> None:
    for name, (low, high) in {"x": axes.dataLim.intervalx, "y": axes.dataLim.intervaly}.items():
        if high > 8 * low:
            _logarithmic(axes, name)
        else:
            axes.set(**{f"{name}lim": (0, 1.15 * high)})
    _legend(axes)


def time_against_budget(rows: Sequence[Row]) -> Figure:
    """A count or the baseline stands at the least budget that would hold it."""
    figure, axes = _blank(3.4, xlabel="budget (MiB)", ylabel="median step (ms)")
    kinds = {
        "budget": ("budgets", "o-"),
        "count": ("counts", "s--"),
        "baseline": ("diffrax's default", "X"),
    }
    for kind, (what, style) in kinds.items():
        for model, colour, own in _by_model(rows, kind):
            points = sorted(
                (
                    r.budget_bytes if kind == "budget" else r.needed_bytes or r.predicted_bytes,
                    *(s or r.median_step_s for s in (r.step_s_p25, None, r.step_s_p75)),
                )
                for r in own
            )
            size, low, middle, high = np.array(points).T * [[1 / _MIB], [1e3], [1e3], [1e3]]
            spread = [middle - low, high - middle]
            axes.errorbar(size, middle, spread, fmt=style, c=colour, label=f"{what}, {model}")
    _scale(axes)
    return figure


def speed_against_batch(rows: Sequence[Row]) -> Figure:
    figure, axes = _blank(3.4, xlabel="batch_size", ylabel="samples per second")
    for model, colour, own in _by_model(rows, "batch"):
        points = sorted((row.batch_size, row.samples_per_s) for row in own)
        axes.plot(*np.array(points).T, "o-", c=colour, label=model)
    _scale(axes)
    return figure


def predicted_against_measured(rows: Sequence[Row]) -> Figure:
    figure, axes = _blank(
        3.4, xlabel="predicted peak (MiB)", ylabel="measured peak of a step (MiB)"
    )
    sizes = np.array([(row.predicted_bytes, row.step_peak_bytes) for row in rows], float) / _MIB
    ends = [0, 1.1 * np.nanmax(sizes)]
    axes.plot(ends, ends, c="0.7", linewidth=1, label="as predicted")
    axes.plot(*sizes.T, "o", label="rows")
    _legend(axes)
    return figure
