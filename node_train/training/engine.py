"""Keeps a compiled update that suits the budget, as solves get harder or memory runs out."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..planning import BudgetError, strategies
from ..planning.budget import format_bytes
from ..planning.program import device_bytes
from .arrangement import Arrangement, Request, arrange
from .folder import write_json
from .log import Log
from .memory import PeakMeter
from .options import FitOptions
from .update import Stats, Update

_WARMUP_CALLS = 3
# Plan again when solves are this much longer than planned for, and that costs recomputation.
_GROWTH = 2.0
_NEAR_MAX_STEPS = 0.8
_MAX_STEPS_FACTOR = 4
_AFTER_OUT_OF_MEMORY = 0.7


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def seconds(executable: Callable, *args: Any) -> float:
    started = time.perf_counter()
    jax.block_until_ready(executable(*args))
    return time.perf_counter() - started


class Engine:
    arrangement: Arrangement

    def __init__(
        self, update: Update, request: Request, options: FitOptions, log: Log, run_dir: Path | None
    ) -> None:
        self.update, self._options, self._log, self._run_dir = update, options, log, run_dir
        self.request, self.budget_bytes = request, request.budget_bytes
        self.meter = PeakMeter(update.devices.local)
        self.compile_s, self.plans, self.calls = 0.0, 0, 0
        self.planned_steps = 0
        self.updates_per_call = 1
        self._warned_of: int | None = None

    @property
    def warming_up(self) -> bool:
        return self.calls <= _WARMUP_CALLS

    def plan(self, state: tuple, inputs: tuple, **changes: Any) -> None:
        """Compile an update for the standing request, with `changes` for this once."""
        request = dataclasses.replace(self.request, **changes)
        shown = self._options.progress and self.update.devices.is_writer
        self.arrangement = arrange(self.update, state, inputs, request, shown)
        self.compile_s += self.arrangement.compile_s
        self.planned_steps = self.arrangement.plan.solver_steps or 0
        self.calls, self.updates_per_call = 0, len(inputs[1])
        self._cost = functools.lru_cache(maxsize=256)(self._derive_cost)

    def plan_json(self) -> dict[str, Any]:
        return self.arrangement.plan.to_json() | {
            "budget_bytes": self.budget_bytes,
            "splits": self.arrangement.update.splits,
            "updates_per_call": self.updates_per_call,
            "devices": self.update.devices.count,
        }

    def announce(self, step: int, reason: str | None) -> None:
        self.plans += 1
        if self._run_dir:
            write_json(self._run_dir / "plan.json", self.plan_json())
        self._log.event(step, "plan", reason, plan=self.plan_json())
        self._log.say(str(self.arrangement.plan))

    def execution(self) -> dict[str, Any]:
        """What a resumed run needs to repeat this one's arithmetic."""
        return self.arrangement.recipe() | {
            "settings": self.settings(),
            "budget_bytes": self.budget_bytes,
            "planned_steps": self.planned_steps,
            "updates_per_call": self.updates_per_call,
        }

    def settings(self) -> list[Any]:
        options = self._options
        named = isinstance(options.strategy, str)
        strategy = options.strategy if named else strategies.to_json(options.strategy)  # pyright: ignore
        chosen = [strategy, options.checkpoints, options.splits, options.updates_per_call]
        return [*chosen, self.update.devices.count, self.update.samples]

    def make_room(self) -> None:
        plan = self.arrangement.plan
        self.meter.make_room(plan.predicted_bytes, self.budget_bytes - plan.margin_bytes)

    def call(self, step: int, state: tuple, inputs: tuple) -> tuple:
        """Run the update. Returns the new state, the stats and faults of each, and the time."""
        while True:
            try:
                if self.calls == 0:
                    # The first call also loads code and starts threads, which no budget covers.
                    self.meter.expect(self.arrangement.plan.predicted_bytes)
                    seconds(self.arrangement.plan.step, *state, *inputs)
                    self.meter.rebase(device_bytes((state, inputs)))
                self.make_room()
                started = time.perf_counter()
                after, rows, faults = self.arrangement.plan.step(*state, *inputs)
                stats = [Stats(*row) for row in np.asarray(rows).tolist()]
                call_s = time.perf_counter() - started
            except jax.errors.JaxRuntimeError as error:
                # One host cannot change the plan alone.
                if not _is_out_of_memory(error) or self.update.devices.hosts > 1:
                    raise
                self._shrink(step, state, inputs)
                continue
            self.calls += 1
            # The state is still intact, so a solve that was cut short can be done again.
            if not (any(s.cut_short for s in stats) and self._raise_max_steps(step, state, inputs)):
                return after, stats, faults, call_s

    def _replan(self, step: int, state: tuple, inputs: tuple, reason: str) -> bool:
        self.meter.peak_bytes()
        # The strategy has been chosen already; timing the others again would not pay.
        same = (
            {"strategy": self.arrangement.plan.strategy} if self.request.strategy == "auto" else {}
        )
        try:
            # The steps left are not passed on, so that a resumed run comes to the same plan.
            self.plan(state, inputs, steps=None, **same)
        except BudgetError as error:
            self._log.event(step, "warning", f"{reason} But no new plan fits. {error}")
            self.calls = 0
            return False
        self.announce(step, f"{reason} Planned again.")
        return True

    def _shrink(self, step: int, state: tuple, inputs: tuple) -> None:
        plan = self.arrangement.plan
        limit = int(_AFTER_OUT_OF_MEMORY * plan.predicted_bytes) + plan.margin_bytes
        self.request = dataclasses.replace(self.request, budget_bytes=min(limit, self.budget_bytes))
        reason = (
            f"The device ran out of memory although {format_bytes(plan.predicted_bytes)} was "
            f"predicted, so the run now keeps to {format_bytes(limit)}."
        )
        self._log.event(step, "out_of_memory", predicted_bytes=plan.predicted_bytes)
        if not self._replan(step, state, inputs, reason):
            raise MemoryError(
                "The device ran out of memory, and no smaller plan exists. Stop other programs "
                "that use it, or shrink the model."
            )

    def _raise_max_steps(self, step: int, state: tuple, inputs: tuple) -> bool:
        limit, before = self.arrangement.plan.max_steps, self.request
        wanted = min(_MAX_STEPS_FACTOR * (limit or 0), self._options.max_steps_ceiling or 0)
        if limit is None or limit == self._warned_of:
            return False
        self._warned_of = limit
        if wanted > limit:
            self.request = dataclasses.replace(before, max_steps=wanted)
            if self._replan(step, state, inputs, f"Raising max_steps from {limit} to {wanted}."):
                return True
            self.request = before
        self._log.event(
            step,
            "warning",
            f"Solves are at or near max_steps={limit}. Raise it or max_steps_ceiling, or loosen "
            "the tolerances.",
        )
        return False

    def adapt(self, step: int, state: tuple, inputs: tuple, stats: Stats) -> None:
        """After a good update, prepare for solves as long as its longest."""
        plan, longest = self.arrangement.plan, int(stats.solver_steps_max)
        near = longest > _NEAR_MAX_STEPS * (plan.max_steps or math.inf)
        adaptive = any(solve.adaptive for solve in plan._solves)
        if near and adaptive and self._raise_max_steps(step, state, inputs):
            return
        grown = (
            isinstance(self.request.strategy, str) and longest > _GROWTH * self.planned_steps > 0
        )
        if grown and (self.cost(stats)[1] or 0) > (plan.recomputation or 0) + 0.25:
            reason = f"Solves have grown from {self.planned_steps} to {longest} steps."
            self._replan(step, state, inputs, reason)
            self.planned_steps = max(self.planned_steps, longest)

    def cost(self, stats: Stats) -> tuple[int | None, float | None]:
        """Field evaluations and recomputed steps for each solver step, from the schedule."""
        return self._cost(int(stats.solver_steps_max), int(stats.accepted_steps_max))

    def _derive_cost(self, attempts: int, accepted: int) -> tuple[int | None, float | None]:
        plan = self.arrangement.plan
        solve = dataclasses.replace(plan._solves[0], attempts=attempts, accepted=accepted)
        # With several solves, the stats do not say which took how many steps.
        if len(plan._solves) > 1:
            return None, strategies.recomputation(plan.adjoint, [solve])
        count = strategies.field_evaluations(plan.adjoint, solve, attempts, accepted)
        splits = self.arrangement.update.splits
        return count and count * splits, strategies.recomputation(plan.adjoint, [solve])
