"""The loss, the scores and the closing picture that all classifiers share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ..data.labelled import Labelled
from ..training import Evaluation
from .origin import at_origin
from .pictures import draw_guesses
from .samples import moved_parts
from .task import NewData, Task


class Classified(NamedTuple):
    """What a classifier makes of one sample."""

    logits: Float[Array, " classes"]
    solution: diffrax.Solution
    # Training adds this to the cross-entropy, and scoring does not.
    penalty: Float[Array, ""] | float = 0.0


def classifier_task(
    model: Any,
    classify: Callable[[Any, Array], Classified],
    batches: Callable[[int], Labelled],
    checked: Labelled | None,
    held_out: Labelled,
    picture: str,
) -> Task:
    """Return the task of training `model` by cross-entropy.

    Args:
        model: It has the fields `labels` and `origin`.
        classify: `classify(model, x)` takes one sample, from which the origin has been taken off.
        batches: The training batch of each step.
        checked: The validation part, if there is one.
        held_out: The test part.
        picture: The name of the file in which the test part's guesses are drawn.
    """
    # Scoring keeps its guesses, so that the picture needs no solve of its own.
    test_guesses = np.zeros(0, int)

    def classified(model: Any, batch: Labelled) -> Classified:
        return jax.vmap(functools.partial(classify, at_origin(model)))(batch.x)

    def loss(model: Any, batch: Any) -> tuple[Float[Array, " samples"], diffrax.Solution]:
        logits, solution, penalty = classified(model, batch)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y) + penalty, solution

    def measure(model: Any, batch: Any) -> dict[str, Array]:
        logits, solution, _ = classified(model, batch)
        logits = jnp.where(jax.vmap(diffrax.is_okay)(solution.result)[:, None], logits, jnp.nan)
        guesses = jnp.where(jnp.isfinite(logits).all(1), logits.argmax(1), -1)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.y)
        return {"loss": losses, "accuracy": guesses == batch.y, "guess": guesses}

    def test_scores(rows: dict[str, np.ndarray]) -> dict[str, float]:
        nonlocal test_guesses
        test_guesses = rows["guess"]
        return _scores(rows)

    def present(model: Any, run_dir: Path) -> None:
        draw_guesses(held_out, test_guesses, model.labels, run_dir / picture)

    validation = checked and Evaluation(measure, checked, _scores)
    test = Evaluation(measure, held_out, test_scores)
    return Task(model, loss, batches, validation, test, present)


def scored_on(
    model: Any, classify: Callable[[Any, Array], Classified], part: Labelled, picture: str
) -> NewData:
    """Return the scoring of a trained classifier on samples that have been numbered as its own."""
    (part,) = moved_parts([part], model.origin)
    task: Any = classifier_task(model, classify, lambda _: part, None, part, picture)
    return NewData(task.test, task.present)


def _scores(rows: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(rows[name].mean()) for name in ("accuracy", "loss")}
