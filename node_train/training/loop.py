"""Runs the training loop, which feeds the runner, records each update, validates and saves."""

import contextlib
import dataclasses
import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PyTree

from ..backend.footprint import may_run_out
from ..runs.folder import FORMAT_VERSION, plain
from ..runs.recorder import Recorder
from ..runs.records import StepRecord
from ..runs.snapshots import MODEL_FILE
from . import resume
from .backup import device_copy, is_lost
from .batches import Inputs, Prefetcher, runs_of_one_shape
from .runner import Outcome, Runner
from .state import TrainState
from .stats import SOLVE_FAILED, Stats

OnStep = Callable[[dict[str, Any], PyTree], Any]

# How often a run that waits for a batch looks for a stop signal.
_POLL_S = 0.1
# Hosts agree on where to stop through an update, so they give a slow loader this long to feed one.
_HOSTS_GRACE_S = 10.0
# Scores that are closer than this differ only by rounding, as on another machine.
_SAME_SCORE = 1e-3


class TrainingError(RuntimeError):
    """Raised when training cannot go on. The last good state has been saved."""


class _Call(NamedTuple):
    updates: int
    inputs: Inputs


class Loop:
    """Trains until the last step or a reason to stop, and stores `metadata` in each snapshot."""

    def __init__(
        self,
        runner: Runner,
        recorder: Recorder,
        on_step: OnStep | None,
        metadata: Mapping[str, Any],
    ) -> None:
        self._runner, self._recorder = runner, recorder
        self._on_step, self._metadata = on_step, metadata
        self._options, self._devices = runner.setup.options, runner.setup.devices
        self._validates = "validation" in runner.setup.evaluations
        self._steps, self._saved_step, self._waited_s = recorder.steps, -1, 0.0
        self._shape: str | None = None

    def run(self, batches: Iterator[PyTree]) -> str:
        """Train until the run ends, and return the status that summary.json gives for that."""
        with contextlib.ExitStack() as profiling:
            feed = Prefetcher(self._calls(batches))
            try:
                best = self._runner.progress.best
                if best and (self._runner.step < self._steps or self._is_unvalidated):
                    self._score_best_again(best)
                status = self._status(None)
                while status is None:
                    self._profile(profiling)
                    status = self._status(self._advance(feed))
                self._validate_last()
                return status
            finally:
                feed.close()
                self._save()

    def score(self, name: str, state: TrainState) -> dict[str, float]:
        """Return the scores of the evaluation `name`, and warn of any that is not finite."""
        scores = self._runner.score(name, state)
        if name == "validation" and "loss" not in scores:
            raise ValueError(f'validation must give a "loss" to minimise, but gave {list(scores)}.')
        if bad := [key for key, value in scores.items() if not math.isfinite(value)]:
            self._recorder.warn(
                self._runner.step,
                f"The {name} {', '.join(bad)} is not finite. Its solves may have failed or run "
                "into max_steps, or its data may hold NaN.",
            )
        return scores

    def _score_best_again(self, best: TrainState) -> None:
        """Validate a resumed run's best model again, and update the record of it."""
        # The stored score may be of other data or another measure, and so not be comparable.
        counters = self._runner.progress.counters
        loss = self.score("validation", best)["loss"] if self._validates else math.inf
        name = f"The best model so far, of step {counters.best_step},"
        if not math.isfinite(loss):
            message = f"{name} has no validation score now, so it is no longer the result."
            self._runner.keep_best(None, best_loss=math.inf, best_step=0, validations_since_best=0)
        elif not math.isclose(loss, counters.best_loss, rel_tol=_SAME_SCORE):
            message = f"{name} now has a validation loss of {loss:.4g}."
            self._runner.keep_best(best, best_loss=loss, validations_since_best=0)
        else:
            return
        self._recorder.event(counters.step, "changed", message)

    @property
    def _is_unvalidated(self) -> bool:
        counters = self._runner.progress.counters
        return self._validates and counters.step > max(counters.validated_step, counters.best_step)

    def _validate_last(self) -> None:
        """Let the last weights compete for the result, whatever has ended the run.

        An interrupted run has not ended: an extra validation would change what its resume does.
        """
        if self._is_unvalidated:
            self._validate()

    def _status(self, stopped_as: str | None) -> str | None:
        """Return how the run has ended, or None if it goes on."""
        counters = self._runner.progress.counters
        is_stale = counters.validations_since_best >= (self._options.patience or math.inf)
        if counters.step >= self._steps:
            return "finished"
        if is_stale and not stopped_as:
            self._recorder.event(counters.step, "stop", "Validation has stopped improving.")
            return "stopped_early"
        return stopped_as

    def _calls(self, batches: Iterator[PyTree]) -> Iterator[_Call]:
        done, rows = self._runner.step, self._runner.run_plan.updates_per_call
        periods = [self._options.snapshot_every]
        if self._validates:
            periods.append(self._options.validate_every)
        wanted = itertools.islice(batches, max(self._steps - done, 0))
        for signature, stretch in runs_of_one_shape(wanted):
            while True:
                count = min(rows, *(period - done % period for period in periods))
                if not (taken := list(itertools.islice(stretch, count))):
                    break
                signal = self._recorder.signals.received
                inputs = Inputs.on_host(self._devices, taken, done, rows, signal, signature)
                # A batch that reached a GPU during a call would land above that call's workspace,
                # and could leave no gap large enough for the next call's.
                is_placed_ahead = not self._devices.is_accelerator
                yield _Call(len(taken), inputs.placed(self._devices) if is_placed_ahead else inputs)
                done += len(taken)

    def _profile(self, profiling: contextlib.ExitStack) -> None:
        if self._options.profile_steps and self._recorder.folder:
            first, last = self._options.profile_steps
            done, rows = self._runner.step, self._runner.run_plan.updates_per_call
            if done >= last or done < first <= done + rows:
                profiling.close()
            if done < first <= done + rows:
                profiling.enter_context(self._recorder.profiling())

    def _next_call(self, feed: Prefetcher) -> _Call | None:
        """Wait for the inputs of the next call, and handle any stop signal meanwhile."""
        grace_s, quiet_at = _HOSTS_GRACE_S if self._devices.hosts > 1 else 0, time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return feed.take(_POLL_S)
            if not (signal := self._recorder.signals.received):
                quiet_at = time.monotonic()
            elif time.monotonic() - quiet_at >= grace_s:
                self._recorder.interrupt(self._runner.step, signal, self._save)

    def _advance(self, feed: Prefetcher) -> str | None:
        """Make one call of the compiled update, and return a status if that ends the run."""
        runner, recorder, started = self._runner, self._recorder, time.perf_counter()
        if (call := self._next_call(feed)) is None:
            recorder.warn(runner.step, "The batches ran out, so training ends here.")
            return "out_of_data"
        data_s = time.perf_counter() - started
        outcome = runner.update(call.inputs, call.updates)
        records = self._records(outcome, data_s)
        if call.inputs.signature != self._shape:
            self._shape = call.inputs.signature
            records[0] = dataclasses.replace(records[0], batch=self._shape)
        step, last, counters = runner.step, outcome.stats[-1], runner.progress.counters
        is_validated = step % self._options.validate_every == 0 or step == self._steps
        try:
            if self._validates and is_validated:
                records[-1] = dataclasses.replace(records[-1], validation=self._validate())
        finally:
            for record in records:
                recorder.step(record)

        is_stopped = self._tell_user(records)
        is_last = is_stopped or step == self._steps
        recorder.show(records[-1], is_last=is_last)
        has_only_failed = counters.skipped == step == self._steps
        if has_only_failed or counters.failures_in_a_row >= self._options.max_failures:
            self._validate_last()
            self._save()
            raise TrainingError(self._advice(last))
        if is_stopped:
            recorder.event(step, "stop", "on_step asked to stop.")
        elif not (last.fault or is_last):
            runner.adapt(call.inputs, last)
        if step % self._options.snapshot_every == 0:
            self._save()
        # Hosts must stop at the same step, so they go by the signal that the update passed round.
        if (
            signal := int(last.stop_signal)
            if self._devices.hosts > 1
            else recorder.signals.received
        ):
            recorder.interrupt(step, signal, self._save)
        return "stopped_early" if is_stopped else None

    def _records(self, outcome: Outcome, data_s: float) -> list[StepRecord]:
        """Return a record for each update of the call that has just been made."""
        runner, count, records = self._runner, len(outcome.stats), []
        waited_s, self._waited_s = runner.memory.waited_s - self._waited_s, runner.memory.waited_s
        first, last = self._options.profile_steps or (0, 0)
        plan, peak_bytes = runner.run_plan.plan, runner.memory.peak_bytes()
        for i, stats in enumerate(outcome.stats):
            step = runner.step - count + i + 1
            fault = (
                self._fault(step, stats, np.asarray(outcome.sample_faults)[i])
                if stats.fault
                else {}
            )
            record = StepRecord(
                step=step,
                loss=None if stats.fault else stats.loss,
                metrics=plain(stats.metrics) or None,
                gradient_norm=plain(stats.gradient_norm),
                learning_rate=plain(stats.learning_rate),
                checkpoints=plan.checkpoints,
                predicted_bytes=plan.predicted_bytes,
                step_s=outcome.call_s / count,
                data_s=data_s / count,
                memory_wait_s=waited_s / count,
                updates_in_call=count,
                warmup=runner.is_warming_up or first <= runner.step <= last,
                forward_s=outcome.forward_s,
                peak_bytes=peak_bytes,
                **self._solver_figures(stats),
                **fault,
            )
            records.append(record)
        return records

    def _solver_figures(self, stats: Stats) -> dict[str, Any]:
        if not (longest := int(stats.solver_steps_max)):
            return {}  # The loss returns no solution to read them from.
        evaluations, again = self._runner.run_plan.cost(longest, int(stats.accepted_steps_max))
        return {
            "solver_steps_mean": stats.solver_steps_mean,
            "solver_steps_max": longest,
            "accepted_steps_mean": stats.accepted_steps_mean,
            "rejected_steps_mean": stats.solver_steps_mean - stats.accepted_steps_mean,
            "field_evaluations_derived": evaluations,
            "recomputation_derived": again,
        }

    def _fault(self, step: int, stats: Stats, faults: np.ndarray) -> dict[str, Any]:
        samples = stats.samples_at_fault(faults, self._runner.progress.counters.gap_flags)
        reason, cause = "not_finite", "the loss or gradient is not finite"
        if stats.fault == SOLVE_FAILED:
            reason, cause = "solve_failed", "a solve failed"
        where = f" (samples {str(samples[:10])[1:-1]} of the batch)" if samples else ""
        self._recorder.warn(step, f"No update, because {cause}{where}.")
        return {"skipped": True, "skip_reason": reason, "failed_samples": samples}

    def _tell_user(self, records: list[StepRecord]) -> bool:
        """Call `on_step`. Returns whether it asks to stop."""
        if self._on_step is None:
            return False
        state = self._devices.local_copy(self._runner.progress.state.of_model())
        # The user may keep the model, and the next call must not overwrite it then.
        state = device_copy(state) if self._runner.run_plan.donates else state
        model = self._runner.setup.update.layout.model(state)
        rows = (plain({"version": FORMAT_VERSION} | record.to_json()) for record in records)
        answers = [self._on_step(row, model) for row in rows]
        # Only True: a tracker's `log` may well return something else that is truthy.
        is_asked = any(
            x is True or (getattr(x, "dtype", None) == np.bool_ and bool(x)) for x in answers
        )
        return self._devices.any_host(is_asked)

    def _advice(self, stats: Stats) -> str:
        if stats.cut_short:
            remedy = (
                "Solves run into max_steps: raise it or max_steps_ceiling, loosen the tolerances, "
                "or try a stiff solver."
            )
        else:
            remedy = "Check the named samples for NaN, lower the learning rate, or clip gradients."
        is_saved = self._saved_step == self._runner.step
        saved = f" The last good state is in {self._recorder.folder}." if is_saved else ""
        failures = self._runner.progress.counters.failures_in_a_row
        return f"{failures} updates in a row failed.{saved} {remedy}"

    def _validate(self) -> dict[str, float]:
        runner, now = self._runner, self._runner.progress
        state = self._devices.local_copy(now.state.to_score())
        self._recorder.validation(runner.step, scores := self.score("validation", state))
        best, counters = (
            now.best,
            {"validations_since_best": now.counters.validations_since_best + 1},
        )
        if (loss := scores["loss"]) < now.counters.best_loss:
            best = state
            counters = {"best_loss": loss, "best_step": runner.step, "validations_since_best": 0}
        runner.keep_best(best, validated_step=runner.step, **counters)
        # A snapshot of this step, if there is one, does not know of this validation.
        self._saved_step = -1
        return scores

    def _save(self) -> None:
        runner, recorder = self._runner, self._recorder
        if recorder.folder is None or runner.step == self._saved_step:
            return
        with may_run_out():
            runner.recover()
        if is_lost(runner.progress.state):
            message = "The failed call consumed the state. Resume from the last snapshot."
            recorder.warn(runner.step, message)
            return
        metadata = {**self._metadata, resume.PLANS: runner.plans_to_store()}
        update = runner.run_plan.update
        runner.memory.run(lambda: resume.save(recorder, update, runner.progress, metadata))
        if not recorder.unsaved.keys() & {"snapshots", MODEL_FILE}:
            self._saved_step = runner.step
