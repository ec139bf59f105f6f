"""Fits the update into the budget: plans it, splitting the batch where that is needed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import PyTree

from ..planning import BudgetError, Plan, strategies
from ..planning.planner import Planner
from ..planning.program import Executable, Program, device_bytes
from ..planning.result import RUINOUS
from ..planning.strategies import Adjoint
from .feed import PREFETCHED
from .update import Update


@dataclasses.dataclass(frozen=True)
class Request:
    """What to plan for. None leaves a choice to the planner."""

    budget_bytes: int
    strategy: str | Adjoint
    splits: int | None
    max_steps: int | None = None
    steps: int | None = None
    target: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Arrangement:
    update: Update
    plan: Plan
    # The loss alone, for timing; None for a card that is not here.
    forward: Executable | None
    compile_s: float

    def recipe(self) -> dict[str, Any]:
        """Enough to compile the very same program again."""
        return {
            "adjoint": strategies.to_json(self.plan.adjoint),
            "splits": self.update.splits,
            "max_steps": self.update.max_steps,
        }


def reserved_bytes(state: tuple, inputs: tuple) -> dict[str, int]:
    """What training holds besides the arguments of the running program."""
    return {
        # The batch being put together exists on the host too, which on CPU is the same memory.
        "prefetched batches": (PREFETCHED + 1) * device_bytes(inputs),
        # The best parameters so far, and the host's copies while a snapshot is written.
        "snapshot buffers": device_bytes(state[0]) + 2 * device_bytes(state),
    }


def arrange(
    update: Update, state: tuple, inputs: tuple, request: Request, progress: bool
) -> Arrangement:
    samples = update.samples or 1
    options = [n for n in range(1, samples + 1) if samples % n == 0]
    if request.splits is not None:
        if request.splits not in options:
            raise ValueError(
                f"splits={request.splits} must divide each device's batch, and all arrays in a "
                f"batch must start with the sample axis. It can be one of {options}."
            )
        options = [request.splits]

    best, least, compile_s = None, None, 0.0
    while options:
        update = dataclasses.replace(update, splits=options[0], max_steps=request.max_steps)
        reserved = reserved_bytes(state, inputs)
        program = Program(update.train, (*state, *inputs), reserved=reserved, target=request.target)
        shrink = 2.0
        try:
            plan = Planner(program, request.budget_bytes, progress).plan(
                request.strategy, request.steps
            )
            best = update, plan
        except BudgetError as error:
            least = min(error, least or error, key=lambda e: e.minimum_bytes)
            shrink = max(shrink, error.minimum_bytes / request.budget_bytes)
        compile_s += program.compile_s
        is_pinned = isinstance(request.strategy, Adjoint)
        if best and (is_pinned or (best[1].recomputation or 0) <= RUINOUS):
            break
        options = [n for n in options[1:] if n >= shrink * options[0] or n == samples]
    if best is None:
        assert least is not None
        raise least

    update, plan = best
    if request.target:
        return Arrangement(update, plan, None, compile_s)

    def compile_forward(update: Update) -> Executable | None:
        nonlocal compile_s
        held = reserved_bytes(state, inputs) | {"optimiser state": device_bytes(state[1])}
        program = Program(update.forward, (state[0], *inputs), reserved=held)
        executable = program.compile(program.trace(adjoint=plan.adjoint))
        compile_s += program.compile_s
        return executable if executable.needed_bytes <= request.budget_bytes else None

    forward = compile_forward(update)
    if update.splits > 1:
        whole = compile_forward(dataclasses.replace(update, splits=1))
        note = _split_note(update, plan, [whole, forward], (state[0], *inputs))
        plan = dataclasses.replace(plan, notes=(*plan.notes, note))
    return Arrangement(update, plan, forward, compile_s)


def _split_note(update: Update, plan: Plan, losses: list[Callable | None], args: PyTree) -> str:
    note = f"The batch is split into {update.splits} parts, whose gradients are averaged. "
    part = (update.samples or 1) // update.splits
    if part > 1 and any(solve.adaptive and solve.samples < part for solve in plan._solves):
        return note + (
            "Warning: samples share a step size controller, so splitting changes their steps and "
            "the update is the same only to the solver's tolerance."
        )
    values = [float(loss(*args)) for loss in losses if loss]
    if len(values) < 2:
        return note + "The update is the same if the loss is a mean over samples (not checked)."
    if np.isclose(*values, rtol=1e-3, atol=0, equal_nan=True):
        return note + "The loss on the first batch is the same as without splitting."
    return note + (
        f"Warning: that changes the loss from {values[0]:.6g} to {values[1]:.6g}. It is not a mean "
        "over independent samples, or it draws from `key`, so the update is not the same."
    )
