"""The training loop: feeds the engine, logs each update, validates and saves."""

import contextlib
import dataclasses
import functools
import itertools
import math
import queue
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..planning.exhaustion import may_run_out
from ..runs.folder import plain
from ..runs.log import Log
from ..runs.snapshots import MODEL_FILE
from .engine import Engine, Outcome
from .feed import Inputs, Prefetcher, runs_of_one_shape
from .figures import SOLVE_FAILED, Stats
from .keeper import Keeper
from .lifeline import Repeat, copied, is_lost, on_host
from .run_plan import seconds
from .signals import StopSignals
from .state import Progress, TrainState

OnStep = Callable[[dict[str, Any], PyTree], Any]

# How many times in a run the loss is timed without its gradient.
_FORWARD_TIMINGS = 20
# How often a run that waits for a batch looks for a stop signal.
_POLL_S = 0.1
# Hosts agree on where to stop through an update, so they give a slow loader this long to feed one.
_HOSTS_GRACE_S = 10.0
# Scores that are closer than this differ only by rounding, as on another machine.
_SAME_SCORE = 1e-3


class TrainingError(RuntimeError):
    """Training cannot go on. The last good state has been saved."""


class _Call(NamedTuple):
    updates: int
    inputs: Inputs
    # Only if the engine may need it, as it keeps the host's batches alive.
    repeat: Repeat | None


def _host_bytes(batches: list[PyTree]) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(batches))


