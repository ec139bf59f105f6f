"""A linear classifier on each channel's mean and spread over a series."""

import warnings
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# A feature that varies by less between series, in standard deviations, is not magnified.
_LEAST_UNIT = 1e-2
_FOLDS = 5


def features_of(series: Float[Array, "times channels"]) -> Float[Array, " features"]:
    """Return the channels' means and then their spreads, over the rows that are not NaN."""
    is_seen = ~jnp.isnan(series)
    count = jnp.maximum(is_seen.sum(0), 1)
    mean = jnp.where(is_seen, series, 0).sum(0) / count
    variance = (jnp.where(is_seen, series - mean[None], 0) ** 2).sum(0) / count
    # The root has no derivative at zero.
    return jnp.concatenate([mean, jnp.sqrt(variance + 1e-6)])


@final
class Levels(eqx.Module):
    weight: Float[Array, "classes features"]
    bias: Float[Array, " classes"]

    def __call__(self, series: Float[Array, "times channels"]) -> Float[Array, " classes"]:
        """Return the logits of one standardised series."""
        return self.weight @ features_of(series) + self.bias


def fitted_levels(
    features: Float[np.ndarray, "series features"], y: Int[np.ndarray, " series"], classes: int
) -> Levels:
    """Return the linear model that cross-validates best, with or without the spreads."""
    # These are slow to import, and only this task needs them.
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import LogisticRegression

    centre, unit = features.mean(0), np.maximum(features.std(0), _LEAST_UNIT)
    x, width = (features - centre) / unit, len(unit)
    # The first needs the fewest series, and the second assumes less about them.
    fitters = LinearDiscriminantAnalysis("lsqr", "auto"), LogisticRegression(max_iter=200)
    # Dealt out class by class, so that each fold has its share of each.
    folds = np.argsort(np.argsort(y, kind="stable")) % _FOLDS

    def fit(fitter: Any, columns: int, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        weight, bias = np.zeros((classes, width)), np.zeros(classes)
        seen = np.unique(y[rows])
        if 1 < len(seen) < len(y[rows]):
            fitter.fit(x[rows, :columns], y[rows])
            # Of two classes, only the second gets a row.
            own = seen[-len(fitter.coef_) :]
            weight[own, :columns], bias[own] = fitter.coef_, fitter.intercept_
        return weight, bias

    def held_out_loss(choice: tuple[Any, int]) -> float:
        logits = np.zeros((len(x), classes))
        for fold in range(_FOLDS):
            weight, bias = fit(*choice, folds != fold)
            logits[folds == fold] = x[folds == fold] @ weight.T + bias
        return float(np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(y)), y]))

    # They warn of classes of one series and of slow convergence, which the scores show anyway.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        choices = [(fitter, columns) for fitter in fitters for columns in (width // 2, width)]
        weight, bias = fit(*min(choices, key=held_out_loss), slice(None))
    return Levels(
        jnp.asarray(weight / unit, float), jnp.asarray(bias - weight @ (centre / unit), float)
    )
