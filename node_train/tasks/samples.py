"""What the tasks on a file of samples share: its three parts, its moments, and class scores."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ..data.labelled import Labelled, Samples
from ..training import Evaluation
from .task import split

# So many numbers are converted to floats at a time, as all would take 8 times their size.
_PIECE_SIZE = 2**22


def three_parts(
    samples: Samples, validation: float, test: float
) -> tuple[Labelled, Labelled | None, Labelled]:
    """For training, validation and the test. The file's own test part goes before `test`."""
    train, held_out = samples.train, samples.test
    if held_out is None:
        train, held_out = split(train, test)
    train, checked = split(train, validation) if validation else (train, None)
    return train, checked, held_out


def pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(_PIECE_SIZE // x[0].size, 1)
    return (x[start : start + rows].astype(float) for start in range(0, len(x), rows))


def moments(x: np.ndarray, axis: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of what is not NaN. `axis` includes the samples'."""
    count = np.maximum(sum(np.sum(~np.isnan(piece), axis, keepdims=True) for piece in pieces(x)), 1)
    mean = sum(np.nansum(piece, axis, keepdims=True) for piece in pieces(x)) / count
    squares = sum(np.nansum((piece - mean) ** 2, axis, keepdims=True) for piece in pieces(x))
    return np.ravel(mean), np.ravel(np.sqrt(squares / count))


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
