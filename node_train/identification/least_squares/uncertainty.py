"""Standard errors of known equations' constants, from the Jacobian at the least-squares fit."""

import dataclasses

import numpy as np

from ...zoo.known import KnownField
from ..results import Uncertainty
from .rounds import Rounds, Trial

# In the scaled Hessian. Below it, rounding and the solver's error decide.
_FLAT = 1e-10


def uncertainty(rounds: Rounds, trial: Trial) -> Uncertainty | None:
    field = trial.fitted.system.field
    problem = rounds.problem(trial, trial.part, trial.window, trial.decay)
    if not isinstance(field, KnownField) or problem is None:
        return None
    # The states are left all but free, so that what they can explain counts as undetermined.
    problem = dataclasses.replace(problem, state_pull=1e-12 / np.array(trial.fitted.spread) ** 2)
    grid, (weights, window_states) = problem.grid, problem.start
    residuals = problem.simulator.simulate(weights, grid, window_states)[1] - grid.observed
    is_first = grid.records.offsets[window_states.starts] == 0
    states = (
        is_first.sum() * problem.simulator.estimated.sum()
        + (~is_first).sum() * trial.fitted.system.size
    )
    freedom = np.isfinite(residuals).sum() - len(weights) - states
    variance = np.nansum(residuals**2) / freedom if freedom > 0 else np.inf

    hessian = problem.reduced(problem.start).hessian
    scale = (
        np.sqrt(np.diag(problem.simulator.products(weights, grid, window_states).zz)[:-1]) + 1e-100
    )
    values, vectors = np.linalg.eigh(hessian / np.outer(scale, scale))
    is_flat = values < _FLAT
    deviations = np.sqrt(variance * (vectors[:, ~is_flat] ** 2 @ (1 / values[~is_flat]))) / scale
    deviations[(vectors[:, is_flat] ** 2).sum(axis=1) > 1e-4] = np.inf

    errors, undetermined, constants = {}, [], field.constants
    # The constants come first among the weights.
    for name, deviation in zip(field.trained, deviations, strict=False):
        size = abs(float(constants[name]))
        unit = (abs(field.guesses[name]) or 1) if name in field.signed else size
        errors[name] = float(deviation * unit)
        # A constant that may change sign can be well known to be about zero.
        if not errors[name] < 0.5 * max(size, unit):
            undetermined.append(name)
    columns = [column[np.isfinite(column)] for column in residuals.T]
    lagged = sum(column[1:] @ column[:-1] for column in columns)
    return Uncertainty(errors, undetermined, float(lagged / (np.nansum(residuals**2) or 1)))
