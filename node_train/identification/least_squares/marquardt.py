"""Least squares over the weights and the windows' states, with SciPy's trust-region solver."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
from jaxtyping import Float

from .grid import Grid
from .simulator import Simulator, Weights, WindowStates

_SETTLING_STEPS = 25


class Point(NamedTuple):
    weights: Weights
    window_states: WindowStates


class Reduced(NamedTuple):
    """The normal equations of the weights, once each window's state is left to follow them."""

    hessian: Float[np.ndarray, "weights weights"]
    gradient: Weights
    follow: Float[np.ndarray, "windows state weights"]
    # The step of the states with the weights held, and how far it would lower the cost.
    shift: Float[np.ndarray, "windows state"]
    gain: float


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Squared errors, plus pulls of the weights to `anchor` and of the states to `start`'s."""

    simulator: Simulator
    grid: Grid
    start: Point
    anchor: Weights
    weight_pull: Weights
    state_pull: Float[np.ndarray, " state"]

    def squares(self, point: Point) -> float:
        outputs = self.simulator.simulate(point.weights, self.grid, point.window_states)[1]
        observed = self.grid.observed
        return float(np.sum((outputs - observed) ** 2, where=~np.isnan(observed)))

    def penalty(self, point: Point) -> float:
        moved = point.window_states.states - self.start.window_states.states
        grown = point.weights - self.anchor
        return float(self.weight_pull @ grown**2 + np.sum(moved**2 @ self.state_pull))

    def reduced(self, point: Point) -> Reduced:
        zz, xz, xx, _ = self.simulator.products(point.weights, self.grid, point.window_states)
        xz[..., -1] += self.state_pull * (
            point.window_states.states - self.start.window_states.states
        )
        solved = _solved(xx + np.diag(self.state_pull), xz)
        explained = np.tensordot(xz, solved, ((0, 1), (0, 1)))
        left = zz - explained
        return Reduced(
            hessian=left[:-1, :-1] + np.diag(self.weight_pull),
            gradient=left[:-1, -1] + self.weight_pull * (point.weights - self.anchor),
            follow=-solved[..., :-1],
            shift=-solved[..., -1],
            gain=explained[-1, -1],
        )


class _Compressed:
    """The problem as SciPy sees it: as many residuals as unknowns, however long the record.

    A rotation of the residuals changes no step, so they are turned onto the first axis. The
    unknowns are the weights, and one distance that all states move along their own best step.
    """

    def __init__(self, problem: Problem, report: Callable[[float], None]) -> None:
        self._problem, self._report = problem, report
        self.point, self._reduced = problem.start, None
        self._origin = np.zeros(len(problem.start.weights) + 1)
        self._length = 1.0

    def residuals(self, unknowns: np.ndarray) -> np.ndarray:
        move, (weights, window_states) = unknowns - self._origin, self.point
        if self._reduced:
            moved = self._reduced.follow @ move[:-1] + self._reduced.shift * move[-1] / self._length
            weights, window_states = (
                weights + move[:-1],
                window_states._replace(states=window_states.states + moved),
            )
        self._trial = Point(weights, window_states)
        self._squares = self._problem.squares(self._trial)
        self._norm = np.sqrt(self._squares + self._problem.penalty(self._trial))
        return np.append(self._norm, np.zeros(len(unknowns)))

    def jacobian(self, unknowns: np.ndarray) -> np.ndarray:
        """SciPy asks for this at the start and after each step that it accepts."""
        self.point, self._origin, self._reduced = self._trial, unknowns.copy(), None
        self._reduced = reduced = self._problem.reduced(self.point)
        self._report(self._squares)
        self._length = max(float(np.sqrt(np.mean(reduced.shift**2))), 1e-12)
        hessian = np.pad(reduced.hessian, (0, 1))
        hessian[-1, -1] = reduced.gain / self._length**2
        top = np.append(reduced.gradient, -reduced.gain / self._length) / (self._norm or 1)
        if not np.isfinite(hessian).all():
            return np.zeros((len(top) + 1, len(top)))  # With no gradient, SciPy stops.
        scale = np.sqrt(np.abs(np.diag(hessian))) + 1e-150
        values, vectors = np.linalg.eigh((hessian - np.outer(top, top)) / np.outer(scale, scale))
        return np.vstack([top, (vectors * np.sqrt(np.maximum(values, 0))).T * scale])


def minimise(
    problem: Problem, trials: int, tolerance: float, report: Callable[[float], None]
) -> Point:
    """The best point in so many simulations. `report` gets each iteration's squares."""
    compressed = _Compressed(problem, report)
    scipy.optimize.least_squares(
        compressed.residuals,
        np.zeros(len(problem.start.weights) + 1),
        compressed.jacobian,  # pyright: ignore[reportArgumentType]
        ftol=tolerance,
        xtol=1e-12,
        gtol=1e-14,
        max_nfev=trials,
    )
    return compressed.point


def settled(
    simulator: Simulator, weights: Weights, grid: Grid, guess: WindowStates, pull: np.ndarray
) -> tuple[WindowStates, Float[np.ndarray, "windows state state"]]:
    """Each window's best state by itself, and its covariance relative to that of the guess.

    This is Gauss-Newton with backtracking on all windows at once, as there can be thousands.
    """
    best, step = guess.states.copy(), np.zeros_like(guess.states)
    lowest, doubt = np.full(len(best), np.inf), np.tile(np.eye(len(pull)), (len(best), 1, 1))
    for _ in range(_SETTLING_STEPS):
        trial = best + step
        _, xz, xx, squares = simulator.products(weights, grid, guess._replace(states=trial))
        cost = squares + (trial - guess.states) ** 2 @ pull
        gradient = xz[..., -1] + pull * (trial - guess.states)
        is_better = (cost <= lowest) & np.isfinite(xx).all(axis=(1, 2)) & np.isfinite(cost)
        curvature = xx[is_better] + np.diag(pull)
        inverse = _solved(curvature, np.broadcast_to(np.eye(len(pull)), curvature.shape))
        best[is_better], lowest[is_better] = trial[is_better], cost[is_better]
        doubt[is_better] = inverse * np.sqrt(np.outer(pull, pull))
        step /= 2
        step[is_better] = -np.einsum("wij,wj->wi", inverse, gradient[is_better])
        if (step**2 @ pull <= 1e-10 * lowest / len(grid.rows) * len(best)).all():
            break
    return guess._replace(states=best), doubt


def _solved(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    # A growing mode can swamp the pull, and leave a matrix singular to rounding.
    return np.linalg.solve(matrices * (1 + 1e-13 * np.eye(matrices.shape[-1])), right)
