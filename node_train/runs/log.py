"""The cost log: a line for each update, events, the progress display and the medians."""

import array
import collections
import contextlib
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..planning.budget import format_bytes, format_seconds
from .folder import FORMAT_VERSION, plain, read_lines, write_atomically, write_json
from .snapshots import MODEL_FILE

_PLAIN_INTERVAL_S = 10.0
# Short steps are written and shown several at a time, which costs far less for each.
_FLUSH_INTERVAL_S = 0.2
_ALWAYS_SHOWN = ("warning", "changed", "new_shape")
_ON_BOARD = ("loss", "step_s", "data_s", "memory_wait_s", "solver_steps_mean", "peak_bytes")


def _print(message: str) -> None:
    # A job's output often goes to the disk that has just filled up.
    with contextlib.suppress(OSError):
        tqdm.write(message, file=sys.stderr)


class Log:
    def __init__(self, run_dir: Path | None, steps: int, shown: bool, tensorboard: bool) -> None:
        self._run_dir, self._steps, self._shown = run_dir, steps, shown
        self._files: dict[str, Any] = {}
        # What a full disk has not taken yet. It is written when there is room again.
        self._waiting: dict[str, bytearray] = collections.defaultdict(bytearray)
        # Why each file of the run that is missing or out of date is so.
        self.unsaved: dict[str, str] = {}
        self._early: list[dict[str, Any]] = []
        self._series: dict[str, array.array] = collections.defaultdict(lambda: array.array("d"))
        self._bar = self._board = None
        self._step = 0
        # A failed write ends TensorBoard's thread, and its queue would then block for good.
        self._disk_was_full = False
        self._pending: list[dict[str, Any]] = []
        self._shown_at = self._flushed_at = -math.inf
        self._validated: dict[str, float] = {}
        self._board_type = None
        if tensorboard and run_dir:
            try:
                import tensorboardX
            except ImportError:
                raise ValueError('tensorboard=true needs: pip install ".[tensorboard]"') from None
            self._board_type = tensorboardX.SummaryWriter

    def open(self, done: int) -> None:
        """Start writing, after dropping whatever an earlier attempt logged past step `done`."""
        if self._run_dir:
            for name in ("steps", "events"):
                path, kept = self._run_dir / f"{name}.jsonl", []
                for record in read_lines(path):
                    if record["step"] <= done:
                        kept.append(json.dumps(record) + "\n")
                        if name == "steps":
                            self._tally(record)
                write_atomically(path, "".join(kept).encode())
                self._files[name] = open(path, "ab", buffering=0)  # noqa: SIM115
            self._write("events", *self._early)
            if self._board_type:
                folder = str(self._run_dir / "tensorboard")
                self._board = self._board_type(folder, purge_step=done + 1)
        if self._shown and sys.stderr.isatty():
            self._bar = tqdm(total=self._steps, initial=done, unit="step", dynamic_ncols=True)

    def close(self) -> None:
        for opened in (self._bar, self._board, *self._files.values()):
            if opened is not None:
                with contextlib.suppress(OSError):  # Their failed writes have been warned of.
                    opened.close()

    @contextlib.contextmanager
    def writing(self, step: int, name: str) -> Iterator[None]:
        """Once training has begun, a file that cannot be written must not end it."""
        try:
            yield
        except OSError as error:
            if not self._files:
                raise
            self._disk_was_full = True
            is_known, self.unsaved[name] = name in self.unsaved, error.strerror or str(error)
            if not is_known:
                self.event(step, "warning", f"Could not write {name} ({self.unsaved[name]}).")
        else:
            self.unsaved.pop(name, None)

    def write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Write summary.json, and return it with the files that could not be written."""
        if self._run_dir:
            self.flush()
            self._write("events")
            self.unsaved.pop("summary.json", None)
            with self.writing(summary["steps"], "summary.json"):
                write_json(self._run_dir / "summary.json", summary | {"unsaved": self.unsaved})
        if reason := self.unsaved.get(MODEL_FILE):
            message = f"{self._run_dir} does not hold the resulting model ({reason})."
            self.event(summary["steps"], "warning", message)
        return summary | {"unsaved": dict(self.unsaved)}

    def _write(self, name: str, *records: dict[str, Any]) -> None:
        if name not in self._files:
            return
        waiting = self._waiting[name]
        waiting += "".join(json.dumps(record) + "\n" for record in records).encode()
        self._step = records[-1]["step"] if records else self._step
        with self.writing(self._step, f"{name}.jsonl"):
            while waiting:
                del waiting[: self._files[name].write(waiting)]

    def say(self, message: str) -> None:
        if self._shown:
            _print(message)

    def event(self, step: int, kind: str, message: str | None = None, **facts: Any) -> None:
        record = plain(
            {"version": FORMAT_VERSION, "step": step, "kind": kind, "message": message, **facts}
        )
        if kind == "plan" and self._run_dir:
            with self.writing(step, "plan.json"):
                write_json(self._run_dir / "plan.json", facts["plan"])
        if self._files:
            self._write("events", record)
        elif self._run_dir:
            self._early.append(record)
        if message and (self._shown or kind in _ALWAYS_SHOWN):
            label = "Warning: " if kind == "warning" else ""
            _print(f"step {step}: {label}{message}")

    def _tally(self, record: dict[str, Any]) -> None:
        if not (record["warmup"] or record["skipped"]):
            self._series["step_s"].append(record["step_s"])
            self._series["data_s"].append(record["data_s"])
            if record["forward_s"]:
                self._series["forward_s"].append(record["forward_s"])
                self._series["ratio"].append(record["step_s"] / record["forward_s"])

    def step(self, record: dict[str, Any]) -> dict[str, Any]:
        """Log an update, and return its line."""
        self._pending.append(line := {"version": FORMAT_VERSION, **record})
        if time.monotonic() - self._flushed_at >= _FLUSH_INTERVAL_S:
            self.flush()
        return line

    def validation(self, step: int, metrics: dict[str, float]) -> None:
        self.event(step, "validation", metrics=metrics)
        self._validated = metrics
        self._plot(step, {f"validation/{name}": value for name, value in metrics.items()})

    def flush(self) -> None:
        records, self._pending, self._flushed_at = self._pending, [], time.monotonic()
        self._write("steps", *records)
        for record in records:
            self._tally(record)
            if self._board:
                own = {f"metrics/{name}": x for name, x in record.get("metrics", {}).items()}
                self._plot(record["step"], {name: record[name] for name in _ON_BOARD} | own)

    def _plot(self, step: int, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self._board and value is not None and not self._disk_was_full:
                self._board.add_scalar(name, value, step)

    def show(self, record: dict[str, Any], budget_bytes: int, is_last: bool) -> None:
        interval_s = _PLAIN_INTERVAL_S if self._bar is None else _FLUSH_INTERVAL_S
        if not self._shown or (time.monotonic() - self._shown_at < interval_s and not is_last):
            return
        self._shown_at = time.monotonic()
        figures = {"loss": record["loss"], **record.get("metrics", {})}
        figures |= {f"validation {name}": value for name, value in self._validated.items()}
        scores = [f"{name} {value:.4g}" for name, value in figures.items() if value is not None]
        loss = ", ".join(["skipped"] * record["skipped"] + scores)
        peak = format_bytes(record["peak_bytes"]) if record["peak_bytes"] else "unmeasured"
        took = format_seconds(record["step_s"])
        text = f"{loss}, {took}, peak {peak} of {format_bytes(budget_bytes)}"
        if self._bar is None:
            self.say(f"step {record['step']}/{self._steps}: {text}")
        else:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(record["step"] - self._bar.n)

    def medians(self) -> dict[str, float | None]:
        """Over the updates that were neither warm-up nor skipped."""
        middle = {name: statistics.median(values) for name, values in self._series.items()}
        times = self._series.get("step_s", ())
        low, _, high = (
            statistics.quantiles(times, method="inclusive") if len(times) > 1 else [None] * 3
        )
        return {
            "median_step_s": middle.get("step_s"),
            "step_s_p25": low,
            "step_s_p75": high,
            "median_data_s": middle.get("data_s"),
            "forward_s": middle.get("forward_s"),
            "gradient_to_forward": middle.get("ratio"),
        }
