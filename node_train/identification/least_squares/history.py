"""The rounds that a least-squares fit has finished, which are its snapshot.

A fit is a fixed series of rounds, each a few iterations long. With the result of every finished
round, a resumed run retraces its choices at no cost and ends with the same model.
"""

import contextlib
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ...runs import changes, migrations, snapshots
from ...runs.recorder import Recorder
from ...runs.records import LEAST_SQUARES, StepRecord, Summary
from .simulator_cache import SimulatorCache

Result = dict[str, np.ndarray]
_SAVE_INTERVAL_S = 5.0


class OutOfSteps(Exception):
    """The run has made as many iterations as it may."""


class History:
    """`identity` holds all that the rounds depend on, which a resumed run must not change."""

    summary: Summary

    def __init__(
        self, recorder: Recorder, simulators: SimulatorCache, identity: dict[str, Any]
    ) -> None:
        self.recorder, self.simulators, self._identity = recorder, simulators, identity
        self.step, self.steps = 0, recorder.steps
        # A resumed run keeps the settings that it began with, as it retraces its rounds.
        self.search = migrations.SearchSettings()
        self._results: list[Result] = []
        self._replayed = self._results_step = self._best_step = 0
        self._model: PyTree = None
        self._metrics: dict[str, float] = {}
        # The step at which the model in the folder was written, if this run is a resumed one.
        self._stored_model_step = -1
        self._saved_at = self._ticked_at = time.perf_counter()
        if recorder.stored:
            self._restore(recorder.stored)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """From the first plan on, the folder is written to and a signal lets the run save."""
        with self.recorder.recording(self.step):
            try:
                yield
            finally:
                self._save()
                self.summary = self.recorder.finish(
                    self.step,
                    self.simulators.memory,
                    best_step=self._best_step or None,
                    metrics=self._metrics,
                    compile_s=self.simulators.compile_s,
                )

    def finish(self, metrics: dict[str, float]) -> None:
        self.recorder.status, self._metrics = "finished", metrics

    def round(self, name: str, compute: Callable[[], Result]) -> Result:
        """`compute()`, or what the round of that name gave before the run was resumed."""
        self._act_on_signal()
        checksum, known = np.array(zlib.crc32(name.encode())), self._results[self._replayed :]
        if known and known[0].get("name", checksum) != checksum:
            # Another release searched in another order, so its later rounds answer other questions.
            del self._results[self._replayed :]
        if self._replayed == len(self._results):
            if self.step >= self.steps:
                raise OutOfSteps
            self.restart_clock()
            self._results.append(self.simulators.memory.run(compute) | {"name": checksum})
            self._results_step = self.step
            if time.perf_counter() - self._saved_at > _SAVE_INTERVAL_S:
                self._save()
        self._replayed += 1
        return self._results[self._replayed - 1]

    def restart_clock(self) -> None:
        self._ticked_at = time.perf_counter()

    def iteration(self, stage: str, loss: float, solver_steps: int) -> None:
        """Records one iteration, and acts on a signal that came during it."""
        self.step += 1
        record = StepRecord(
            step=self.step,
            stage=stage,
            loss=loss,
            solver_steps_mean=solver_steps,
            solver_steps_max=solver_steps,
            accepted_steps_mean=solver_steps,
            rejected_steps_mean=0,
            predicted_bytes=self.simulators.predicted_bytes,
            step_s=time.perf_counter() - self._ticked_at,
            peak_bytes=self.simulators.memory.peak_bytes(),
        )
        self.recorder.step(record)
        self.recorder.show(record)
        self._act_on_signal()
        self.restart_clock()

    def _act_on_signal(self) -> None:
        if signal := self.recorder.signals.received:
            self.recorder.interrupt(self.step, signal, self._save)

    def keep(self, model: PyTree, step: int) -> None:
        """Makes `model` what `nt.load` returns from the next snapshot on."""
        self._model, self._best_step = model, step

    def _save(self) -> None:
        self._saved_at, reached = time.perf_counter(), self._results_step
        if self._results:
            metadata = {"step": reached, "method": LEAST_SQUARES, "identity": self._identity}
            metadata["search"] = self.search._asdict()
            if self._model is not None:
                metadata |= snapshots.description(self._model)
            self.recorder.save_snapshot({"rounds": self._results, "model": self._model}, metadata)
        # While a resumed fit retraces its rounds, it passes through models that it had improved on.
        has_caught_up = reached > self._stored_model_step or self.recorder.status == "finished"
        if self._model is not None and has_caught_up:
            reached = max(reached, self._stored_model_step)
            self.recorder.save_model(self._model, self._best_step, reached)

    def _restore(self, stored: snapshots.Stored) -> None:
        if stored.metadata.get("method") != LEAST_SQUARES:
            snapshots.require_same(["it was trained with task.method=gradient"])
        snapshots.require_same(changes.of_config(stored.metadata["identity"], self._identity))
        self.search = migrations.search_settings(stored.metadata)
        rounds: dict[int, Result] = {}
        for name, tensor in stored.tensors.items():
            if name.startswith("rounds."):
                _, index, key = name.split(".")
                rounds.setdefault(int(index), {})[key] = tensor
        self._results = [rounds[index] for index in sorted(rounds)]
        self.step = self._results_step = stored.step
        self._stored_model_step = max(stored.model_step, stored.step)
        self.recorder.say(f"step {self.step}: Resumed.")
