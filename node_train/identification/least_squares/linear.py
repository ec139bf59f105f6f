"""Linear models of rising order: the baseline of every fit, and the start of a network."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from ...zoo.structured import CorrectedLinearField, corrected_linear_field
from ..readers import SeriesData
from ..scaling import Scaling, spacing
from .fitted import Fitted
from .rounds import Effort, Rounds, Trial
from .subspace import first_linear_model, whitening
from .system import System

MOST_HIDDEN = 6
# A scaled error that leaves nothing more to find.
EXACT = 1e-4
_STEEP = 0.3
_EFFORT = Effort(12, 1e-3)
# Radians that the fastest mode may turn in a solver step, and the most steps between two rows.
_TURN, _MOST_STEPS = 0.75, 4


class Order(NamedTuple):
    # Fitted on short windows, where it has the local dynamics right even if it drifts.
    local: Trial
    longest: Trial
    best: Trial


class Orders(NamedTuple):
    by_hidden: dict[int, Order]
    # Fitted to all rows.
    best: Trial


def fit_orders(
    rounds: Rounds,
    windows: list[int],
    interpolation: str,
    hidden: int | None,
    most_rows: int | None,
) -> Orders:
    """With more and more hidden states, until two in a row gain nothing.

    `most_rows` is the window that the user set, if any.
    """
    orders, best, lowest_error, lowest_score, idle = {}, None, math.inf, math.inf, 0
    for count in range(MOST_HIDDEN + 1) if hidden is None else [hidden]:
        orders[count] = order = _fitted_order(rounds, windows, interpolation, count)
        if best is None or order.best.score < 0.98 * best.score:
            best = order.best
        has_gained = (
            order.best.score < 0.9 * lowest_score or order.local.error < _STEEP * lowest_error
        )
        idle = 0 if has_gained else idle + 1
        lowest_error = min(lowest_error, order.local.error)
        lowest_score = min(lowest_score, order.best.score)
        if idle == 2 or lowest_score < EXACT:
            break
    assert best
    sound = {count: order for count, order in orders.items() if math.isfinite(order.local.error)}
    return Orders(sound, rounds.on_all_rows(best, "linear", most_rows, _EFFORT))


def likely_orders(orders: dict[int, Order], noise: float) -> tuple[int, int]:
    """The fewest hidden states that the local dynamics need, and that the best free run does.

    Spare states lower the error on short windows a little in any case, since each window's start
    is free. Only a steep fall, of what lies above the `noise`, shows a mode that is really there.
    """
    errors = {count: order.local.error for count, order in orders.items()}
    # Short of the least error, or chance alone would make a fall steep.
    floor = 0.9 * min(noise, *errors.values())
    errors = {count: math.sqrt(error**2 - floor**2) for count, error in errors.items()}
    # An oscillation takes two states, and the first alone may gain nothing.
    locally = min(
        n
        for n in errors
        if all(errors.get(n + more, math.inf) >= _STEEP * errors[n] for more in (1, 2))
    )
    lowest = min(order.best.score for order in orders.values())
    return locally, min(n for n, order in orders.items() if order.best.score <= 1.1 * lowest)


def first_guess(
    records: SeriesData,
    scaling: Scaling,
    interpolation: str,
    hidden: int,
    lags: int,
    step: float | None,
) -> Fitted:
    observed, inputs = records.observed_names, records.input_names
    size, matrix = len(observed) + hidden, first_linear_model(records, scaling, hidden, lags)
    # Only its form is needed, and drawing its weights would compile.
    field = eqx.filter_eval_shape(
        lambda: corrected_linear_field(size, key=jax.random.key(0), inputs=len(inputs), width=0)
    )
    field = _with_linear(field, matrix[:, :-1], matrix[:, -1])
    feedthrough = np.zeros((len(observed), len(inputs))) if inputs else None
    dosing = None if records.doses is None else np.zeros((size, records.doses.shape[2]))
    system = System(field, scaling, size, observed, inputs, feedthrough, dosing)  # pyright: ignore[reportArgumentType]
    step = step or _step(matrix[:, :size] / scaling.time_unit, spacing(records))
    return Fitted(system, interpolation, step, (0.0,) * size, (1.0,) * size, 0.1)


def _fitted_order(rounds: Rounds, windows: list[int], interpolation: str, hidden: int) -> Order:
    stage, sample, trials = f"linear, {hidden} hidden", rounds.parts["sample"], []
    # A short past suits clean data, and a long one averages noise out.
    for lags in [hidden, hidden + 8] if hidden else [0]:
        guess = first_guess(sample, rounds.scaling, interpolation, hidden, lags, rounds.step)
        trials.append(rounds.improved(Trial.of(guess), stage, "sample", windows[0], _EFFORT))
    trials = [min(trials, key=lambda trial: (trial.error**2 * trial.score, trial.error))]
    for window in windows[1:]:
        trials.append(rounds.improved(trials[-1], stage, "sample", window, _EFFORT))
    return Order(trials[0], trials[-1], min(trials, key=lambda trial: trial.score))


def field_of(fitted: Fitted) -> CorrectedLinearField:
    assert isinstance(fitted.system.field, CorrectedLinearField)
    return fitted.system.field


def integrating(rounds: Rounds, trial: Trial) -> Trial:
    """The nearest linear model in which nothing depends on the observed states."""
    fitted = standardised(rounds, trial)
    field, count = field_of(fitted), len(fitted.system.observed)
    weight = np.array(field.linear.weight)
    weight[:, :count] = 0
    field = _with_linear(field, weight, np.asarray(field.linear.bias))
    system = dataclasses.replace(fitted.system, field=dataclasses.replace(field, integrals=count))
    start = Trial.of(dataclasses.replace(fitted, system=system))
    return rounds.improved(start, "linear, integrating", "sample", trial.window, _EFFORT)


def standardised(rounds: Rounds, trial: Trial) -> Fitted:
    """The same linear model with hidden states of unit size, which is what a network expects."""
    fitted, system = trial.fitted, trial.fitted.system
    field = field_of(fitted)
    size, weight = system.size, np.asarray(field.linear.weight)
    # Mixing an integral into the other states would make them depend on it.
    states = rounds.states(trial) * (np.arange(size) >= field.integrals)
    basis, offset = whitening(states, len(system.observed))
    matrix = basis @ weight[:, :size] @ np.linalg.inv(basis)
    bias = basis @ np.asarray(field.linear.bias) - matrix @ offset
    system = dataclasses.replace(
        system,
        field=_with_linear(field, np.hstack([matrix, basis @ weight[:, size:]]), bias),
        dosing=None if system.dosing is None else basis @ system.dosing,
    )
    step = rounds.step or _step(matrix / system.scaling.time_unit, spacing(rounds.parts["sample"]))
    return dataclasses.replace(
        fitted, system=system, step=step, centre=(0.0,) * size, spread=(1.0,) * size
    )


def _with_linear(
    field: CorrectedLinearField, weight: np.ndarray, bias: np.ndarray
) -> CorrectedLinearField:
    return eqx.tree_at(lambda f: (f.linear.weight, f.linear.bias), field, (weight, bias))


def _step(matrix: np.ndarray, spacing: float) -> float:
    fastest = np.abs(np.linalg.eigvals(matrix)).max()
    return spacing / min(max(math.ceil(fastest * spacing / _TURN), 1), _MOST_STEPS)
