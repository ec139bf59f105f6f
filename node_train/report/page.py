"""One self-contained HTML page for a run or a sweep."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ..planning import messages
from ..runs.display import peak_in_words
from ..runs.folder import read_json, write_atomically
from ..units import format_bytes, format_seconds
from . import plots, sweep
from .diagnoses import diagnose
from .run import Run

_SHOWN_EVENTS, _SHOWN_SHAPES = 20, 6
_PICTURES = {"fit.png": "Free runs and their residuals", "rollout.png": "A test rollout"}


def write_report(folder: Path) -> tuple[Path, list[str]]:
    """Write report.html and plots/ into `folder`. Returns the page and its findings."""
    if (folder / "sweep.json").exists():
        content = _of_sweep(folder)
    elif (folder / "plan.json").exists():
        content = _of_run(Run.read(folder))
        content["pictures"] = {
            title: base64.b64encode((folder / name).read_bytes()).decode()
            for name, title in _PICTURES.items()
            if (folder / name).exists()
        }
    else:
        raise FileNotFoundError(
            f"{folder} has no plan.json or sweep.json. Give the run_dir of a run or a sweep."
        )
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True)
    images = _saved(content.pop("figures"), folder / "plots")
    page = templates.get_template("page.html").render(
        name=folder.resolve().name, images=images, **content
    )
    write_atomically(folder / "report.html", page.encode())
    return folder / "report.html", list(map(str, content["verdicts"] + content["findings"]))


def _saved(figures: Mapping[str, Figure], folder: Path) -> dict[str, str]:
    folder.mkdir(exist_ok=True)
    encoded = {}
    for number, (title, figure) in enumerate(figures.items()):
        name = title.lower().replace(" ", "-")
        # A metric's name is the user's, and need not suit a file.
        path = folder / f"{name if re.fullmatch('[a-z-]+', name) else f'metric-{number}'}.png"
        figure.savefig(path, dpi=150)
        encoded[title] = base64.b64encode(path.read_bytes()).decode()
    return encoded


def _breakdowns(run: Run) -> dict[str, Figure]:
    parts = dict(sorted(run.plan.parts.items(), key=lambda part: -part[1]))
    profile = run.plan.memory_profile
    return {
        "Where the bytes go": plots.shares(parts, format_bytes),
        **({"Memory over the step": plots.memory_over_the_step(profile)} if profile else {}),
        "Where the time goes": plots.shares(run.time_parts(), "{:.3g} s".format),
    }


def _of_run(run: Run) -> dict[str, Any]:
    plan, summary, findings = run.plan, run.summary, diagnose(run)
    facts = {
        "Status": summary.status,
        "Device": plan.device,
        "Plan": messages.title(plan.to_json()),
        "Budget": format_bytes(plan.budget_bytes),
        "Predicted peak": format_bytes(plan.predicted_bytes),
    }
    if measured := peak_in_words(summary):
        facts |= {f"Measured {label}": text for label, text in measured.items()}
    elif run.steps.peak_bytes.notna().any():
        facts["Measured peak"] = format_bytes(run.steps.peak_bytes.max())
    verdicts = ["There are no steps past the warm-up, so there is nothing to diagnose."]
    if len(run.steady):
        facts["Median step"] = f"{format_seconds(run.steady.step_s.median())}"
        verdicts = [] if findings else ["Nothing is holding this run back."]
    if run.scores:
        verdicts = _on_the_fit(run.scores) + ["Nothing is slowing this run down."] * (
            len(findings) == len(run.scores["warnings"])
        )
        facts |= {
            key.replace("_", " ").capitalize(): f"{value:g}" if isinstance(value, float) else value
            for key, value in run.scores["chosen"].items()
        }
    if ratio := summary.gradient_to_forward:
        facts["Step cost"] = f"{ratio:.1f} forward solves"
    for name, value in summary.metrics.items():
        facts[name] = "not finite" if value is None else f"{value:.4g}"
    for name, values in run.metrics.items():
        if values.notna().any():
            facts[f"Last {name}"] = f"{values.dropna().iloc[-1]:.4g}"
    shapes = run.by_shape()
    verdicts += [
        f"A step takes {row[1]} on a batch of {row[-1]}." for row in shapes[1:_SHOWN_SHAPES]
    ]
    told = [f"Step {e.step}: {e.message}" for e in run.events if e.message]
    if len(told) > _SHOWN_EVENTS:
        told[_SHOWN_EVENTS:] = [f"{len(told) - _SHOWN_EVENTS} more are in events.jsonl."]
    return {
        "kind": "Run",
        "verdicts": verdicts,
        "findings": findings,
        "facts": facts,
        "tables": [run.scores.get("table"), shapes],
        "figures": (plots.of_training(run) if len(run.steps) else {}) | _breakdowns(run),
        "plan": messages.describe(plan.to_json()),
        "notes": told,
        "config": run.config and json.dumps(run.config, indent=2, ensure_ascii=False),
    }


def _on_the_fit(scores: Mapping[str, Any]) -> list[str]:
    if scores["warnings"] or not scores["scores"]:
        return []
    if all(score["part"] == "training" for score in scores["scores"]):
        return ["The fit follows the training data, but no data were held out to check it on."]
    return ["In free runs on held-out data, the fit beats the mean and passes every check."]


def _of_sweep(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / "sweep.json")
    rows = [sweep.Row(**row) for row in stored["rows"]]
    content: dict[str, Any] = {"figures": {}, "findings": [], "notes": []}
    if timed := [row for row in rows if row.median_step_s]:
        fastest = min(
            timed,
            key=lambda row: (
                row.kind == "baseline",
                (row.median_step_s or 0) / (row.batch_size or 1),
            ),
        )
        run = Run.read(folder / str(fastest.run))
        kinds, by_kind = (
            {row.kind for row in timed},
            {
                "Time against memory": (plots.time_against_budget, {"budget", "count"}),
                "Speed against batch size": (plots.speed_against_batch, {"batch"}),
            },
        )
        content["figures"] = {
            **{title: draw(timed) for title, (draw, shown) in by_kind.items() if kinds & shown},
            "Predicted against measured peak": plots.predicted_against_measured(timed),
            **_breakdowns(run),
            **plots.of_training(run),
        }
        content["findings"] = diagnose(run)
        content["notes"] = [
            f"Measured on {run.plan.device}, each row in a process of its own. The findings and "
            f"the plots of one run are of the fastest row: {fastest.model}, {fastest.label}."
        ]
    return content | {
        "kind": "Sweep",
        "verdicts": sweep.recommendations(rows),
        "tables": [sweep.table(rows)],
        "config": json.dumps(stored["config"], indent=2, ensure_ascii=False),
    }
