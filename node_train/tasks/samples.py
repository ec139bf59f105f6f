"""What the tasks on a file of samples share: its three parts, their units, and class scores."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Shaped

from ..data.labelled import Labelled, Samples
from ..data.spread import moments
from ..training import Evaluation
from .origin import moved, origin_of
from .task import split


def three_parts(
    samples: Samples, validation: float, test: float
) -> tuple[Labelled, Labelled | None, Labelled]:
    """Return the parts for training, validation and the test. The file's own go before a share."""
    train, checked, held_out = samples.train, samples.validation, samples.test
    if held_out is None:
        train, held_out = split(train, test)
    if checked is None and validation:
        train, checked = split(train, validation)
    return train, checked, held_out


def channel_scales(
    x: Shaped[np.ndarray, "samples channels *space"],
) -> tuple[tuple[float, ...], ...]:
    """Return the origin of `x`, each channel's mean from there, and what to divide it by."""
    found = moments(x, (0, *range(2, x.ndim)))
    origin = origin_of(x, found)
    # A constant has no spread, so its own size has to do.
    std = np.where(found.is_constant, np.maximum(np.abs(found.mean), 1), found.std)
    return origin, tuple(moved(found.mean, origin, 0).tolist()), tuple(std.tolist())


def moved_parts(parts: Sequence[Any], origin: tuple[float, ...]) -> list[Any]:
    """Return the parts with the origin taken off each channel. A part may be None."""
    return [part and Labelled(moved(part.x, origin, 1), part.y) for part in parts]


def takes(builder: Callable, keyword: str) -> bool:
    try:
        inspect.signature(builder).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def class_scores(logits: Float[Array, "samples classes"], y: Int[Array, " samples"]) -> dict:
    guesses = jnp.where(jnp.isfinite(logits).all(1), logits.argmax(1), -1)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return {"loss": loss, "accuracy": guesses == y, "guess": guesses}


@dataclasses.dataclass(eq=False)
class Guesses:
    """Keeps the classes that scoring has found, so that a picture needs no solve of its own."""

    classes: Int[np.ndarray, " samples"] = dataclasses.field(
        default_factory=lambda: np.zeros(0, int)
    )

    def evaluation(self, measure: Callable, data: Labelled) -> Evaluation:
        """`measure` gives `class_scores`."""
        return Evaluation(measure, data, self._summarise)

    def _summarise(self, rows: dict[str, np.ndarray]) -> dict[str, float]:
        self.classes = rows["guess"]
        return {name: float(rows[name].mean()) for name in ("accuracy", "loss")}
