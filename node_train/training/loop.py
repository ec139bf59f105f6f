"""The training loop: feeds the engine, logs each update, validates and saves."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from . import progress as stored
from .devices import Devices
from .engine import Engine, seconds
from .evaluation import Evaluator
from .feed import Prefetcher
from .log import Log
from .options import FitOptions
from .progress import Progress
from .signals import StopSignals
from .update import SOLVE_FAILED, Stats

# How many times in a run the loss is timed without its gradient.
_FORWARD_TIMINGS = 20


class TrainingError(RuntimeError):
    """Training cannot go on. The last good state has been saved."""


def call_inputs(
    devices: Devices, batches: list[PyTree], done: int, rows: int, signal: int = 0
) -> tuple:
    """The batch and control arguments of one call, which has room for `rows` updates."""
    padded = batches + batches[-1:] * (rows - len(batches))
    control = np.zeros((rows, len(devices.local), 2), np.int32)
    control[: len(batches), :, 0] = done + 1 + np.arange(len(batches))[:, None]
    control[..., 1] = signal
    stack = (lambda x: x[None]) if rows == 1 else (lambda *x: np.stack(x))
    return devices.share_out((jax.tree.map(stack, *padded), control))


@dataclasses.dataclass
class Loop:
    engine: Engine
    log: Log
    options: FitOptions
    steps: int
    run_dir: Path | None
    validate: Evaluator | None
    progress: Progress
    status: str = "failed"
    _saved_step: int = -1

    def run(self, batches: Iterator[PyTree]) -> None:
        with StopSignals() as signals, contextlib.ExitStack() as profiling:
            feed = Prefetcher(self._calls(batches, signals))
            try:
                while not self._has_ended():
                    self._profile(profiling)
                    if self._advance(feed, signals) is None:
                        return
            finally:
                feed.close()
                self._save()

    def _has_ended(self) -> bool:
        if self.progress.step >= self.steps:
            self.status = "finished"
        elif self.progress.validations_since_best >= (self.options.patience or math.inf):
            self.status = "stopped_early"
            self.log.event(self.progress.step, "stop", "Validation has stopped improving.")
        return self.status != "failed"

    def _calls(self, batches: Iterator[PyTree], signals: StopSignals) -> Iterator[tuple]:
        done, rows = self.progress.step, self.engine.updates_per_call
        periods = [
            self.options.snapshot_every,
            *[self.options.validate_every] * bool(self.validate),
        ]
        devices = self.engine.arrangement.update.devices
        while done < self.steps:
            count = min(rows, self.steps - done, *(period - done % period for period in periods))
            if not (taken := list(itertools.islice(batches, count))):
                return
            yield len(taken), call_inputs(devices, taken, done, rows, signals.received)
            done += len(taken)

    def _profile(self, profiling: contextlib.ExitStack) -> None:
        if self.options.profile_steps and self.run_dir:
            first, last = self.options.profile_steps
            done, rows = self.progress.step, self.engine.updates_per_call
            if done >= last or done < first <= done + rows:
                profiling.close()
            if done < first <= done + rows:
                profiling.enter_context(jax.profiler.trace(self.run_dir / "profile"))

    def _advance(self, feed: Prefetcher, signals: StopSignals) -> Progress | None:
        """One call of the compiled update, and all that follows from it."""
        before, engine = self.progress, self.engine
        started = time.perf_counter()
        item = feed.take()
        data_s = time.perf_counter() - started
        if item is None:
            self.status = "out_of_data"
            self.log.event(before.step, "warning", "The batches ran out, so training ends here.")
            return None
        count, inputs = item
        state, rows, faults, call_s = engine.call(before.step, before.state, inputs)

        skipped, in_a_row = before.skipped, before.failures_in_a_row
        shared = {
            "step_s": call_s / count,
            "data_s": data_s / count,
            "updates_in_call": count,
            "warmup": engine.warming_up or self._is_profiled(before.step + count),
            "forward_s": self._time_forward(inputs, count),
            "peak_bytes": engine.meter.peak_bytes(),
        }
        for i, stats in enumerate(rows[:count]):
            record = self._record(before.step + i + 1, stats) | shared
            if stats.fault:
                record |= self._report_fault(record["step"], stats, np.asarray(faults)[i])
            skipped, in_a_row = skipped + bool(stats.fault), in_a_row + 1 if stats.fault else 0
            self.log.step(record, engine.budget_bytes)
        after = dataclasses.replace(
            before,
            parameters=state[0],
            optimiser_state=state[1],
            step=before.step + count,
            skipped=skipped,
            failures_in_a_row=in_a_row,
        )
        if self.validate and (
            after.step % self.options.validate_every == 0 or after.step == self.steps
        ):
            after = self._validated(after, self.validate)
        self.progress, last = after, rows[count - 1]

        if in_a_row >= self.options.max_failures or skipped == after.step == self.steps:
            raise TrainingError(self._advice(last))
        if not last.fault and after.step < self.steps:
            engine.adapt(after.step, after.state, inputs, last)
        if after.step % self.options.snapshot_every == 0:
            self._save()
        # Hosts must stop at the same step, so they go by the signal that the update passed round.
        devices = engine.arrangement.update.devices
        if signal := int(last.stop_signal) if devices.hosts > 1 else signals.received:
            self._save()
            self.status = "interrupted"
            self.log.event(after.step, "stop", "Interrupted. Continue with resume=true.")
            signals.deliver(signal)
            self.status = "failed"
        return after

    def _is_profiled(self, step: int) -> bool:
        span = self.options.profile_steps
        return bool(span and span[0] <= step <= span[1])

    def _time_forward(self, inputs: tuple, count: int) -> float | None:
        engine = self.engine
        period = max(4, self.steps // (_FORWARD_TIMINGS * count))
        # The first timing after compiling falls in the warm-up, and so stays out of the median.
        if engine.arrangement.forward is None or (engine.calls > 1 and engine.calls % period):
            return None
        engine.make_room()
        return seconds(engine.arrangement.forward, self.progress.parameters, *inputs)

    def _record(self, step: int, stats: Stats) -> dict[str, Any]:
        plan = self.engine.arrangement.plan
        evaluations, recomputation = self.engine.cost(stats)
        return {
            "step": step,
            "loss": None if stats.fault else stats.loss,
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
        saved = f" The last good state is in {self.run_dir}." if self.run_dir else ""
        return f"{self.progress.failures_in_a_row} updates in a row failed.{saved} {remedy}"

    def _validated(self, now: Progress, validate: Evaluator) -> Progress:
        parameters = self.engine.arrangement.update.devices.local_copy(now.parameters)
        self.engine.make_room()
        metrics = validate(parameters)
        if "loss" not in metrics:
            raise ValueError(
                f'validation must give a "loss" to minimise, but gave {list(metrics)}.'
            )
        self.log.event(now.step, "validation", metrics=metrics)
        if not metrics["loss"] < now.best_loss:
            return dataclasses.replace(now, validations_since_best=now.validations_since_best + 1)
        return dataclasses.replace(
            now,
            best_parameters=parameters,
            best_loss=metrics["loss"],
            best_step=now.step,
            validations_since_best=0,
        )

    def _save(self) -> None:
        step, engine = self.progress.step, self.engine
        try:
            # A snapshot must not be ahead of the log, or resuming would leave a gap there.
            self.log.flush()
            if self.run_dir is None or step == self._saved_step:
                return
            engine.make_room()
            update, keep = engine.arrangement.update, self.options.keep_snapshots
            stored.save(self.run_dir, self.progress, update, engine.execution(), keep)
            self._saved_step = step
        except OSError as error:
            message = f"Could not save a snapshot ({error}). The earlier ones are intact."
            with contextlib.suppress(OSError):
                self.log.event(step, "warning", message)
