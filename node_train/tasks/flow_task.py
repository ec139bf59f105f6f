"""The loss and the scores that all flows share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, PyTree

from ..flows import Flow
from ..training import Evaluation, Output
from .task import Task


class Encoded(NamedTuple):
    """A batch of data as the states of a flow."""

    flow: Flow
    states: Float[Array, "samples *shape"]
    # For each sample, the logarithm of the Jacobian determinant of the map from data to states.
    log_slopes: Float[Array, " samples"]
    conditions: PyTree = None
    probes: Float[Array, "samples *shape"] | None = None
    trace: Callable | None = None

    def output(self, score: str = "nll", unit: float = 1.0) -> Output:
        """Return the flow's loss as that of the data, in units of `unit` nats.

        The metric that is named `score` is the negative log-likelihood, without any penalty.
        """
        found: Any = self.flow.output(self.states, self.conditions, self.probes, self.trace)
        metrics = dict(found.metrics)
        metrics[score] = metrics.pop("nll") - self.log_slopes
        metrics = {name: value / unit for name, value in metrics.items()}
        return Output((found.value - self.log_slopes) / unit, found.solution, metrics)


def flow_task(
    model: PyTree,
    encode: Callable[[Any, Any], Encoded],
    measure: Callable[..., dict[str, Array]],
    batches: Callable[[int], PyTree],
    checked: PyTree,
    held_out: PyTree,
    *,
    score: str = "nll",
    unit: float = 1.0,
    baselines: Callable[[], dict[str, float]] = dict,
    present: Callable[[Any, Path], None] | None = None,
) -> Task:
    """Return the task of training `model` by maximum likelihood.

    Args:
        model: A density over the data.
        encode: `encode(model, batch)` takes a training batch.
        measure: `measure(model, part)` gives each held-out sample's `score`, and any other figures.
        batches: The training batch of each step.
        checked: The validation part, or None.
        held_out: The test part.
        score: The name of the negative log-likelihood.
        unit: How many nats make one unit of the loss and the score.
        baselines: Returns the figures to report beside those of the test part.
        present: As in `Task`.
    """

    def loss(model: PyTree, batch: PyTree) -> Output:
        return encode(model, batch).output(score, unit)

    def test_scores(rows: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in rows.items()} | baselines()

    validation = None
    if checked is not None:
        validation = Evaluation(measure, checked, lambda rows: {"loss": rows[score].mean()})
    test = Evaluation(measure, held_out, test_scores)
    return Task(model, loss, batches, validation, test, present)
