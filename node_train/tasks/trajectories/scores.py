"""The training loss, and the error of rollouts against lead time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...training import Evaluation
from .model import Frame, Surrogate
from .parts import Part
from .windows import Windows, read_windows

# Of a stretch of a record, unless `task.lead` says otherwise.
_LEAD = 24
# The frames of a rollout are on the device together.
_MOST_LEAD_BYTES = 2**28
# Keeps the derivative of a root finite where the error is zero.
_LEAST_SQUARE = 1e-12


def _compared(model: Surrogate, window: Windows, compare: Callable[[Frame, Frame], Any]) -> tuple:
    """Roll one window out, and return `compare(prediction, truth)` and the solution of each frame.

    Each prediction is dropped as soon as it has been compared.
    """
    targets = jnp.asarray(window.targets)

    def step(state: Frame, number: Array) -> tuple[Frame, tuple]:
        state, solution = model.advance(state, number, window.time)
        return state, (compare(state, targets[number]), solution)

    return jax.lax.scan(step, jnp.asarray(window.first), jnp.arange(len(targets)))[1]


def loss(model: Surrogate, batch: Windows) -> tuple[Float[Array, " samples"], Any]:
    """Return each window's mean over frames of the error's size, in typical changes of a frame."""
    change = model.along_channels(model.change)
    weight = np.divide(1, change, np.zeros_like(change), where=change > 0)

    def error(prediction: Frame, truth: Frame) -> Array:
        # Unlike the square, the root goes on rewarding precision once the error is small.
        return jnp.sqrt(jnp.mean((weight * (prediction - truth)) ** 2) + _LEAST_SQUARE)

    errors, solutions = jax.vmap(lambda window: _compared(model, window, error))(batch)
    return errors.mean(1), solutions


def _measure(model: Surrogate, batch: Windows) -> dict[str, Array]:
    """Return mean squares in the file's units, for each window, lead time and channel."""
    std = model.along_channels(model.std)

    def of_window(window: Any) -> dict[str, Array]:
        def squares(prediction: Frame, truth: Frame) -> dict[str, Array]:
            frames = {
                "model": std * (prediction - truth),
                "persistence": std * (window.first - truth),
                "truth": model.in_units(truth),
            }
            return {name: jnp.mean(x.reshape(len(x), -1) ** 2, 1) for name, x in frames.items()}

        return _compared(model, window, squares)[0]

    return jax.vmap(of_window)(batch)


class Errors(NamedTuple):
    """The errors of one forecast at each lead time."""

    # The norm of a frame's error as a share of the truth's, averaged over the rollouts.
    nrmse: Float[np.ndarray, " leads"]
    # In the file's units.
    rmse: Float[np.ndarray, "leads channels"]

    @classmethod
    def of(cls, rows: dict[str, np.ndarray], forecast: str) -> "Errors":
        errors, truths = (rows[name].astype(np.float64) for name in (forecast, "truth"))
        # No error is a share of a frame that is all zero.
        counts = truths.sum(2) > 0
        shares = np.sqrt(np.where(counts, errors.sum(2), 0) / np.where(counts, truths.sum(2), 1))
        return cls(shares.sum(0) / np.maximum(counts.sum(0), 1), np.sqrt(errors.mean(0)))

    @property
    def mean_nrmse(self) -> float:
        """The geometric mean over the lead times at which there is any error."""
        nrmse = self.nrmse[self.nrmse != 0]
        return float(np.exp(np.log(nrmse).mean())) if nrmse.size else 0.0


class Rollouts:
    """The rollouts by which a part is scored, and their errors once it has been.

    A run is rolled out from its first frame, and a stretch of a record from every frame. If that
    makes more than `most`, evenly spread ones are taken.
    """

    def __init__(self, part: Part, model: Surrogate, lead: int | None, most: int | None) -> None:
        if lead and lead >= part.length:
            raise ValueError(
                f"{part.source.name}: task.lead={lead} needs {lead + 1} frames, but a held-out "
                f"part has {part.length}. Lower it, or raise task.test."
            )
        frame_bytes = 4 * part.source.frame_size
        longest = min(_LEAD, part.length // 2) if part.is_stretch else part.length - 1
        self.lead = lead or max(int(min(longest, _MOST_LEAD_BYTES // frame_bytes)), 1)
        starts = part.starts(self.lead)
        starts = starts if part.is_stretch else starts[starts[:, 1] == part.start]
        chosen = np.linspace(0, len(starts) - 1, min(most or len(starts), len(starts)))
        self.starts: Int[np.ndarray, "rollouts 2"] = starts[chosen.round().astype(int)]
        self.part, self._model = part, model
        self.errors: dict[str, Errors] = {}

    def evaluation(self, summarise: Callable[[dict[str, Errors]], dict[str, float]]) -> Evaluation:
        def scores(rows: dict[str, np.ndarray]) -> dict[str, float]:
            self.errors = {name: Errors.of(rows, name) for name in ("model", "persistence")}
            return summarise(self.errors)

        load = functools.partial(read_windows, self.part.source, self._model, self.lead)
        return Evaluation(_measure, self.starts, scores, load)


def validation_scores(errors: dict[str, Errors]) -> dict[str, float]:
    return {"loss": errors["model"].mean_nrmse}


def final_scores(errors: dict[str, Errors]) -> dict[str, float]:
    own, held = errors["model"], errors["persistence"]
    scores = {"nrmse": own.mean_nrmse, "persistence_nrmse": held.mean_nrmse}
    # Channels may have different units, so only a single one has an error of its own here.
    if own.rmse.shape[1] == 1:
        lead = len(own.rmse)
        scores[f"rmse_at_{lead}"] = own.rmse[-1, 0]
        scores[f"persistence_rmse_at_{lead}"] = held.rmse[-1, 0]
    return scores
