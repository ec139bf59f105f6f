"""One round of a fit: some iterations at one window length, and then a free run to judge them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from ...zoo.mlp import Mlp
from ..readers import SeriesData
from ..scaling import Scaling
from .fitted import Fitted, mean_run
from .grid import Grid
from .history import History, Result
from .marquardt import Point, Problem, minimise
from .simulator import (
    Simulator,
    Weights,
    WindowStates,
    weights_of,
    with_weights,
)
from .simulator_cache import GRIDS_KEPT
from .system import System

# The most rows of a window that its first state is estimated from.
_SETTLING_ROWS = 64
_LEAST_NOISE = 1e-7


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A model on its way, with what its last round found."""

    fitted: Fitted
    anchor: Weights  # what its network started from, and is pulled back to
    part: str = ""
    window: int = 0
    decay: float = 0.0
    window_states: WindowStates | None = None
    # Scaled root mean square errors: on the windows, and of the free runs that judge it.
    error: float = math.inf
    score: float = math.inf
    step: int = 0

    @classmethod
    def of(cls, fitted: Fitted) -> "Trial":
        return cls(fitted, weights_of(fitted.system))


class Effort(NamedTuple):
    trials: int  # simulations, of which most lead to an iteration
    tolerance: float  # the relative gain below which it stops


