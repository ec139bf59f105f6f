"""Fits a field whose form is given: known equations, or a small network of the user's choice."""

import dataclasses

import numpy as np

from .fitted import Fitted
from .rounds import Effort, Rounds, Trial
from .simulator import weights_of

_ON_THE_WAY, TO_THE_END = Effort(25, 1e-3), Effort(100, 1e-7)
_DECAY = 1e-3
_CLEAR_GAIN = 0.8
_MOST_HALVINGS, _MOST_STEPS = 8, 400_000


def fit_given(
    rounds: Rounds, guess: Fitted, windows: list[int], interpolations: list[str], may_refine: bool
) -> Trial:
    """The least-squares fit of whole series, unless shorter windows are clearly better."""
    best = None
    for interpolation in interpolations:
        start = Trial.of(dataclasses.replace(guess, interpolation=interpolation))
        start = _refined(rounds, start, windows[0], 1e-2) if may_refine else start
        trial = _through_windows(rounds, start, windows)
        if best is None or trial.score < _CLEAR_GAIN * best.score:
            best = trial
    assert best
    while np.isfinite(best.error):
        best = rounds.improved(best, "last fit", "training", best.window, TO_THE_END, _DECAY)
        tolerance = max(0.02 * best.error, 1e-5)
        finer = _refined(rounds, best, best.window, tolerance) if may_refine else best
        if finer is best:
            if (change := _step_error(rounds, best, best.window)) > max(0.2 * best.error, 1e-3):
                rounds.warn(
                    f"Halving the solver step of {best.fitted.step:.3g} moves the fit by "
                    f"{change:.2g} standard deviations, so the constants partly fit the solver's "
                    "error. Set a smaller solver.dt, or for stiff equations solver=kvaerno3."
                )
            break
        best = finer
    return best


def _through_windows(rounds: Rounds, start: Trial, windows: list[int]) -> Trial:
    """Short windows forgive a poor guess. But they can mislead, so it is also tried without."""
    stage, trial, tried = f"given field, {start.fitted.interpolation}", start, []
    for window in windows:
        tried.append(
            trial := rounds.improved(trial, stage, "training", window, _ON_THE_WAY, _DECAY)
        )
    if len(windows) > 1:
        direct = rounds.improved(start, stage, "training", windows[-1], _ON_THE_WAY, _DECAY)
        tried[-1] = min(trial, direct, key=lambda trial: trial.error)
    best = min(tried, key=lambda trial: trial.score)
    # A few held-out rows are a weak reason to give up the least-squares fit.
    is_whole_kept = best.score >= 0.5 * tried[-1].score and np.isfinite(tried[-1].error)
    return tried[-1] if is_whole_kept else best


def _refined(rounds: Rounds, trial: Trial, window: int, tolerance: float) -> Trial:
    """`trial` with a shorter solver step, if it needs one and one that is short enough exists."""
    finer = trial
    for _ in range(_MOST_HALVINGS):
        if _step_error(rounds, finer, window) <= tolerance:
            return finer
        if 2 * len(rounds.grid(finer.fitted, "training").steps.time) > _MOST_STEPS:
            break
        finer = dataclasses.replace(finer, fitted=_halved(finer.fitted))
    return trial


def _step_error(rounds: Rounds, trial: Trial, window: int) -> float:
    """How far half the solver step moves the scaled outputs."""
    if (problem := rounds.problem(trial, "training", window, 0)) is None:
        return np.inf
    outputs = []
    for fitted in (trial.fitted, _halved(trial.fitted)):
        grid = rounds.grid(fitted, "training")
        simulator = rounds.simulator(fitted, grid)
        outputs.append(
            simulator.simulate(weights_of(fitted.system), grid, problem.start.window_states)[1]
        )
    return float(np.nan_to_num(np.sqrt(np.mean(np.diff(outputs, axis=0) ** 2)), nan=np.inf))


def _halved(fitted: Fitted) -> Fitted:
    return dataclasses.replace(fitted, step=fitted.step / 2)
