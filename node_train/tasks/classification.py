"""Classifies signals or images by letting features flow along an ODE."""

import inspect
from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ..data.labelled import Labelled, read_labelled
from ..integrator import Integrator
from ..training import Evaluation
from .sizes import require_room, weight_bytes
from .task import Task, shuffled, split


@final
class Classifier(eqx.Module):
    """A linear lift to more channels, the ODE from t=0 to 1, and a linear readout."""

    lift: eqx.nn.Conv
    field: Callable | None
    readout: eqx.nn.Linear
    integrator: Integrator
    pool: bool
    mean: float
    std: float
    labels: tuple[Any, ...]

    def solve(
        self, x: Float[Array, "channels *space"], adjoint: Any = None
    ) -> tuple[Float[Array, " classes"], diffrax.Solution]:
        lifted = self.lift((x - self.mean) / self.std)
        solution = self.integrator.end(self.field or _still, lifted, 0.0, 1.0, adjoint=adjoint)
        features = solution.ys[0].reshape(len(lifted), -1)  # pyright: ignore[reportOptionalSubscript]
        return self.readout(
            jax.nn.logsumexp(features, 1) if self.pool else features.ravel()
        ), solution

    def __call__(self, x: Float[Array, "channels *space"]) -> Float[Array, " classes"]:
        """One sample's logits, in the order of `labels`; NaN if its solve failed."""
        logits, solution = self.solve(x)
        return jnp.where(diffrax.is_okay(solution.result), logits, jnp.nan)


def _still(t: Any, y: Array, args: Any) -> Array:
    return jnp.zeros_like(y)


def no_field(channels: int, *, key: PRNGKeyArray, **settings: Any) -> None:
    """The baseline `model=none`: the same classifier with the ODE removed."""


def _loss(model: Classifier, batch: Labelled, *, adjoint: Any) -> tuple[Array, diffrax.Solution]:
    logits, solution = jax.vmap(model.solve, (0, None))(batch.x, adjoint)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y), solution


def _measure(model: Classifier, batch: Labelled) -> dict[str, Array]:
    logits = jax.vmap(model)(batch.x)
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch.y),
        "accuracy": (logits.argmax(1) == batch.y) & jnp.isfinite(logits).all(1),
    }


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any] | None = None,
    channels: int = 8,
    kernel: int = 3,
    stride: int = 1,
    pool: bool = False,
    noise: float = 0.0,
    validation: float = 0.1,
    test: float = 0.2,
) -> Task:
    """Classify the NPZ file that `data` names, or without `data` scikit-learn's digits."""
    try:
        inspect.signature(field).bind_partial(dims=2)
    except TypeError:
        raise ValueError(
            "A classifier needs a model on signals or images, whose builder takes dims=. Use "
            "model=conv_field or model=conv_potential, or another experiment."
        ) from None
    train, held_out, labels = _digits() if data is None else read_labelled(**data)
    if held_out is None:
        train, held_out = split(train, test)
    train, checked = split(train, validation) if validation else (train, None)

    keys, dims = jr.split(jr.key(seed), 3), train.x.ndim - 2

    def ends() -> tuple[eqx.nn.Conv, eqx.nn.Linear]:
        inputs = train.x.shape[1]
        lift = eqx.nn.Conv(dims, inputs, channels, kernel, stride, kernel // 2, key=keys[0])
        features = channels if pool else jax.eval_shape(lift.__call__, train.x[0]).size
        return lift, eqx.nn.Linear(features, len(labels), key=keys[2])

    sizes = {"task.channels": channels, "task.kernel": kernel}
    require_room("The first and the last layer", weight_bytes(ends), sizes)
    net = field(channels, key=keys[1], dims=dims)
    lift, readout = ends()
    model = Classifier(
        lift=lift,
        field=net,
        readout=readout,
        integrator=integrator,
        pool=pool,
        mean=float(train.x.mean()),
        std=float(train.x.std()) or 1.0,
        labels=labels,
    )
    clean = shuffled(train, batch_size, seed)

    def batches(step: int) -> Labelled:
        x, y = clean(step)
        return Labelled(
            x + noise * model.std * np.random.default_rng([seed, step, 1]).normal(size=x.shape), y
        )

    return Task(
        model,
        _loss,
        batches,
        checked and Evaluation(_measure, checked),
        Evaluation(_measure, held_out),
    )


def _digits() -> tuple[Labelled, None, tuple[int, ...]]:
    from sklearn.datasets import load_digits  # Slow to import, and only this task needs it.

    digits: Any = load_digits()
    return Labelled(digits.images[:, None], digits.target), None, tuple(range(10))
