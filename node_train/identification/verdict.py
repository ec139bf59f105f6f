"""Free-run scores beside those of simple baselines, and what they say about a fit."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ..data.spread import is_constant
from .readers import SeriesData

Values = Float[np.ndarray, "rows observed"]
# To count as better, an error has to be below this share of the baseline's.
_BETTER = 0.98


class Score(NamedTuple):
    part: str
    column: str
    rmse: float
    r2: float
    linear_rmse: float | None
    linear_r2: float | None
    mean_rmse: float  # of predicting the mean of the training part
    rows: int


def scores_of(
    part: str,
    records: SeriesData,
    is_scored: Bool[np.ndarray, " rows"],
    model: Values,
    linear: Values | None,
    means: np.ndarray,
) -> Iterator[Score]:
    for index, name in enumerate(records.observed_names):
        rows = is_scored & ~np.isnan(records.observed[:, index])
        if rows.any():
            measured = records.observed[rows, index]
            baseline = (None, None) if linear is None else _errors(linear[rows, index], measured)
            mean_rmse = _errors(means[index], measured)[0]
            yield Score(
                part,
                name,
                *_errors(model[rows, index], measured),
                *baseline,
                mean_rmse,
                len(measured),
            )


def _errors(predicted: np.ndarray, measured: np.ndarray) -> tuple[float, float]:
    """RMSE and R². A free run that failed gives NaN, and so does R² of a constant column."""
    with np.errstate(all="ignore"):
        square = np.mean((predicted - measured) ** 2)
        variance = np.nan if is_constant(measured).all() else measured.var()
        return float(np.sqrt(square)), float(1 - square / variance)


def faults(scores: Sequence[Score], has_equations: bool, is_linear: bool) -> Iterator[str]:
    """The gravest fault of each column."""
    for column in dict.fromkeys(score.column for score in scores):
        own = [score for score in scores if score.column == column]
        if fault := next(_faults(own, has_equations, is_linear), None):
            yield fault


def _faults(scores: list[Score], has_equations: bool, is_linear: bool) -> Iterator[str]:
    training, held_out = scores[0], scores[1:] or scores

    def fit_of(score: Score) -> str:
        return f"The fit of {score.column} on the {score.part} part (RMSE {score.rmse:.3g})"

    remedy = (
        "Check the equations and the first guesses of their constants, or try the default model."
        if has_equations
        else "Check that data.inputs names all that drives it, and that the rows are close "
        "enough in time to follow it. It may also be noise, or chaotic."
    )
    for score in scores:
        if not np.isfinite(score.rmse):
            yield f"The free run of {score.column} blows up on the {score.part} part. {remedy}"
    for share, how_much in (_BETTER, "no"), (0.7, "little"):
        for score in reversed(scores):
            if score.rmse >= share * score.mean_rmse > 0:
                mean = f"the mean ({score.mean_rmse:.3g})"
                yield f"{fit_of(score)} is {how_much} better than {mean}. {remedy}"
    for score in () if is_linear else held_out:
        # Where the fit is all but exact, the system is simply linear.
        if score.linear_rmse and score.rmse >= _BETTER * score.linear_rmse and not score.r2 > 0.99:
            advice = (
                remedy
                if has_equations
                else (
                    "The rest may be noise. If the residuals in fit.png show a pattern, try more "
                    "data, another task.hidden, or known equations."
                )
            )
            linear = f"a linear model ({score.linear_rmse:.3g})"
            yield f"{fit_of(score)} is no better than {linear}. {advice}"
    for score in held_out:
        if score.rmse > 3 * training.rmse and score.r2 < 0.9:
            yield (
                f"{fit_of(score)} is far worse than on the training part ({training.rmse:.3g}). "
                "Train on more data, or on data more like that part, or use known equations."
            )


def table(scores: Sequence[Score]) -> list[list[str]]:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None or np.isnan(value) else format(value, form)

    lines = [["part", "column", "RMSE", "R²", "linear RMSE", "linear R²", "mean RMSE"]]
    for score in scores:
        figures = map(shown, score[2:7], (".4g", ".4f", ".4g", ".4f", ".4g"))
        lines.append([score.part, score.column, *figures])
    return lines


def metrics(scores: Sequence[Score], spreads: dict[str, float]) -> dict[str, float]:
    """For summary.json. The loss is the mean square error in units of each column's spread."""
    found = {}
    for part in ("validation", "test"):
        if own := [score for score in scores if score.part == part]:
            squares, counts = np.array([(score.rmse**2, score.rows) for score in own]).T
            scales = np.array([spreads[score.column] for score in own]) ** 2
            found[f"{part}_loss"] = float(np.average(squares / scales, weights=counts))
            found[f"{part}_rmse"] = float(np.sqrt(np.average(squares, weights=counts)))
            if len(spreads) > 1:
                found |= {f"{part}_rmse_{score.column}": score.rmse for score in own}
    return found
