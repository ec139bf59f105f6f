"""The compiled simulators of a fit, sized to its budget, and the memory that they really take."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from node_train.planning import BudgetError, wording
from node_train.planning.allocator import Allocator
from node_train.planning.budget import Budget, format_bytes, free_bytes, margin_bytes, parse_budget
from node_train.planning.cpu_peak import PeakMeter
from node_train.planning.program import WORKING
from node_train.runs.log import Log
from node_train.tasks.series.squares.grid import Grid
from node_train.tasks.series.squares.simulator import STEPS_AT_ONCE, Simulator
from node_train.tasks.series.squares.system import System

METHOD = "levenberg_marquardt"
GRIDS_KEPT = 3
_FEWEST_STEPS_AT_ONCE = 16
_FLOAT_BYTES = 8
# What the first linear model takes for each column, and LAPACK and SciPy when first called.
_SCRATCH_BYTES, _LIBRARY_BYTES = 2**21, 2**22


class Workspace:
    def __init__(self, budget: Budget, log: Log) -> None:
        device = jax.local_devices(backend="cpu")[0]
        self.budget_bytes = parse_budget(budget, lambda: free_bytes(device) or 0)
        self._log = log
        self.meter, self.allocator = PeakMeter([device]), Allocator("cpu", self.budget_bytes)
        self.plan: dict[str, Any] = {}
        self.plans, self.compile_s, self._live_bytes = 0, 0.0, 0
        self._simulators: dict[Any, Simulator] = {}
        self._planned: dict[str, int] = {}

    def close(self) -> None:
        self.meter.close()
        self.allocator.close()

    def simulator(self, system: System, grid: Grid, windows: int, step: int) -> Simulator:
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
            parts = _parts(simulator, grid, windows)
            needed = sum(parts.values()) + margin_bytes(sum(parts.values()), "cpu")
            if needed <= self.budget_bytes:
                break
            if steps_at_once <= _FEWEST_STEPS_AT_ONCE:
                name, size = wording.largest_first(parts)[0]
                raise BudgetError(
                    f"Least squares needs {format_bytes(needed)} for this model, and the budget "
                    f"is {format_bytes(self.budget_bytes)}. The largest part is {name}, at "
                    f"{format_bytes(size)}. Raise the budget and continue with resume=true, fit "
                    "fewer rows, or set task.method=gradient.",
                    needed,
                )
            steps_at_once //= 4
        self._simulators[key] = simulator
        if sum(parts.values()) > sum(self._planned.values()):
            self._announce(simulator, parts, len(grid.steps.time), step)
        return simulator

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The compiler's own memory is not the budget's concern."""
        self.meter.pause()
        yield
        self.meter.rebase(self._live_bytes)
        self.allocator.rebase()

    def _compiled(self, system: System, grid: Grid, steps_at_once: int) -> Simulator:
        self._live_bytes = max(self._live_bytes, grid.nbytes)
        with self.compiling():
            simulator = Simulator(system, grid, steps_at_once)
            self.compile_s += simulator.warm_up()
        return simulator

    def _announce(self, simulator: Simulator, parts: dict[str, int], steps: int, step: int) -> None:
        predicted = sum(parts.values())
        self._planned, self.plans = parts, self.plans + 1
        self.plan = {
            "strategy": METHOD,
            "adjoint": {"strategy": METHOD, "steps_at_once": simulator.steps_at_once},
            "checkpoints": 0,
            "predicted_bytes": predicted,
            "margin_bytes": margin_bytes(predicted, "cpu"),
            "budget_bytes": self.budget_bytes,
            "device": "cpu",
            "parts": parts,
            "max_steps": steps,
            "solver_steps": steps,
            "recomputation": None,
            "compile_s": self.compile_s,
            "notes": [],
            "adaptive": False,
            "tolerance": None,
            "estimated_without_device": False,
            "splits": 1,
        }
        self.allocator.expect(
            dataclasses.replace(simulator.tangent, parts=simulator.tangent.parts | parts)
        )
        self._log.event(step, "plan", plan=self.plan)


def _parts(simulator: Simulator, grid: Grid, windows: int) -> dict[str, int]:
    """The compiler's figures for a piece, and counts of the arrays that NumPy and SciPy make."""
    size, compiled = simulator.like.size, simulator.tangent.parts
    unknowns = simulator.weight_count + 1 + size
    return {
        WORKING: simulator.tangent.predicted_bytes - compiled["outputs"],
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
