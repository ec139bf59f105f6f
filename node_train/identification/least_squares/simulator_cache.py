"""The compiled simulators of a fit, sized to its budget, and the memory that they really take."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from ...backend.cpu.memory import CpuMemory, free_bytes
from ...backend.footprint import WORKING, Footprint
from ...planning import BudgetError, messages
from ...planning.budget import Budget, parse_budget
from ...runs.recorder import Recorder
from ...runs.records import LEAST_SQUARES, PlanRecord
from ...units import format_bytes
from .grid import Grid
from .simulator import STEPS_AT_ONCE, Simulator
from .system import System

GRIDS_KEPT = 3
_FEWEST_STEPS_AT_ONCE = 16
_FLOAT_BYTES = 8
# What the first linear model takes for each column, and LAPACK and SciPy when first called.
_SCRATCH_BYTES, _LIBRARY_BYTES = 2**21, 2**22


class SimulatorCache:
    def __init__(self, budget: Budget, recorder: Recorder) -> None:
        self.budget_bytes, self._recorder = parse_budget(budget, free_bytes), recorder
        self.memory = CpuMemory(self.budget_bytes)
        self.compile_s, self.predicted_bytes, self._live_bytes = 0.0, 0, 0
        self._simulators: dict[Any, Simulator] = {}

    def close(self) -> None:
        self.memory.close()

    def get(self, system: System, grid: Grid, windows: int, step: int) -> Simulator:
        """One that fits the budget with so many windows of `grid`. `step` is for the log."""
        key = (
            jax.tree.structure(system),
            tuple(getattr(x, "shape", ()) for x in jax.tree.leaves(system)),
        )
        simulator = self._simulators.get(key)
        steps_at_once = simulator.steps_at_once if simulator else STEPS_AT_ONCE
        while True:
            if simulator is None or simulator.steps_at_once != steps_at_once:
                simulator = self._compiled(system, grid, steps_at_once)
            footprint = Footprint(_parts(simulator, grid, windows), "cpu")
            if (needed := footprint.needed_bytes) <= self.budget_bytes:
                break
            if steps_at_once <= _FEWEST_STEPS_AT_ONCE:
                name, size = messages.largest_first(footprint.parts)[0]
                raise BudgetError(
                    f"Least squares needs {format_bytes(needed)} for this model, and the budget "
                    f"is {format_bytes(self.budget_bytes)}. The largest part is {name}, at "
                    f"{format_bytes(size)}. Raise the budget and continue with resume=true, fit "
                    "fewer rows, or set task.method=gradient.",
                    needed,
                )
            steps_at_once //= 4
        self._simulators[key] = simulator
        if footprint.predicted_bytes > self.predicted_bytes:
            self._announce(simulator, footprint, len(grid.steps.time), step)
        return simulator

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The compiler's own memory is not the budget's concern."""
        self.memory.pause()
        yield
        self.memory.measure_from_here(self._live_bytes)

    def _compiled(self, system: System, grid: Grid, steps_at_once: int) -> Simulator:
        self._live_bytes = max(self._live_bytes, grid.nbytes)
        with self.compiling():
            simulator = Simulator(system, grid, steps_at_once)
            self.compile_s += simulator.warm_up()
        return simulator

    def _announce(self, simulator: Simulator, footprint: Footprint, steps: int, step: int) -> None:
        self.predicted_bytes = footprint.predicted_bytes
        self.memory.expect(
            footprint.with_parts({"outputs": simulator.tangent.footprint.parts["outputs"]})
        )
        record = PlanRecord(
            strategy=LEAST_SQUARES,
            adjoint={"strategy": LEAST_SQUARES, "steps_at_once": simulator.steps_at_once},
            device="cpu",
            budget_bytes=self.budget_bytes,
            predicted_bytes=footprint.predicted_bytes,
            margin_bytes=footprint.needed_bytes - footprint.predicted_bytes,
            parts=footprint.parts,
            compile_s=self.compile_s,
            max_steps=steps,
            solver_steps=steps,
        )
        self._recorder.plan(step, record)


def _parts(simulator: Simulator, grid: Grid, windows: int) -> dict[str, int]:
    """The compiler's figures for a piece, and counts of the arrays that NumPy and SciPy make."""
    size, compiled = simulator.like.size, simulator.tangent.footprint.parts
    unknowns = simulator.weight_count + 1 + size
    return {
        WORKING: simulator.tangent.footprint.predicted_bytes - compiled["outputs"],
        # As returned, the observed rows of it, and the piece before.
        "piece of the Jacobian": 3 * compiled["outputs"],
        # Making a grid takes as much as keeping two.
        "solver steps": (GRIDS_KEPT + 2) * grid.nbytes,
        "simulated rows": 4 * len(grid.rows) * (size + len(simulator.like.observed)) * _FLOAT_BYTES,
        "regressions and library buffers": _SCRATCH_BYTES
        * (len(simulator.like.observed) + len(simulator.like.inputs))
        + _LIBRARY_BYTES,
        "normal equations": (16 * unknowns + 6 * windows * size) * unknowns * _FLOAT_BYTES,
    }
