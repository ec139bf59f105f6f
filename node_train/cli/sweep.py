"""`node-train sweep`: plans each row in one fresh process, and times each new plan in another."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import require_count
from ..planning.budget import Budget, parse_budget
from ..report import write_report
from ..report.sweep import Row, table, write_csv
from ..runs import migrations
from ..runs.changes import of_config
from ..runs.folder import claimed, read_json, read_lines, write_json
from ..runs.records import Summary
from ..units import format_bytes
from ..waiting import say
from . import jobs
from .experiment import Config, builders_choice, checked_options

_RANGE_POINTS = 5
# In a tighter budget than so many times a plan's need, a CPU may give memory back between steps.
# That takes time, so only budgets above it share the measurement of one plan.
_AMPLE = 65
# Three steps are warm-up, and a spread takes two more.
_FEWEST_STEPS = 5
# The keys that say which rows there are. A sweep may be continued with others.
_ROW_KEYS = ("budgets", "checkpoints", "models", "variants", "model", "baseline")
_NEUTRAL_KEYS = ("run_dir", "resume", "progress", "last_step")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def run(config: Config) -> None:
    budgets, counts = _listed(config["budgets"]), _listed(config["checkpoints"])
    sizes = config["batch_size"] if isinstance(config["batch_size"], list) else []
    for size in sizes or [config["batch_size"]]:
        checked_options(config | {"checkpoints": None, "batch_size": size})
    # The other rows take the first size.
    config = config | {"batch_size": next(iter(sizes), config["batch_size"])}
    require_count("steps", config["steps"], _FEWEST_STEPS)
    for budget in budgets:
        parse_budget(budget, lambda: 2**40)
    for count in counts:
        require_count("Each of checkpoints", count)
    if config["hosts"]["coordinator"] is not None:
        raise ValueError("A sweep runs on one host. Budgets are per device, so leave hosts unset.")

    folder = Path(config["run_dir"])
    with claimed(folder, continues="sweep.json", remedy="Choose another run_dir."):
        sweep = _Sweep(folder, config)
        for model in config["variants"]:
            for budget in budgets or ([] if counts or sizes else sweep.budget_range(model)):
                sweep.add(model, "budget", str(budget), budget=budget)
            for count in counts:
                pinned = {"strategy": "checkpoint", "checkpoints": count, "splits": 1}
                sweep.add(model, "count", f"checkpoints={count}", **pinned)
            for size in sizes:
                sweep.add(model, "batch", f"batch_size={size}", batch_size=size)
            if config["baseline"]:
                sweep.add(model, "baseline", "diffrax default", strategy="diffrax", splits=1)
        page, verdicts = write_report(folder)
    lines = table(sweep.rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(*verdicts, f"Wrote {folder / 'sweep.csv'} and {page}", sep="\n")
    if all(row.fits is None for row in sweep.rows):
        raise ChildProcessError(f"Every row failed. {sweep.rows[0].reason}")


class _Sweep:
    """Each job's folder is named after what it does, so work that is done is found again."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config
        self._shared = {k: v for k, v in config.items() if k not in _ROW_KEYS + _NEUTRAL_KEYS}
        self.rows: list[Row] = []
        if not (folder / "sweep.json").exists():
            self._save()
        earlier = migrations.config(read_json(folder / "sweep.json")["config"])
        if changes := of_config(earlier, self._shared):
            raise FileExistsError(
                f"{folder} holds a sweep with other settings: config.{changes[0]}. Choose "
                "another run_dir."
            )

    def _save(self) -> None:
        rows = [dataclasses.asdict(row) for row in self.rows]
        write_json(self._folder / "sweep.json", {"config": self._shared, "rows": rows})
        write_csv(self._folder / "sweep.csv", self.rows)

    def _job(self, group: str, model: str, identity: Any) -> tuple[Config, Path]:
        settings = self._config["variants"][model]
        task_keys = builders_choice(self._config, needs_task=True).keys
        described = json.dumps(migrations.sweep_job([settings, identity], task_keys))
        name = hashlib.sha256(described.encode()).hexdigest()[:10]
        folder = self._folder / group / name
        own = {"model": settings, "run_dir": str(folder), "checkpoints": None, "progress": False}
        return self._shared | own, folder

    def _plan(self, model: str, **keys: Any) -> dict[str, Any] | jobs.Outcome:
        config, folder = self._job("plans", model, keys)
        if not (folder / "plan.json").exists():
            # Tuned as for a long run, which is what the sweep stands in for.
            config |= {"target": None, "time": False, "resume": False, "tuned_steps": None}
            config["last_step"] = self._config["last_step"]
            config |= {"reserved": config["budget"]} if keys.get("budget") == 1 else {}
            outcome = jobs.in_fresh_process("plan", config | keys, quiet=True)
            if outcome.failure:
                return outcome
        return read_json(folder / "plan.json")

    def _train(self, model: str, plan: dict[str, Any], size: int) -> tuple[Path, str | None]:
        pinned = {"strategy": plan["adjoint"], "splits": plan["splits"]}
        pinned |= {} if size == self._config["batch_size"] else {"batch_size": size}
        config, folder = self._job("runs", model, pinned)
        if (folder / "config.json").exists():
            budgets = {read_json(folder / "config.json")["budget"], plan["budget_bytes"]}
            is_ample = min(budgets) > _AMPLE * plan["predicted_bytes"] + plan["margin_bytes"]
            if len(budgets) > 1 and not is_ample:
                config, folder = self._job("runs", model, pinned | {"budget": plan["budget_bytes"]})
        summary = folder / "summary.json"
        if summary.exists() and read_json(summary)["status"] == "finished":
            return folder, None
        # The folder is named after the plan as it was stored, so that it is found again.
        pinned["strategy"] = migrations.candidate(pinned["strategy"])
        config |= pinned | {"budget": plan["budget_bytes"], "resume": True, "scored": False}
        if plan.get("batch_step", 1) > 1:
            config["batch_step"] = plan["batch_step"]
        return folder, jobs.in_fresh_process("train", config, quiet=True).failure

    def budget_range(self, model: str) -> Iterator[Budget]:
        """From the least that works to what the planner takes when it may take all."""
        self._say(f"{model}: finding the range of budgets")
        least, ample = self._plan(model, budget=1), self._plan(model)
        if isinstance(least, dict) or not least.minimum_bytes or not isinstance(ample, dict):
            yield self._config["budget"]  # Its row will give the reason.
            return
        most = max(ample["predicted_bytes"] + ample["margin_bytes"], least.minimum_bytes)
        sizes = np.geomspace(least.minimum_bytes, most, _RANGE_POINTS)
        yield from dict.fromkeys(f"{math.ceil(round(size) / 2**20)}MiB" for size in sizes)

    def add(self, model: str, kind: str, label: str, **keys: Any) -> None:
        self._say(f"{model}, {label}")
        row = self._measure(Row(label=label, model=model, kind=kind), keys)
        self._say(f"  {row.reason or f'{row.strategy}, {format_bytes(row.predicted_bytes or 0)}'}")
        self.rows.append(row)
        self._save()

    def _measure(self, row: Row, keys: dict[str, Any]) -> Row:
        plan = self._plan(row.model, **keys)
        if isinstance(plan, jobs.Outcome):
            # What a share comes to is known only to a process that has opened the device.
            size = "budget" in keys and parse_budget(keys["budget"], lambda: 0)
            fits = False if plan.minimum_bytes else None
            return dataclasses.replace(
                row, budget_bytes=size or None, fits=fits, reason=plan.failure
            )
        batch_size = keys.get("batch_size", self._config["batch_size"])
        folder, failure = self._train(row.model, plan, batch_size)
        run = folder.relative_to(self._folder).as_posix()
        figures = {
            key: plan[key] for key in ("strategy", "checkpoints", "splits", "predicted_bytes")
        }
        figures |= {
            "budget_bytes": plan["budget_bytes"],
            "batch_size": batch_size,
            "needed_bytes": plan["predicted_bytes"] + plan["margin_bytes"],
            "recomputation_derived": plan["recomputation"],
            "same_plan_as": next((other.label for other in self.rows if other.run == run), None),
        }
        if failure:
            return dataclasses.replace(row, **figures, reason=failure)
        summary = Summary.from_json(read_json(folder / "summary.json"))
        measured = "peak_bytes planning_peak_bytes median_step_s step_s_p25 step_s_p75 forward_s"
        figures |= {key: getattr(summary, key) for key in measured.split()}
        figures["warmup_peak_bytes"] = summary.warmup_peak_bytes
        # A run of one's own plans and trains in one process.
        hosts = summary.host_peak_bytes or 0, plan.get("host_peak_bytes") or 0
        figures["host_peak_bytes"] = max(hosts) or None
        figures["samples_per_s"] = summary.median_step_s and batch_size / summary.median_step_s
        *_, last = read_lines(folder / "steps.jsonl")
        return dataclasses.replace(row, **figures, fits=True, loss=last["loss"], run=run)

    def _say(self, message: str) -> None:
        if self._config["progress"]:
            say(f"sweep: {message}")
