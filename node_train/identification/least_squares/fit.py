"""A least-squares run from start to end."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...planning.budget import Budget
from ...runs import changes
from ...runs.recorder import Recorder
from ...runs.records import LEAST_SQUARES, Summary
from ...training import FitOptions, TrainingError
from ...training.options import recorder_for
from ..conditions import Conditions
from ..parts import source_of
from ..problem import SeriesProblem
from ..readers import SeriesData
from ..results import Models, judge
from ..scaling import ranges, spacing
from . import linear, scales
from .black_box import BlackBox
from .fitted import Fitted, precisely
from .given_field import TO_THE_END, fit_given
from .history import History, OutOfSteps
from .model import IdentifiedModel
from .rounds import Effort, Rounds, Trial
from .simulator_cache import SimulatorCache
from .system import System
from .uncertainty import uncertainty

# The most rows that a black box's choices are tried on, that it is finished on, and judged on.
_SAMPLE_ROWS, _TRAINING_ROWS, _JUDGED_ROWS = 8192, 65_536, 32_768
# Opening rows, unless the sampling is so fine that they would show too little.
_OPENING_ROWS = 50
# With more training rows than this, the validation rows would add little.
_FEW_ROWS = 4000
_REFIT = Effort(30, 1e-3)


@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquares:
    """Fits a problem by Levenberg-Marquardt iterations, and records them as a run."""

    problem: SeriesProblem

    def __call__(
        self, *, steps: int, budget: Budget, run_dir: Path | None, options: FitOptions
    ) -> tuple[Summary, Callable[[Path], None]]:
        """Fit, and return the summary with a function that presents the result in a folder."""
        is_double, problem = jax.dtypes.canonicalize_dtype(float) == np.float64, self.problem
        with (
            precisely(),
            recorder_for(options, run_dir, steps) as recorder,
            contextlib.closing(SimulatorCache(budget, recorder)) as simulators,
        ):
            history, guess = History(recorder, simulators, self._identity(options)), self._guess()
            warmup = self._opening_rows(guess.system, history)

            def model_of(trials: list[Trial]) -> IdentifiedModel:
                return _stored(self._model(trials, warmup), is_double)

            def keep(trial: Trial) -> None:
                history.keep(model_of([trial]), trial.step)

            rounds = self._rounds(history, warmup, problem.field is None, keep)
            # This refuses a budget that is far too small before anything is written.
            rounds.simulator(guess, rounds.grid(guess, "training"))
            with history.recording():
                trials, best_linear = self._fit(rounds, guess)
                last = self._refitted(rounds, trials)
                models = Models(model_of(trials), model_of(last))
                history.keep(models.final, max(trial.step for trial in last))
                # What follows compiles as it goes, and needs no more than the fit did.
                simulators.memory.pause()
                errors = uncertainty(rounds, last[0])
                if problem.field is None:
                    baselines = self._baselines(rounds, best_linear or trials[0])
                else:
                    baselines = self.linear_models(warmup, budget)
                chosen = _chosen(last, rounds, problem.field is None)
                judged = judge(models, baselines, problem.parts, chosen, errors, rounds.warnings)
                history.finish(judged.metrics)
        return history.summary, judged.present

    def linear_models(self, warmup: int, budget: Budget = "auto") -> Models | None:
        """The best linear model, with hidden states of unit size. Its fit is not logged."""
        recorder = Recorder(None, 10**9)
        with precisely(), contextlib.closing(SimulatorCache(budget, recorder)) as simulators:
            rounds = self._rounds(
                History(recorder, simulators, {}), max(warmup, 1), True, lambda _: None
            )
            hidden = self.problem.hidden if self.problem.field is None else None
            best = self._linear_orders(rounds, hidden).best
            if not np.isfinite(best.score):
                return None
            best = dataclasses.replace(best, fitted=linear.standardised(rounds, best))
            return self._baselines(rounds, best)

    def _baselines(self, rounds: Rounds, trial: Trial) -> Models:
        both = [trial], self._refitted(rounds, [trial])
        return Models(*(self._model(trials, rounds.warmup) for trials in both))

    def _refitted(self, rounds: Rounds, trials: list[Trial]) -> list[Trial]:
        """On the validation rows too, once they have served, if there are few rows to spare."""
        if "both" not in rounds.parts:
            return trials
        refitted = []
        with contextlib.suppress(OutOfSteps):
            for trial in trials:
                is_whole = (
                    not self.problem.window
                    and trial.window >= self.problem.parts["training"].lengths.max()
                )
                window = int(rounds.parts["both"].lengths.max()) if is_whole else trial.window
                effort = _REFIT if trial.fitted.system.known is None else TO_THE_END
                again = rounds.improved(
                    trial, "with validation rows", "both", window, effort, trial.decay
                )
                refitted.append(again)
            is_sound = all(np.isfinite(trial.score) for trial in refitted)
            score = rounds.score([trial.fitted for trial in trials])
            if is_sound and rounds.score([trial.fitted for trial in refitted]) < 1.1 * score:
                return refitted
        return trials

    def _fit(self, rounds: Rounds, guess: Fitted) -> tuple[list[Trial], Trial | None]:
        """The models to average, and the best linear one if the fit has found that on its way."""
        trials, orders = [], None
        with contextlib.suppress(OutOfSteps):
            if self.problem.field is None:
                orders = self._linear_orders(rounds, self.problem.hidden)
                width = inspect.signature(self.problem.builder).parameters["width"].default
                settings = self.problem.window, self.problem.interpolation, width, self.problem.seed
                trials = BlackBox(
                    rounds, self.problem.builder, self._windows("sample", rounds), *settings
                ).fit(orders)
            else:
                windows = self._windows("training", rounds)
                trials = [
                    fit_given(
                        rounds, guess, windows, self._interpolations(), self.problem.step is None
                    )
                ]
        if not trials:
            rounds.warn(
                f"The fit was cut short at steps={rounds.history.steps}, and this is the best "
                "model so far. Raise steps, and continue with resume=true."
            )
            trials = [rounds.best] if rounds.best else []
        if not trials or not np.isfinite(trials[0].error):
            raise TrainingError(
                "Every simulation blew up or gave NaN. Check the equations and the first guesses "
                "of their constants, and that the columns which model.initial reads are filled in "
                "each series' first row. For stiff equations, set solver=kvaerno3."
            )
        return trials, orders and orders.best

    def _linear_orders(self, rounds: Rounds, hidden: int | None) -> linear.Orders:
        windows = self._windows("sample", rounds)
        return linear.fit_orders(
            rounds, windows, self._interpolations()[0], hidden, self.problem.window
        )

    def _guess(self) -> Fitted:
        training, interpolation = (
            self.problem.parts["training"],
            self.problem.interpolation or "hold",
        )
        if self.problem.field is None:
            sample = _thinned(training, _SAMPLE_ROWS)
            return linear.first_guess(
                sample,
                self.problem.scaling,
                interpolation,
                self.problem.hidden or 0,
                1,
                self.problem.step,
            )
        system = System(
            self.problem.field,
            self.problem.scaling,
            self.problem.size,
            training.observed_names,
            training.input_names,
        )
        centre, spread = (tuple(x.tolist()) for x in system.typical())
        return Fitted(
            system, interpolation, self.problem.step or spacing(training), centre, spread, 1e-2
        )

    def _rounds(
        self, history: History, warmup: int, is_thinned: bool, on_best: Callable[[Trial], None]
    ) -> Rounds:
        training = self.problem.parts["training"]
        judged = self.problem.parts.get("validation", training)
        parts = {"training": training, "sample": training, "judged": judged}
        if self.problem.both and len(training.times) <= _FEW_ROWS:
            parts["both"] = self.problem.both
        if is_thinned:
            parts["training"] = _thinned(training, _TRAINING_ROWS)
            parts["sample"] = _thinned(parts["training"], _SAMPLE_ROWS)
            parts["judged"] = _thinned(judged, _JUDGED_ROWS)
        long = _thinned(training, _JUDGED_ROWS)
        if long.lengths.max() > 2 * judged.lengths.max():
            parts["long"] = long
        return Rounds(
            history,
            parts,
            self.problem.scaling,
            warmup,
            self.problem.step,
            "validation" in self.problem.parts,
            on_best,
        )

    def _opening_rows(self, system: System, history: History) -> int:
        """At most a third of a typical series in the part where they are shortest."""
        if not system.estimated.any():
            return 0
        # The test part's length has no say, so that the fit is the same whatever is tested on.
        seen = [records for part, records in self.problem.parts.items() if part != "test"]
        typical = min(np.median(records.lengths) for records in seen)
        needed = scales.opening_rows(self.problem.parts["training"], self.problem.scaling)
        most = max(_OPENING_ROWS, needed if history.search.adapts_opening else 0)
        warmup = self.problem.warmup or int(np.clip(typical // 3, 1, most))
        for part, records in self.problem.parts.items():
            if np.isnan(records.observed[records.offsets >= warmup]).all():
                raise ValueError(
                    f"The {part} part has no observation to score after the {warmup} rows that "
                    "set the initial state. Lower task.warmup, or give that part more rows."
                )
        return warmup

    def _windows(self, part: str, rounds: Rounds) -> list[int]:
        """Up to whole series, or to the window that the user set."""
        records = rounds.parts[part]
        longest = min(int(records.lengths.max()), self.problem.window or len(records.times))
        follows_bends = rounds.history.search.windows_follow_bends
        rows_of = scales.rows_of_a_bend if follows_bends else scales.rows_of_a_swing
        fewest = 16 if self.problem.field is None else 8
        return scales.windows(max(rows_of(records, self.problem.scaling), fewest), longest)

    def _interpolations(self) -> list[str]:
        """The likelier first: cubic for inputs that move smoothly, unlike steps or white noise."""
        if self.problem.interpolation:
            return [self.problem.interpolation]
        training = self.problem.parts["training"]
        moves = np.diff(self.problem.scaling.inputs(training), axis=0)[training.offsets[1:] > 0]
        if not moves.any():
            return ["hold"]
        moves = moves[:, moves.any(axis=0)]
        is_smooth = ((moves != 0).mean(axis=0) > 0.5) & ((moves**2).mean(axis=0) < 1.5)
        return ["cubic", "hold"] if is_smooth.all() else ["hold", "cubic"]

    def _model(self, trials: list[Trial], warmup: int) -> IdentifiedModel:
        training = self.problem.parts["training"]
        fitted_on = (trials[0].part == "both" and self.problem.both) or training
        return IdentifiedModel(
            members=tuple(trial.fitted for trial in trials),
            data=source_of(self.problem.data).to_store(),
            dated=training.dated,
            hold=self.problem.interpolation in (None, "hold"),
            window=trials[0].window,
            warmup=warmup,
            ranges=ranges(fitted_on.observed),
            conditions=Conditions.of(fitted_on),
        )

    def _identity(self, options: FitOptions) -> dict[str, Any]:
        seen = [records for part, records in self.problem.parts.items() if part != "test"]
        arrays = [(x.bounds, x.times, x.observed, x.inputs, x.doses) for x in seen]
        names = ("hidden", "window", "warmup", "interpolation")
        return {
            "the checksum of the data": changes.describe_data(arrays)["sha256"][:12],
            "model": (options.config or {}).get("model"),
            "task": {name: getattr(self.problem, name) for name in names}
            | {"log": self.problem.scaling.log},
            "solver.dt": self.problem.step,
            "task.refit": self.problem.both is not None,
            "seed": self.problem.seed,
        }


def _chosen(trials: list[Trial], rounds: Rounds, is_black_box: bool) -> dict[str, Any]:
    fitted, system = trials[0].fitted, trials[0].fitted.system
    chosen: dict[str, Any] = {"method": LEAST_SQUARES, "states": system.size}
    if is_black_box:
        net = getattr(system.field, "net", None)
        chosen["hidden"] = system.size - len(system.observed)
        chosen["width"] = len(net.layers[0].weight) if net else 0
        chosen |= {"integrates": True} if getattr(system.field, "integrals", 0) else {}
        chosen["models_averaged"] = len(trials)
    if system.inputs:
        chosen["interpolation"] = fitted.interpolation
    return chosen | {
        "window": trials[0].window,
        "warmup": rounds.warmup,
        "solver_step": fitted.step,
        "rows_fitted": len(rounds.parts[trials[0].part].times),
        "refit": trials[0].part == "both",
    }


def _thinned(records: SeriesData, most_rows: int) -> SeriesData:
    """At most about so many rows, as whole series or long stretches from all over the record."""
    if len(records.times) <= 1.25 * most_rows:
        return records
    begins = records.offsets % (most_rows // 4) == 0
    stretch, count = np.cumsum(begins) - 1, int(begins.sum())
    wanted = max(round(count * most_rows / len(records.times)), 1)
    return records.stretches(
        np.isin(stretch, ((np.arange(wanted) + 0.5) * count / wanted).astype(int))
    )


def _stored(model: IdentifiedModel, is_double: bool) -> IdentifiedModel:
    """In the precision that the run asks for, in which it is then scored too."""
    dtype = np.float64 if is_double else np.float32
    return jax.tree.map(lambda x: np.asarray(x, dtype) if eqx.is_inexact_array(x) else x, model)
