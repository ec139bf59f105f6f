"""Chooses and fits a linear model with a network beside it, for a system with no equations."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ...zoo.structured import CorrectedLinearField
from . import linear, scales
from .grid import DEGREES
from .rounds import Effort, Rounds, Trial

_SCREENING, _FINISHING = Effort(12, 3e-3), Effort(20, 1e-3)
# From a network that can hardly move to one that is nearly free.
_DECAYS = (1e-2, 3e-3, 1e-3, 2e-4, 3e-5, 3e-6)
# An alternative has to lower the validation error to this share, or the simpler choice stands.
_CLEAR_GAIN = 0.85
_WIDTHS = (8, 16)
# A scaled error that leaves a quarter of the variance unexplained.
_POOR = 0.5
# A model drifts if its free runs are this many times worse than its windows.
_DRIFT = 20
# Records of up to so many solver steps leave a network in doubt, and are quick to fit again.
_SHORT_STEPS, _MEMBERS = 4000, 6
_ATTEMPTS = 3
# A linear model that loses this much without feedback from the outputs plainly needs it.
_INTEGRATING_LOSS = 3
_CLOSE_FIT, _CLOSE_FIT_ALLOWANCE = 0.05, 5


class Design(NamedTuple):
    hidden: int
    interpolation: str
    width: int
    reads_inputs: bool  # whether the network does; the linear part always does
    starts_long: bool  # from the linear model of long windows, and not that of short ones
    integrates: bool = False  # whether no rate depends on the observed states


@dataclasses.dataclass(eq=False)
class BlackBox:
    """A setting that is None is chosen. `build(size, key=, **keys)` makes the field."""

    rounds: Rounds
    build: Callable[..., CorrectedLinearField]
    windows: list[int]
    window: int | None
    interpolation: str | None
    width: int | None
    seed: int
    # In training, of the networks that have been started.
    _lowest_error: float = np.inf

    def fit(self, linear_models: linear.Orders) -> list[Trial]:
        """The models to average. They never score worse than the best linear one."""
        rounds, (orders, baseline) = self.rounds, linear_models
        if self.width == 0 or baseline.score < linear.EXACT:
            return [baseline]
        members, best = [baseline], baseline
        linear_error = min(order.longest.error for order in orders.values())
        for attempt in range(_ATTEMPTS):
            design, trial = self._screened(orders, attempt * _MEMBERS)
            finished = self._finished(trial, design)
            if rounds.history.search.tries_fewer_states and not self._is_short(finished):
                design, finished = self._smallest(orders, design, finished)
            design, trial = self._simplest(orders, design, finished, attempt * _MEMBERS)
            members, is_short = [trial], self._is_short(trial)
            for start in range(1, _MEMBERS if is_short else 1):
                started = self._started(orders, design, attempt * _MEMBERS + start)
                members.append(self._finished(started, design))
            best = min(members, key=lambda member: member.score)
            # A system that is plainly not linear deserves another try, if that is quick.
            is_nonlinear = self._lowest_error < 0.5 * linear_error
            if best.score < baseline.score or not (is_short and is_nonlinear):
                break
        if best.score >= baseline.score:
            return [baseline]
        members = [member for member in members if member.score < 2 * best.score]
        mean_score = rounds.score([member.fitted for member in members])
        # The best of several owes some of its lead to luck, so the mean has the benefit of doubt.
        is_mean_good = mean_score < min(1.5 * best.score, baseline.score)
        options = [members, [best]] if is_mean_good else [[best]]
        linear_error = rounds.free_run_error([baseline.fitted], "judged")
        for members in options:
            fits = [each.fitted for each in members]
            # A linear model may meet a short validation part by luck, and drift everywhere else.
            is_far_better = rounds.score(fits) < 0.5 * baseline.score
            if is_far_better or rounds.free_run_error(fits, "judged") <= linear_error:
                return members
        return [baseline]

    def _screened(self, orders: dict[int, linear.Order], start: int) -> tuple[Design, Trial]:
        """Changes one setting at a time, and keeps the changes that clearly help."""
        search = self.rounds.history.search
        noise = scales.noise(self.rounds.parts["sample"], self.rounds.scaling)
        fewest, freely = linear.likely_orders(orders, noise if search.allows_for_noise else 0)
        order, has_inputs = orders[fewest], bool(self.rounds.parts["sample"].input_names)
        design = Design(
            hidden=fewest,
            interpolation=order.local.fitted.interpolation,
            width=self.width or _WIDTHS[0],
            reads_inputs=False,
            starts_long=has_inputs and order.longest.error < 0.5,
        )
        best = self._started(orders, design, start)

        def helps(**change: Any) -> bool:
            nonlocal design, best
            if (other := design._replace(**change)) == design or other.hidden not in orders:
                return False
            if is_better := _is_clearly_better(trial := self._started(orders, other, start), best):
                design, best = other, trial
            return is_better

        if len(self.windows) > 1:
            helps(starts_long=False)
        # An oscillation takes two states, and an output such as a speed's size shows neither alone.
        while helps(hidden=design.hidden + 1) or (
            best.score > _POOR and search.adds_two_states and helps(hidden=design.hidden + 2)
        ):
            pass
        if freely > design.hidden + 1:
            helps(hidden=freely)
        for interpolation in DEGREES if has_inputs and not self.interpolation else ():
            if interpolation != order.local.fitted.interpolation:
                helps(interpolation=interpolation)
        helps(reads_inputs=has_inputs)
        helps(width=self.width or _WIDTHS[1])
        return design, best

    def _is_short(self, trial: Trial) -> bool:
        return len(self.rounds.grid(trial.fitted, "training").steps.time) <= _SHORT_STEPS

    def _smallest(
        self, orders: dict[int, linear.Order], design: Design, finished: Trial
    ) -> tuple[Design, Trial]:
        """`finished`, or its like with the fewest states if that does about as well.

        Screening is brief, and there spare states can stand in for what a network learns later.
        """
        fewest = linear.likely_orders(orders, noise=0)[0]
        if fewest >= design.hidden:
            return design, finished
        smaller = design._replace(hidden=fewest)
        trial = self._finished(self._started(orders, smaller, 0), smaller)
        return (design, finished) if _is_clearly_better(finished, trial) else (smaller, trial)

    def _simplest(
        self, orders: dict[int, linear.Order], design: Design, finished: Trial, start: int
    ) -> tuple[Design, Trial]:
        """`finished`, or its like with no feedback from the outputs if that does about as well."""
        rounds, local = self.rounds, orders[design.hidden].local
        if not rounds.parts["sample"].input_names:
            return design, finished
        if linear.integrating(rounds, local).error > _INTEGRATING_LOSS * local.error:
            return design, finished
        simpler = design._replace(integrates=True)
        trial = self._finished(self._started(orders, simpler, start), simpler)
        # On a record of one repeated stroke, a network can learn the forces from the position,
        # and validation on the same stroke cannot tell. So a close fit without that counts more.
        allowance = _CLOSE_FIT_ALLOWANCE if trial.score < _CLOSE_FIT else 1
        return (simpler, trial) if trial.score < allowance * finished.score else (design, finished)

    def _started(self, orders: dict[int, linear.Order], design: Design, start: int) -> Trial:
        order, stage = orders[design.hidden], _stage(design)
        first = order.longest if design.starts_long else order.local
        if first.fitted.interpolation != design.interpolation:
            moved = Trial.of(dataclasses.replace(first.fitted, interpolation=design.interpolation))
            first = self.rounds.improved(moved, stage, "sample", first.window, _SCREENING)
        if design.integrates and first.window_states:
            first = linear.integrating(self.rounds, first)
        if first.window_states is None:
            return first
        fitted = linear.standardised(self.rounds, first)
        system, linear_field = fitted.system, linear.field_of(fitted)
        keys = {
            "inputs": len(system.inputs),
            "width": design.width,
            "reads_inputs": design.reads_inputs,
        }
        with self.rounds.history.simulators.compiling():
            key = jax.random.fold_in(jax.random.key(self.seed), start)
            field = jax.device_get(self.build(system.size, key=key, **keys))
        field = dataclasses.replace(
            field, linear=linear_field.linear, integrals=linear_field.integrals
        )
        system = dataclasses.replace(system, field=field)
        trial = Trial.of(dataclasses.replace(fitted, system=system))
        tried = []
        for window in self.windows[-1:] if design.starts_long else self.windows:
            tried.append(
                trial := self.rounds.improved(
                    trial, stage, "sample", window, _SCREENING, _DECAYS[0]
                )
            )
        best = _longest_that_does_well(tried)
        for decay in _DECAYS[1:4]:
            freer = self.rounds.improved(best, stage, "sample", best.window, _SCREENING, decay)
            has_gained = freer.score < _CLEAR_GAIN * best.score
            best = min(best, freer, key=lambda trial: trial.score)
            if not has_gained:
                break
        self._lowest_error = min(self._lowest_error, best.error)
        return best

    def _finished(self, trial: Trial, design: Design) -> Trial:
        """Lets the network go further for as long as that helps, and then takes in every row."""
        rounds, best, idle, stage = self.rounds, trial, 0, _stage(design)
        for decay in [decay for decay in _DECAYS[1:] if decay <= trial.decay]:
            trial = rounds.improved(trial, stage, "sample", trial.window, _FINISHING, decay)
            idle = 0 if trial.score < 0.98 * best.score else idle + 1
            best = min(best, trial, key=lambda trial: trial.score)
            if idle == 2:
                break
        if rounds.history.search.lengthens_windows and best.score > _DRIFT * best.error:
            best = self._on_longer_windows(best, stage)
        return rounds.on_all_rows(best, stage, self.window, _FINISHING)

    def _on_longer_windows(self, best: Trial, stage: str) -> Trial:
        """For a model that fits its windows and yet drifts, as one that integrates its errors does.

        The pull grows with the error, so the usual one would undo what short windows have taught.
        """
        trial = best
        for window in [window for window in self.windows if window > best.window]:
            trial = self.rounds.improved(trial, stage, "sample", window, _FINISHING, _DECAYS[-2])
            best = min(best, trial, key=lambda trial: trial.score)
        return best


def _is_clearly_better(trial: Trial, other: Trial) -> bool:
    """A short validation part is a noisy judge, so halving the training error settles a tie."""
    has_halved = trial.window == other.window and trial.error < 0.5 * other.error
    return trial.score < (1 if has_halved else _CLEAR_GAIN) * other.score


def _longest_that_does_well(trials: list[Trial]) -> Trial:
    lowest = np.min([trial.score for trial in trials])
    return [trial for trial in trials if _CLEAR_GAIN * trial.score <= lowest][-1]


def _stage(design: Design) -> str:
    stage = f"network of {design.width}, {design.hidden} hidden, {design.interpolation}"
    return f"{stage}, integrating" if design.integrates else stage
