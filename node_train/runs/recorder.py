"""The only writer of a run's folder, for both trainers."""

import array
import collections
import contextlib
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import jax
from jaxtyping import PyTree

from ..backend.cpu.memory import CpuMemory, process_peak_bytes
from ..backend.gpu.memory import GpuMemory
from . import display, snapshots
from .folder import (
    FORMAT_VERSION,
    claimed,
    plain,
    read_lines,
    require_free,
    write_atomically,
    write_json,
)
from .records import Event, PlanRecord, StepRecord, Summary
from .signals import StopSignals
from .snapshots import MODEL_FILE, Stored

# Short steps are written several at a time, which costs far less for each.
_FLUSH_INTERVAL_S = 0.2
_ALWAYS_SHOWN = ("warning", "changed", "new_shape")
_REMEDY = "Choose another run_dir, or continue a run with resume=true."


def require_free_run_dir(run_dir: Path, resume: bool) -> None:
    """What a `Recorder` will check, for callers that have slow work to do first."""
    require_free(run_dir, continues="plan.json" if resume else None, remedy=_REMEDY)


class Recorder:
    """Entering it takes the folder's lock and finds what is `stored`. `recording` starts the logs.

    Of several hosts, all read the folder and one `is_writer`.
    """

    def __init__(
        self,
        run_dir: Path | None,
        steps: int,
        *,
        resume: bool = False,
        progress: bool = False,
        tensorboard: bool = False,
        keep_snapshots: int = 3,
        config: Mapping[str, Any] | None = None,
        is_writer: bool = True,
    ) -> None:
        self._resumed_dir, self.folder = run_dir if resume else None, run_dir if is_writer else None
        self.steps, self._keep, self._config = steps, keep_snapshots, config
        self._is_shown, self._line = progress and is_writer, None
        self._board = display.Board() if tensorboard and self.folder else None
        self._stack, self._started = contextlib.ExitStack(), time.perf_counter()
        self.stored: Stored | None = None
        self.signals = StopSignals()
        # None while it is running, and if it fails.
        self.status: str | None = None
        self.last_plan: PlanRecord | None = None
        # Why each file of the run that is missing or out of date is so.
        self.unsaved: dict[str, str] = {}
        self._files: dict[str, Any] = {}
        # Lines from before the logs were opened, or that a full disk has not taken yet.
        self._waiting: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._pending: list[StepRecord] = []
        self._timings: dict[str, array.array] = collections.defaultdict(lambda: array.array("d"))
        self._validation: dict[str, float] = {}
        self._step = self._model_step = self._plans = 0
        self._flushed_at = -math.inf

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self.folder:
                continues = "plan.json" if self._resumed_dir else None
                stack.enter_context(claimed(self.folder, continues=continues, remedy=_REMEDY))
            if self._resumed_dir:
                self.stored = Stored.find(self._resumed_dir, self.steps, lambda x: self.warn(0, x))
                self._model_step = self.stored.model_step if self.stored else 0
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def recording(self, done: int) -> StopSignals:
        """Drops what an earlier attempt logged past step `done`. Returns `signals`."""
        if self.folder:
            for name in ("steps", "events"):
                path, kept = self.folder / f"{name}.jsonl", []
                for line in read_lines(path):
                    if line["step"] <= done:
                        kept.append(json.dumps(line) + "\n")
                        if name == "steps":
                            self._tally(StepRecord.from_json(line))
                write_atomically(path, "".join(kept).encode())
                self._files[name] = self._closing(open(path, "ab", buffering=0))  # noqa: SIM115
            self._append("events")
            if self._config is not None:
                write_json(self.folder / "config.json", dict(self._config))
            if self._board:
                self._closing(self._board.open(self.folder / "tensorboard", done))
        if self._is_shown:
            self._line = self._closing(display.ProgressLine(done, self.steps))
        return self.signals

    def _closing(self, opened: Any) -> Any:
        @self._stack.callback
        def _() -> None:
            with contextlib.suppress(OSError):  # Failed writes have been warned of.
                opened.close()

        return opened

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Once training has begun, a file that cannot be written must not end it."""
        try:
            yield
        except OSError as error:
            if not self._files:
                raise
            # A failed write ends TensorBoard's thread, and its queue would then block for good.
            self._board = None
            is_known, self.unsaved[name] = name in self.unsaved, error.strerror or str(error)
            if not is_known:
                self.warn(self._step, f"Could not write {name} ({self.unsaved[name]}).")
        else:
            self.unsaved.pop(name, None)

    def _append(self, name: str, *records: StepRecord | Event) -> None:
        if not self.folder:
            return
        waiting = self._waiting[name]
        lines = (plain({"version": FORMAT_VERSION} | record.to_json()) for record in records)
        waiting += "".join(json.dumps(line) + "\n" for line in lines).encode()
        if name in self._files:
            with self.writing(f"{name}.jsonl"):
                while waiting:
                    del waiting[: self._files[name].write(waiting)]

    def say(self, message: str) -> None:
        if self._is_shown:
            display.say(message)

    def event(self, step: int, kind: str, message: str | None = None, **details: Any) -> None:
        self._append("events", Event(step=step, kind=kind, message=message, **details))
        if message and (self._is_shown or kind in _ALWAYS_SHOWN):
            display.say(f"step {step}: {'Warning: ' if kind == 'warning' else ''}{message}")

    def warn(self, step: int, message: str) -> None:
        self.event(step, "warning", message)

    def plan(self, step: int, record: PlanRecord, reason: str | None = None) -> None:
        self._plans += 1
        self.replace_plan(record)
        self.event(step, "plan", reason, plan={"version": FORMAT_VERSION} | record.to_json())

    def replace_plan(self, record: PlanRecord) -> None:
        """Make `record` the plan that plan.json and the summary give."""
        self.last_plan = record
        if self.folder:
            with self.writing("plan.json"):
                write_json(self.folder / "plan.json", record.to_json())

    def step(self, record: StepRecord) -> None:
        self._pending.append(record)
        self._step = record.step
        if time.monotonic() - self._flushed_at >= _FLUSH_INTERVAL_S:
            self.flush()

    def show(self, record: StepRecord, *, is_last: bool = False) -> None:
        if self._line and self.last_plan:
            self._line.show(record, self._validation, self.last_plan.budget_bytes, is_last)

    def validation(self, step: int, metrics: dict[str, float]) -> None:
        self.event(step, "validation", metrics=metrics)
        self._validation = metrics
        if self._board:
            self._board.plot(step, metrics, "validation/")

    def flush(self) -> None:
        records, self._pending, self._flushed_at = self._pending, [], time.monotonic()
        self._append("steps", *records)
        for record in records:
            self._tally(record)
            if self._board:
                self._board.step(record)

    def _tally(self, record: StepRecord) -> None:
        if not (record.warmup or record.skipped):
            self._timings["step_s"].append(record.step_s)
            if record.data_s is not None:
                self._timings["data_s"].append(record.data_s)
            if record.forward_s:
                self._timings["forward_s"].append(record.forward_s)
                self._timings["ratio"].append(record.step_s / record.forward_s)

    def save_snapshot(self, tree: PyTree, metadata: Mapping[str, Any]) -> None:
        # A snapshot should not be ahead of the log, or resuming would leave a gap there.
        self.flush()
        if self.folder:
            with self.writing("snapshots"):
                snapshots.write_snapshot(self.folder, tree, metadata, self._keep)

    def save_model(self, model: PyTree, step: int, reached: int) -> None:
        """Until a resumed run has `reached` the step of the model in its folder, that one stays."""
        if self.folder and reached < self._model_step:
            self.unsaved[MODEL_FILE] = f"that of step {self._model_step} was kept"
        elif self.folder:
            with self.writing(MODEL_FILE):
                snapshots.write_model(self.folder, model, step, reached)

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        jax.profiler.start_trace(Path(self.folder or "", "profile"))
        try:
            yield
        finally:
            with self.writing("profile"):
                try:
                    jax.profiler.stop_trace()
                except jax.errors.JaxRuntimeError as error:
                    raise OSError(str(error)) from error  # This is how XLA reports a full disk.

    def interrupt(self, step: int, signal: int, save: Callable[[], None]) -> None:
        """Save, and let a signal take its course. This returns if the program's handler does."""
        save()
        before = self.status
        self.status = "interrupted"
        self.event(step, "stop", "Interrupted. Continue with resume=true.")
        self.signals.deliver(signal)
        self.status = before

    def finish(self, steps: int, memory: CpuMemory | GpuMemory, **figures: Any) -> Summary:
        """Write summary.json. `figures` are those of a `Summary` that only the trainer knows."""
        self.flush()
        self._append("events")
        self.unsaved.pop("summary.json", None)
        middle = {name: statistics.median(values) for name, values in self._timings.items()}
        times = self._timings.get("step_s", ())
        quartiles = statistics.quantiles(times, method="inclusive") if len(times) > 1 else [None]
        summary = Summary(
            status=self.status or "failed",
            steps=steps,
            wall_s=time.perf_counter() - self._started,
            median_step_s=middle.get("step_s"),
            step_s_p25=quartiles[0],
            step_s_p75=quartiles[-1],
            median_data_s=middle.get("data_s"),
            forward_s=middle.get("forward_s"),
            gradient_to_forward=middle.get("ratio"),
            peak_bytes=memory.peak_bytes(),
            warmup_peak_bytes=memory.warm_up_peak_bytes,
            planning_peak_bytes=memory.planning_peak_bytes,
            host_peak_bytes=process_peak_bytes(),
            memory_wait_s=memory.waited_s,
            predicted_bytes=self.last_plan.predicted_bytes if self.last_plan else 0,
            budget_bytes=self.last_plan.budget_bytes if self.last_plan else 0,
            plans=self._plans,
            unsaved=self.unsaved,
            **figures,
        )
        if self._board:
            self._board.plot(steps, summary.metrics, "final/")
        if self.folder:
            with self.writing("summary.json"):
                write_json(self.folder / "summary.json", summary.to_json())
        if reason := self.unsaved.get(MODEL_FILE):
            self.warn(steps, f"{self.folder} does not hold the resulting model ({reason}).")
        return dataclasses.replace(summary, unsaved=dict(self.unsaved))
