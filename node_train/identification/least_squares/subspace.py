"""A first linear model from regressions alone, which needs no starting guess."""

import itertools

import numpy as np
import scipy.linalg
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from ..readers import SeriesData
from ..scaling import Scaling, spacing

# Samples to a unit of time. Closer ones show the noise and not the dynamics.
_SAMPLES = 8
_MOST_FRAMES = 2048


def first_linear_model(
    records: SeriesData, scaling: Scaling, hidden: int, lags: int
) -> Float[np.ndarray, "state state+inputs+1"]:
    """[A B c] of dx/dt = A x + B u + c in scaled units, where x is the observed and hidden states.

    The hidden states are the combinations of past samples that best predict the later outputs,
    beyond what the present output and the later inputs do.
    """
    interval = max(spacing(records), scaling.time_unit / _SAMPLES)
    series = _resampled(records, scaling, interval)
    observed, inputs = len(records.observed_names), len(records.input_names)
    size, width, longest = observed + hidden, observed + inputs, max(map(len, series), default=0)
    lags = min(lags, longest // 4, sum(map(len, series)) // (6 * width)) if hidden else 0
    if longest < 3 or lags * width < hidden:
        # Too few rows to regress on: a chain of lags, which least squares has to shape.
        chain = np.eye(size, size + inputs + 1, 1) / 2 - np.eye(size, size + inputs + 1)
        return chain * np.linspace(0.5, 1, size)[:, None]
    span = 2 * lags + 2
    stride = -(-sum(map(len, series)) // _MOST_FRAMES)
    frames = np.concatenate(
        [sliding_window_view(x, span, 0)[::stride] for x in series if len(x) >= span]
    )
    now, following = (frames[:, :observed, lags + shift] for shift in (0, 1))
    if hidden:
        past, next_past = (frames[..., s : lags + s].reshape(len(frames), -1) for s in (0, 1))
        later_inputs = frames[:, observed:, lags:].reshape(len(frames), -1)
        later = frames[:, :observed, lags + 1 :].reshape(len(frames), -1)
        effect = _regressed(np.hstack([past, now, later_inputs]), later)
        effect = effect[: past.shape[1]]
        news = past - _with_ones(now) @ _regressed(now, past)
        directions = effect @ np.linalg.svd(news @ effect, full_matrices=False)[2][:hidden].T
        directions = np.pad(directions, ((0, 0), (0, hidden - directions.shape[1])))
        now, following = (
            np.hstack([now, past @ directions]),
            np.hstack([following, next_past @ directions]),
        )
        basis, offset = whitening(now, observed)
        now, following = now @ basis.T + offset, following @ basis.T + offset
    # Inputs that are not held act through their next sample too.
    held, change = (
        frames[:, observed:, lags],
        np.diff(frames[:, observed:, lags : lags + 2])[..., 0],
    )
    discrete = _regressed(np.hstack([change, now, held]), following)[inputs:].T
    return _continuous(discrete, interval / scaling.time_unit)


def whitening(
    states: Float[np.ndarray, "rows state"], observed: int
) -> tuple[np.ndarray, np.ndarray]:
    """T and t that make the hidden states of T x + t uncorrelated, with mean 0 and variance 1."""
    basis, offset = np.eye(states.shape[1]), np.zeros(states.shape[1])
    shown, hidden = states[:, :observed], states[:, observed:]
    effect = _regressed(shown, hidden)
    rest = hidden - _with_ones(shown) @ effect
    values, vectors = np.linalg.eigh(rest.T @ rest / len(rest))
    scale = (vectors / np.sqrt(np.maximum(values, 1e-10 * values.max(initial=1e-10)))).T
    basis[observed:] = scale @ np.hstack([-effect[:-1].T, np.eye(len(scale))])
    offset[observed:] = -scale @ effect[-1]
    return basis, offset


def _resampled(records: SeriesData, scaling: Scaling, interval: float) -> list[np.ndarray]:
    """Each series' scaled outputs at even times, beside its mean inputs until the next."""
    observed, inputs, found = scaling.observed(records), scaling.inputs(records), []
    for start, end in itertools.pairwise(records.bounds):
        times, seen = (
            records.times[start:end] - records.times[start],
            ~np.isnan(observed[start:end]),
        )
        count = min(int(times[-1] / interval + 1e-6), 20 * len(times)) + 1
        even = np.arange(count + 1) * interval
        if seen.any(axis=0).all():
            pairs = zip(observed[start:end].T, seen.T, strict=True)
            columns = [np.interp(even[:-1], times[has], y[has]) for y, has in pairs]
            for u in inputs[start:end].T:
                integral = np.append(0, np.cumsum(u[:-1] * np.diff(times)))
                columns.append(np.diff(np.interp(even, times, integral)) / interval)
            found.append(np.column_stack(columns))
    return found


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.column_stack([x, np.ones(len(x))])


def _regressed(given: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The coefficients, with the intercept last."""
    return np.linalg.lstsq(_with_ones(given), wanted, rcond=1e-7)[0]


def _continuous(discrete: np.ndarray, interval: float) -> np.ndarray:
    """The model whose samples, with inputs held, follow `discrete`. It is made not to grow."""
    size = len(discrete)
    values, vectors = np.linalg.eig(discrete[:, :size])
    # No real system changes sign at every sample, or forgets within one.
    angles = np.where(np.isreal(values), 0, np.angle(values))
    rates = (np.log(np.clip(np.abs(values), 0.2, 1)) + 1j * angles) / interval
    matrix = (vectors * rates @ np.linalg.pinv(vectors)).real
    block = np.block([[matrix, np.eye(size)], [np.zeros((size, 2 * size))]])
    integral = scipy.linalg.expm(block * interval)[:size, size:]
    return np.hstack([matrix, np.linalg.lstsq(integral, discrete[:, size:])[0]])