class Rounds:
    """`parts` has the records to fit by name, and under "judged" those to score free runs on.

    If those are short, "long" has training records to show a drift that they would hide.
    """

    def __init__(
        self,
        history: History,
        parts: dict[str, SeriesData],
        scaling: Scaling,
        warmup: int,
        step: float | None,
        is_validated: bool,
        on_best: Callable[[Trial], None],
    ) -> None:
        self.history, self.parts, self.scaling = history, parts, scaling
        self.warmup, self.step = warmup, step
        self._is_validated, self._on_best = is_validated, on_best
        self.best: Trial | None = None
        self.warnings: list[str] = []

        @functools.lru_cache(maxsize=GRIDS_KEPT)
        def grid(part: str, interpolation: str, step: float) -> Grid:
            return Grid.of(parts[part], scaling, interpolation, step)

        self._grid = grid

    def warn(self, message: str) -> None:
        """For the end of the run, where it will be read."""
        self.warnings.append(message)

    def grid(self, fitted: Fitted, part: str) -> Grid:
        return self._grid(part, fitted.interpolation, fitted.step)

    def simulator(self, fitted: Fitted, grid: Grid, windows: int = 1) -> Simulator:
        return self.history.simulators.get(fitted.system, grid, windows, self.history.step)

    def improved(
        self, trial: Trial, stage: str, part: str, window: int, effort: Effort, decay: float = 0.0
    ) -> Trial:
        """`decay` weighs the weights' squared change against the logarithm of the squared error."""
        compute = functools.partial(self._compute, trial, stage, part, window, effort, decay)
        found = self.history.round(f"{stage}, {part}, {window}", compute)
        if "weights" not in found:
            return dataclasses.replace(trial, window=window, error=math.inf, score=math.inf)
        trial = dataclasses.replace(
            trial,
            fitted=_updated(trial.fitted, found),
            part=part,
            window=window,
            decay=decay,
            window_states=WindowStates(found["starts"], found["states"]),
            error=float(found["error"]),
            score=float(found["score"]),
            step=int(found["step"]),
        )
        if part != "both" and (self.best is None or trial.score < self.best.score):
            self.best = trial
            self._on_best(trial)
        return trial

    def on_all_rows(self, best: Trial, stage: str, most_rows: int | None, effort: Effort) -> Trial:
        """A model of the sample, fitted to the whole training part in ever longer windows."""
        if self.parts["training"] is self.parts["sample"]:
            return best
        trial, longest = best, most_rows or int(self.parts["training"].lengths.max())
        for window in dict.fromkeys((best.window, min(8 * best.window, longest), longest)):
            trial = self.improved(
                trial, f"{stage}, all rows", "training", window, effort, best.decay / 3
            )
            best = min(best, trial, key=lambda trial: trial.score)
        return best

    def problem(self, trial: Trial, part: str, window: int, decay: float) -> Problem | None:
        """None if the model blows up on these windows."""
        fitted = trial.fitted
        grid = self.grid(fitted, part)
        starts = grid.starts(window)
        simulator = self.simulator(fitted, grid, len(starts))
        if (
            trial.window_states
            and trial.part == part
            and np.isin(starts, trial.window_states.starts).all()
        ):
            window_states = WindowStates(
                starts, trial.window_states.states[np.isin(trial.window_states.starts, starts)]
            )
        else:
            window_states = fitted.window_states(
                simulator, grid, starts, min(window, _SETTLING_ROWS)
            )[0]
        start = Point(weights_of(fitted.system), window_states)
        problem = Problem(simulator, grid, start, trial.anchor, 0 * trial.anchor, fitted.pull)
        if not (squares := problem.squares(start)) < 1e30:
            return None
        # A network could dodge its pull by rescaling the states, so its linear part is pulled too.
        pulled = in_network(fitted.system) if fitted.system.known else np.ones_like(trial.anchor)
        return dataclasses.replace(problem, weight_pull=decay * squares * pulled)

    def states(self, trial: Trial) -> np.ndarray:
        """At each row of the windows that it was last fitted on."""
        assert trial.window_states
        grid = self.grid(trial.fitted, trial.part)
        weights = weights_of(trial.fitted.system)
        return self.simulator(trial.fitted, grid).simulate(weights, grid, trial.window_states)[0]

    def _compute(
        self, trial: Trial, stage: str, part: str, window: int, effort: Effort, decay: float
    ) -> Result:
        history = self.history
        if (problem := self.problem(trial, part, window, decay)) is None:
            return {"step": np.array(history.step)}
        grid, simulator = problem.grid, problem.simulator
        count = np.count_nonzero(~np.isnan(grid.observed))
        stage = f"{stage}, window {min(window, grid.records.lengths.max())}"

        def report(squares: float) -> None:
            history.iteration(stage, squares / count, len(grid.steps.time))

        history.restart_clock()
        trials = min(effort.trials, history.steps - history.step)
        point = minimise(problem, trials, effort.tolerance, report)
        states, outputs = simulator.simulate(point.weights, grid, point.window_states)
        spread = states.std(axis=0)
        found = {
            "weights": point.weights,
            "starts": point.window_states.starts,
            "states": point.window_states.states,
            "centre": states.mean(axis=0),
            "spread": np.where(spread > 0, spread, trial.fitted.spread),
            "error": np.sqrt(np.nansum((outputs - grid.observed) ** 2) / count),
            "step": history.step,
        }
        members = [_updated(trial.fitted, found)]
        judged = self.free_run_error(members, "judged")
        if self._is_validated and part != "both":
            history.recorder.validation(history.step, {"loss": judged**2})
        score = self._with_drift(members, judged)
        return {key: np.asarray(value) for key, value in (found | {"score": score}).items()}

    def score(self, members: Sequence[Fitted]) -> float:
        """What choices go by. The members' predictions are averaged."""
        return self._with_drift(members, self.free_run_error(members, "judged"))

    def _with_drift(self, members: Sequence[Fitted], judged: float) -> float:
        if "long" not in self.parts:
            return judged
        # Not the larger alone: every long run of a chaotic system is as bad as every other.
        long = self.free_run_error(members, "long")
        return math.sqrt(judged * long) if long > judged > 0 else judged

    def free_run_error(self, members: Sequence[Fitted], part: str) -> float:
        """The scaled error of the members' mean free run."""
        grids = [self.grid(fitted, part) for fitted in members]
        pairs = zip(members, grids, strict=True)
        runs = [
            fitted.run(self.simulator(fitted, grid), grid, self.warmup) for fitted, grid in pairs
        ]
        outputs, grid = mean_run(runs).outputs, grids[0]
        scored = ~np.isnan(grid.observed) & (grid.records.offsets >= self.warmup)[:, None]
        error = np.sqrt(np.mean((outputs - grid.observed)[scored] ** 2))
        return float(error) if np.isfinite(error) else math.inf


def in_network(system: System) -> Weights:
    """1 for each weight that belongs to a network, and 0 for the others."""

    def marked(node: object) -> object:
        fill = np.ones_like if isinstance(node, Mlp) else np.zeros_like
        return jax.tree.map(fill, eqx.filter(node, eqx.is_inexact_array))

    return weights_of(jax.tree.map(marked, system, is_leaf=lambda node: isinstance(node, Mlp)))


def _updated(fitted: Fitted, found: Result) -> Fitted:
    return dataclasses.replace(
        fitted,
        system=with_weights(fitted.system, found["weights"]),
        centre=tuple(found["centre"].tolist()),
        spread=tuple(found["spread"].tolist()),
        noise=max(float(found["error"]), _LEAST_NOISE),
    )