@dataclasses.dataclass
class Loop:
    engine: Engine
    keeper: Keeper
    log: Log
    steps: int
    run_dir: Path | None
    on_step: OnStep | None
    progress: Progress
    # None while it is running, and if it fails.
    status: str | None = None
    _saved_step: int = -1
    _waited_s: float = 0.0

    def __post_init__(self) -> None:
        self._options, self._devices = self.engine.job.options, self.engine.job.update.devices
        self._validates = "validation" in self.engine.job.evaluations

    def run(self, batches: Iterator[PyTree]) -> None:
        with StopSignals() as signals, contextlib.ExitStack() as profiling:
            feed = Prefetcher(self._calls(batches, signals))
            try:
                if self.progress.best and self.progress.counters.step < self.steps:
                    self._score_best_again(self.progress.best)
                while not self._has_ended():
                    self._profile(profiling)
                    self._advance(feed, signals)
            finally:
                feed.close()
                self._save()

    def score(self, name: str, state: TrainState) -> dict[str, float]:
        """The evaluation of that name, with a warning of scores that are not finite."""
        scores = self.engine.score(self.progress.counters.step, name, state)
        if bad := [key for key, value in scores.items() if not math.isfinite(value)]:
            self.log.event(
                self.progress.counters.step,
                "warning",
                f"The {name} {', '.join(bad)} is not finite. Its solves may have failed or run "
                "into max_steps, or its data may hold NaN.",
            )
        return scores

    def _score_best_again(self, best: TrainState) -> None:
        """A stored score may be of other data or another measure, and so not be comparable."""
        counters = self.progress.counters
        loss = self._validation_scores(best)["loss"] if self._validates else math.inf
        name = f"The best model so far, of step {counters.best_step},"
        if not math.isfinite(loss):
            message = f"{name} has no validation score now, so it is no longer the result."
            self.progress = dataclasses.replace(self.progress, best=None).counted(
                best_loss=math.inf, best_step=0, validations_since_best=0
            )
        elif not math.isclose(loss, counters.best_loss, rel_tol=_SAME_SCORE):
            message = f"{name} now has a validation loss of {loss:.4g}."
            self.progress = self.progress.counted(best_loss=loss, validations_since_best=0)
        else:
            return
        self.log.event(counters.step, "changed", message)

    def _stop(self, status: str, kind: str, message: str) -> None:
        self.status = status
        self.log.event(self.progress.counters.step, kind, message)

    def _has_ended(self) -> bool:
        counters, patience = self.progress.counters, self._options.patience or math.inf
        if counters.step >= self.steps:
            self.status = "finished"
        elif self.status is None and counters.validations_since_best >= patience:
            self._stop("stopped_early", "stop", "Validation has stopped improving.")
        return self.status is not None

    def _calls(self, batches: Iterator[PyTree], signals: StopSignals) -> Iterator[_Call]:
        done, rows = self.progress.counters.step, self.engine.run_plan.updates_per_call
        periods = [self._options.snapshot_every, *[self._options.validate_every] * self._validates]
        wanted = itertools.islice(batches, max(self.steps - done, 0))
        may_repeat = self.engine.may_repeat_calls
        for signature, stretch in runs_of_one_shape(wanted):
            while True:
                count = min(rows, *(period - done % period for period in periods))
                if not (taken := list(itertools.islice(stretch, count))):
                    break
                make = functools.partial(
                    Inputs.of, self._devices, taken, done, rows, signals.received, signature
                )
                repeat = Repeat(make, _host_bytes(taken)) if may_repeat else None
                yield _Call(len(taken), make(), repeat)
                done += len(taken)

    def _profile(self, profiling: contextlib.ExitStack) -> None:
        if self._options.profile_steps and self.run_dir:
            first, last = self._options.profile_steps
            done, rows = self.progress.counters.step, self.engine.run_plan.updates_per_call
            if done >= last or done < first <= done + rows:
                profiling.close()
            if done < first <= done + rows:
                jax.profiler.start_trace(self.run_dir / "profile")
                profiling.callback(self._write_profile)

    def _write_profile(self) -> None:
        with self.log.writing(self.progress.counters.step, "profile"):
            try:
                jax.profiler.stop_trace()
            except jax.errors.JaxRuntimeError as error:
                raise OSError(str(error)) from error  # This is how XLA reports a full disk.

    def _next_call(self, feed: Prefetcher, signals: StopSignals) -> _Call | None:
        """Waits for the loader, however long it takes, but not with a stop signal pending."""
        grace_s, quiet_at = _HOSTS_GRACE_S * (self._devices.hosts > 1), time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return feed.take(_POLL_S)
            if not signals.received:
                quiet_at = time.monotonic()
            elif time.monotonic() - quiet_at >= grace_s:
                self._interrupt(signals, signals.received)

    def _interrupt(self, signals: StopSignals, signal: int) -> None:
        self._save()
        before = self.status
        self._stop("interrupted", "stop", "Interrupted. Continue with resume=true.")
        signals.deliver(signal)
        self.status = before

    def _advance(self, feed: Prefetcher, signals: StopSignals) -> None:
        """One call of the compiled update, and all that follows from it."""
        started = time.perf_counter()
        call = self._next_call(feed, signals)
        data_s = time.perf_counter() - started
        if call is None:
            self._stop("out_of_data", "warning", "The batches ran out, so training ends here.")
            return
        count, inputs = call.updates, call.inputs
        outcome = self.engine.call(self.progress.counters.step, self.progress.state, inputs)
        lines = self._take_in(outcome, inputs, count, data_s)
        self.engine.moved_on(call.repeat)
        step, last = self.progress.counters.step, outcome.stats[count - 1]

        is_stopped = self._tell_user(lines)
        is_last = is_stopped or step == self.steps
        if self._validates and (step % self._options.validate_every == 0 or is_last):
            self._validate()
        self.log.show(lines[-1], self.engine.budget_bytes, is_last)
        counters = self.progress.counters
        if counters.failures_in_a_row >= self._options.max_failures or (
            counters.skipped == step == self.steps
        ):
            self._save()
            raise TrainingError(self._advice(last))
        if is_stopped:
            self._stop("stopped_early", "stop", "on_step asked to stop.")
        elif not (last.fault or is_last):
            self.engine.plans.adapt(step, self.progress.state, inputs, last)
        if step % self._options.snapshot_every == 0:
            self._save()
        # Hosts must stop at the same step, so they go by the signal that the update passed round.
        if signal := int(last.stop_signal) if self._devices.hosts > 1 else signals.received:
            self._interrupt(signals, signal)

    def _take_in(
        self, outcome: Outcome, inputs: Inputs, count: int, data_s: float
    ) -> list[dict[str, Any]]:
        """Log each update of a call, and move on to its state. Returns the logged lines."""
        engine, before = self.engine, self.progress.counters
        forward_s = self._time_forward(outcome.state, inputs, count)
        waited_s, self._waited_s = (
            engine.allocator.waited_s - self._waited_s,
            engine.allocator.waited_s,
        )
        shared = {
            "step_s": outcome.call_s / count,
            "data_s": data_s / count,
            "memory_wait_s": waited_s / count,
            "updates_in_call": count,
            "warmup": engine.warming_up or self._is_profiled(before.step + count),
            "forward_s": forward_s,
            "peak_bytes": engine.meter.peak_bytes(),
        }
        skipped, in_a_row, lines = before.skipped, before.failures_in_a_row, []
        for i, stats in enumerate(outcome.stats[:count]):
            record = self._record(before.step + i + 1, stats) | shared
            if stats.fault:
                faults = np.asarray(outcome.sample_faults)[i]
                record |= self._report_fault(record["step"], stats, faults)
            skipped, in_a_row = skipped + bool(stats.fault), in_a_row + 1 if stats.fault else 0
            lines.append(self.log.step(record))
        counters = dataclasses.replace(
            before, step=before.step + count, skipped=skipped, failures_in_a_row=in_a_row
        )
        self.progress = Progress(outcome.state, self.progress.best, counters)
        return lines

    def _tell_user(self, lines: list[dict[str, Any]]) -> bool:
        """Call `on_step`. Returns whether it asks to stop."""
        if self.on_step is None:
            return False
        state = self._devices.local_copy(self.progress.state.of_model())
        # The user may keep the model, and the next call must not overwrite it then.
        state = copied(state) if self.engine.run_plan.donates else state
        model = self.engine.job.update.anatomy.model(state)
        # Copies, as the lines have not been written yet.
        answers = [self.on_step(plain(line), model) for line in lines]
        # Only True: a tracker's `log` may well return something else that is truthy.
        is_asked = any(
            x is True or (getattr(x, "dtype", None) == np.bool_ and bool(x)) for x in answers
        )
        return self._devices.any_host(is_asked)

    def _is_profiled(self, step: int) -> bool:
        span = self._options.profile_steps
        return bool(span and span[0] <= step <= span[1])

    def _time_forward(self, state: TrainState, inputs: Inputs, count: int) -> float | None:
        engine, forward = self.engine, self.engine.run_plan.forward
        period = max(4, self.steps // (_FORWARD_TIMINGS * count))
        # The first timing after compiling falls in the warm-up, and so stays out of the median.
        if forward is None or (engine.calls > 1 and engine.calls % period):
            return None
        with may_run_out():
            return engine.allocator.run(
                lambda: seconds(forward, state, inputs), keep_nothing=engine.warming_up
            )
        return None

    def _record(self, step: int, stats: Stats) -> dict[str, Any]:
        plan = self.engine.run_plan.plan
        evaluations, recomputation = self.engine.plans.cost(stats)
        return {
            "step": step,
            "loss": None if stats.fault else stats.loss,
            **({"metrics": plain(stats.metrics)} if stats.metrics else {}),
            "skipped": bool(stats.fault),
            "solver_steps_mean": stats.solver_steps_mean,
            "solver_steps_max": int(stats.solver_steps_max),
            "accepted_steps_mean": stats.accepted_steps_mean,
            "rejected_steps_mean": stats.solver_steps_mean - stats.accepted_steps_mean,
            "field_evaluations_derived": evaluations,
            "recomputation_derived": recomputation,
            "checkpoints": plan.checkpoints,
            "predicted_bytes": plan.predicted_bytes,
        }

    def _report_fault(self, step: int, stats: Stats, faults: np.ndarray) -> dict[str, Any]:
        samples = np.flatnonzero(faults == stats.fault).tolist()
        cause = (
            "a solve failed"
            if stats.fault == SOLVE_FAILED
            else "the loss or gradient is not finite"
        )
        where = f" (samples {str(samples[:10])[1:-1]} of the batch)" if samples else ""
        self.log.event(step, "warning", f"No update, because {cause}{where}.")
        reason = "solve_failed" if stats.fault == SOLVE_FAILED else "not_finite"
        return {"skip_reason": reason, "failed_samples": samples}

    def _advice(self, stats: Stats) -> str:
        if stats.cut_short:
            remedy = (
                "Solves run into max_steps: raise it or max_steps_ceiling, loosen the tolerances, "
                "or try a stiff solver."
            )
        else:
            remedy = "Check the named samples for NaN, lower the learning rate, or clip gradients."
        is_saved = self._saved_step == self.progress.counters.step
        saved = f" The last good state is in {self.run_dir}." if is_saved else ""
        failures = self.progress.counters.failures_in_a_row
        return f"{failures} updates in a row failed.{saved} {remedy}"

    def _validation_scores(self, state: TrainState) -> dict[str, float]:
        metrics = self.score("validation", state)
        if "loss" not in metrics:
            raise ValueError(
                f'validation must give a "loss" to minimise, but gave {list(metrics)}.'
            )
        return metrics

    def _validate(self) -> None:
        now, counters = self.progress, self.progress.counters
        state = self._devices.local_copy(now.state.of_model())
        metrics = self._validation_scores(state)
        self.log.validation(counters.step, metrics)
        if metrics["loss"] < counters.best_loss:
            best = on_host(state) if self._devices.has_own_memory else state
            self.progress = dataclasses.replace(now, best=best).counted(
                best_loss=metrics["loss"], best_step=counters.step, validations_since_best=0
            )
        else:
            self.progress = now.counted(validations_since_best=counters.validations_since_best + 1)

    def _save(self) -> None:
        step, run_dir = self.progress.counters.step, self.run_dir
        # A snapshot should not be ahead of the log, or resuming would leave a gap there.
        self.log.flush()
        if run_dir is None or step == self._saved_step:
            return
        state = self.progress.state
        with may_run_out():
            state = self.engine.intact(step, state)
        if is_lost(state):
            message = "The failed call consumed the state. Resume from the last snapshot."
            self.log.event(step, "warning", message)
            return
        self.progress = dataclasses.replace(self.progress, state=state)
        execution = self.engine.plans.execution()
        self.engine.allocator.run(
            lambda: self.keeper.save(run_dir, self.progress, execution, self.log)
        )
        if not self.log.unsaved.keys() & {"snapshots", MODEL_FILE}:
            self._saved_step = step
