"""A least-squares run's cost log and snapshots.

A fit is a fixed series of rounds, each a few iterations long. A snapshot holds the result of every
finished round, so a resumed run retraces its choices at no cost and ends with the same model.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import PyTree

from node_train.planning.budget import Budget
from node_train.runs import changes, snapshots
from node_train.runs.folder import claimed, write_json
from node_train.runs.log import Log
from node_train.tasks.series.squares.workspace import METHOD, Workspace
from node_train.training import FitOptions
from node_train.training.keeper import Stored
from node_train.training.signals import StopSignals

Result = dict[str, np.ndarray]
_SAVE_INTERVAL_S = 5.0


class OutOfSteps(Exception):
    """The run has made as many iterations as it may."""


class Session:
    def __init__(
        self,
        log: Log,
        workspace: Workspace,
        folder: Path | None,
        steps: int,
        options: FitOptions,
        identity: dict[str, Any],
    ) -> None:
        self.log, self.workspace, self.steps = log, workspace, steps
        self._folder, self._options, self._identity = folder, options, identity
        self.signals = StopSignals()
        self.step, self.status = 0, "failed"
        self._results: list[Result] = []
        self._replayed = self._results_step = self._best_step = 0
        self._model: PyTree = None
        # The step at which the model in the folder was written, if this run is a resumed one.
        self._stored_model_step = -1
        self._started = self._saved_at = self._ticked_at = time.perf_counter()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        folder: Path | None,
        steps: int,
        budget: Budget,
        options: FitOptions,
        identity: dict[str, Any],
    ) -> Iterator[Self]:
        """`identity` holds all that the rounds depend on, which a resumed run must not change."""
        with contextlib.ExitStack() as stack:
            if folder:
                remedy = "Choose another run_dir, or continue a run with resume=true."
                continues = "plan.json" if options.resume else None
                stack.enter_context(claimed(folder, continues=continues, remedy=remedy))
            log = Log(folder, steps, options.progress, options.tensorboard)
            stack.callback(log.close)
            workspace = Workspace(budget, log)
            stack.callback(workspace.close)
            session = cls(log, workspace, folder, steps, options, identity)
            if folder and options.resume:
                session._restore(folder)
            yield session

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """From the first plan on, the folder is written to and a signal lets the run save."""
        self.log.open(self.step)
        if self._folder and self._options.config is not None:
            write_json(self._folder / "config.json", dict(self._options.config))
        with self.signals:
            try:
                yield
            finally:
                self._save()
                self.summary({})

    def round(self, compute: Callable[[], Result]) -> Result:
        """`compute()`, or what it gave before the run was resumed."""
        self._act_on_signal()
        if self._replayed == len(self._results):
            if self.step >= self.steps:
                raise OutOfSteps
            self.restart_clock()
            self._results.append(self.workspace.allocator.run(compute))
            self._results_step = self.step
            if time.perf_counter() - self._saved_at > _SAVE_INTERVAL_S:
                self._save()
        self._replayed += 1
        return self._results[self._replayed - 1]

    def restart_clock(self) -> None:
        self._ticked_at = time.perf_counter()

    def iteration(self, stage: str, loss: float, solver_steps: int) -> None:
        """Logs one iteration, and acts on a signal that came during it."""
        self.step += 1
        line = self.log.step(
            {
                "step": self.step,
                "stage": stage,
                "loss": loss,
                "skipped": False,
                "solver_steps_mean": solver_steps,
                "solver_steps_max": solver_steps,
                "accepted_steps_mean": solver_steps,
                "rejected_steps_mean": 0,
                "field_evaluations_derived": None,
                "recomputation_derived": None,
                "checkpoints": 0,
                "predicted_bytes": self.workspace.plan["predicted_bytes"],
                "step_s": time.perf_counter() - self._ticked_at,
                "data_s": 0.0,
                "memory_wait_s": 0.0,
                "updates_in_call": 1,
                "warmup": False,
                "forward_s": None,
                "peak_bytes": self.workspace.meter.peak_bytes(),
            }
        )
        self.log.show(line, self.workspace.budget_bytes, is_last=False)
        self._act_on_signal()
        self.restart_clock()

    def _act_on_signal(self) -> None:
        if signal := self.signals.received:
            self._save()
            before, self.status = self.status, "interrupted"
            self.log.event(self.step, "stop", "Interrupted. Continue with resume=true.")
            self.signals.deliver(signal)
            self.status = before

    def keep(self, model: PyTree, step: int) -> None:
        """Makes `model` what `nt.load` returns from the next snapshot on."""
        self._model, self._best_step = model, step

    def summary(self, metrics: dict[str, float]) -> dict[str, Any]:
        workspace = self.workspace
        summary = {
            "status": self.status,
            "steps": self.step,
            "skipped_steps": 0,
            "best_step": self._best_step or None,
            "metrics": metrics,
            "compile_s": workspace.compile_s,
            "wall_s": time.perf_counter() - self._started,
            **self.log.medians(),
            "peak_bytes": workspace.meter.peak_bytes(),
            "warmup_peak_bytes": None,
            "planning_peak_bytes": None,
            "memory_wait_s": workspace.allocator.waited_s,
            "predicted_bytes": workspace.plan["predicted_bytes"],
            "budget_bytes": workspace.budget_bytes,
            "plans": workspace.plans,
        }
        return self.log.write_summary(summary)

    def _save(self) -> None:
        self._saved_at = time.perf_counter()
        self.log.flush()
        if self._folder and self._results:
            facts = {"step": self._results_step, "method": METHOD, "identity": self._identity}
            # With this, a resume by `nt.fit` gets as far as saying what does not match.
            facts["best_step"] = 0
            tree, keep = {"rounds": self._results}, self._options.keep_snapshots
            with self.log.writing(self.step, "snapshots"):
                snapshots.write_snapshot(self._folder, tree, facts, keep)
        # While a resumed fit retraces its rounds, it passes through models that it had improved on.
        has_caught_up = self._results_step > self._stored_model_step or self.status == "finished"
        if self._folder and self._model is not None and has_caught_up:
            with self.log.writing(self.step, snapshots.MODEL_FILE):
                reached = self._results_step
                snapshots.write_model(self._folder, self._model, self._best_step, reached)

    def _restore(self, folder: Path) -> None:
        stored = Stored.find(folder, self.steps, lambda text: self.log.event(0, "warning", text))
        if stored is None:
            return
        if stored.facts.get("method") != METHOD:
            snapshots.require_same(["it was trained with task.method=gradient"])
        snapshots.require_same(changes.of_config(stored.facts["identity"], self._identity))
        rounds: dict[int, Result] = {}
        for name, tensor in stored.tensors.items():
            _, index, key = name.split(".")
            rounds.setdefault(int(index), {})[key] = tensor
        self._results = [rounds[index] for index in sorted(rounds)]
        self.step = self._results_step = stored.step
        self._stored_model_step = max(stored.model_step, stored.step)
        self.log.event(self.step, "resumed", "Resumed.")
