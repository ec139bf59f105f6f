"""`nt.compare`, which holds a planned step against stock diffrax on the user's own device."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import diffrax
import equinox as eqx
import jax
from jaxtyping import PyTree

from ..backend import effects
from ..backend.default_adjoint import with_adjoint_argument
from ..backend.footprint import may_run_out
from ..strategies.allowed import StrategyArgument
from ..units import format_bytes, format_seconds
from .api import plan
from .budget import Budget
from .distance import distance
from .jit import undecorated
from .program import Program
from .result import Plan
from .timing import seconds

Name = TypeVar("Name", bound=Hashable)

_TIMING_S, _LEAST_ROUNDS = 2.0, 3
# Calls this short come several in a row, as in training, or each would find cold caches.
_SHORT_CALL_S, _CALLS_IN_A_ROW = 0.2, 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The time, memory and results of a planned step beside stock diffrax's. Print it for a table.

    Attributes:
        plan: The plan that was compared.
        planned_s: The median seconds of a call of the planned step.
        stock_s: The same under `eqx.filter_jit`, or None if that cannot run the step.
        planned_bytes: The planned step's peak memory as the compiler counts it, with the arguments.
        stock_bytes: The same under `eqx.filter_jit`, or None if that cannot compile the step.
        difference: The largest relative distance between their outputs, leaf by leaf.
        stock_failure: Why `stock_s` is None, if it is.
    """

    plan: Plan
    planned_s: float
    stock_s: float | None
    planned_bytes: int
    stock_bytes: int | None
    difference: float | None
    stock_failure: str | None = None

    def __repr__(self) -> str:
        rows = [("", "time", "memory")]
        for name, time_s, size in (
            ("planned", self.planned_s, self.planned_bytes),
            ("stock", self.stock_s, self.stock_bytes),
        ):
            time_cell = format_seconds(time_s) if time_s else "-"
            rows.append((name, time_cell, format_bytes(size) if size else "-"))
        lines = [f"{name:<8}{time_s:>12}{size:>12}" for name, time_s, size in rows]
        verdict = self.stock_failure or f"Their outputs differ by {self.difference:.1e} at most."
        return "\n".join([f"On {self.plan.device}, with {self.plan.candidate}:", *lines, verdict])


def compare(
    step: Callable[..., Any],
    *args: PyTree,
    budget: Budget = "auto",
    strategy: StrategyArgument = "auto",
    checkpoints: int | None = None,
    steps: int | None = None,
    donate: Sequence[int] = (),
    progress: bool = True,
) -> Comparison:
    """Plan `step(*args)`, and measure it beside `eqx.filter_jit(step)` with stock diffrax.

    Both run many times on `args`, which stay as they are. Stock diffrax is not held to the budget.

    Args:
        step: A function that calls `diffrax.diffeqsolve`, with or without the `nt.jit` decorator.
        args: Typical arguments of the step.
        budget: The memory that the planned step may take on each device, as for `nt.jit`.
        strategy: How the planned step computes gradients, as for `nt.jit`.
        checkpoints: A count of checkpoints for the planned step to use as it is.
        steps: How often the step would be called in training, which limits the tuning.
        donate: The positions of the arguments that the planned step may overwrite. It gets copies.
        progress: Whether to report on planning, on standard error.

    Returns:
        The time and the memory of both, and how far their results differ.

    Raises:
        BudgetError: If no plan fits.
        ValueError: If the step has side effects other than printing, which every run would repeat.
    """
    step = undecorated(step)
    found = plan(
        step,
        *args,
        budget=budget,
        strategy=strategy,
        checkpoints=checkpoints,
        steps=steps,
        donate=donate,
        progress=progress,
    )
    if not effects.only_prints(found.executable.traced.jaxpr):
        raise ValueError(
            "nt.compare runs the step many times, which would repeat its side effects. Compare a "
            "step that takes its data as arguments and returns its results."
        )
    return compare_with(found, step, args, diffrax.RecursiveCheckpointAdjoint(), donate)


def compare_with(
    found: Plan,
    step: Callable[..., Any],
    args: tuple,
    adjoint: diffrax.AbstractAdjoint,
    donate: Sequence[int] = (),
) -> Comparison:
    """Measure a plan of `step` beside stock diffrax, whose `adjoint` argument is `adjoint`."""

    def run_planned(*args: PyTree) -> PyTree:
        result = found.step(*args)
        # A tight plan lowers malloc's thresholds for the process, which would slow stock too.
        found.step.memory.close()  # pyright: ignore[reportFunctionMemberAccess]
        return result

    def fresh_args() -> list[PyTree]:
        """Rebuild the arguments, since a step may overwrite them or change them in place."""
        copy = lambda x: x.copy() if eqx.is_array(x) else x  # noqa: E731
        rebuilt = (
            jax.tree.map(copy if i in donate else lambda x: x, x) for i, x in enumerate(args)
        )
        return jax.block_until_ready(list(rebuilt))

    stock, stock_bytes, failure = _stock(found, with_adjoint_argument(step, adjoint), args)
    steps, difference = {"planned": run_planned}, None
    if stock:
        with may_run_out() as attempt:
            expected = jax.device_get(stock(*fresh_args()))
            difference = distance(run_planned(*fresh_args()), expected)
            steps["stock"] = stock
        failure = "Stock diffrax ran out of memory." if attempt.ran_out else None
    timers = {name: lambda fn=fn: seconds(fn, *fresh_args()) for name, fn in steps.items()}
    times = medians_in_turns(timers)
    planned = times["planned"], times.get("stock"), found.predicted_bytes
    return Comparison(found, *planned, stock_bytes, difference, failure)


def _stock(
    found: Plan, step: Callable, args: tuple
) -> tuple[Callable | None, int | None, str | None]:
    """Return the step under `eqx.filter_jit`, its bytes, and the reason if it cannot be run."""
    program = Program(step, args)
    with may_run_out():
        try:
            lowered = eqx.filter_jit(step).lower(*args)  # pyright: ignore[reportFunctionMemberAccess]
        except (TypeError, ValueError, NotImplementedError) as error:
            first_line = str(error).strip().partition("\n")[0]
            return None, None, f"Stock diffrax cannot trace the step: {first_line}"
        stock = lowered.compile()
        size = program.footprint(stock.compiled, found.executable.traced).predicted_bytes
        if size > program.device.free_bytes():
            return None, size, "Stock diffrax does not fit the device."
        return stock, size, None
    return None, None, "Stock diffrax ran out of memory."


def medians_in_turns(
    timers: Mapping[Name, Callable[[], float]],
    total_s: float = _TIMING_S,
    rounds: int = _LEAST_ROUNDS,
) -> dict[Name, float]:
    """Return the median seconds of each timer, after a warm-up.

    The timers take turns, so that changes in the machine's pace affect them all alike.
    """
    in_a_row = {k: _CALLS_IN_A_ROW if timer() < _SHORT_CALL_S else 1 for k, timer in timers.items()}
    times: dict[Name, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + total_s
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name, timer in timers.items():
            times[name] += [timer() for _ in range(in_a_row[name])]
    return {name: statistics.median(values) for name, values in times.items()}
