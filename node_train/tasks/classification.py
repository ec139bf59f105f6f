"""Classifies signals or images by letting features flow along an ODE."""

from collections.abc import Callable, Mapping
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ..checks import require_count
from ..data.labelled import Labelled, Samples, read_labelled
from ..data.spread import moments
from ..integrator import Integrator
from ..runs.migrations import REVISION, task_settings
from ..sizes import built
from .classifier_task import Classified, classifier_task, scored_on
from .origin import from_origin
from .samples import (
    channel_scales,
    moved_parts,
    new_samples,
    require_sample_shape,
    takes,
    three_parts,
)
from .task import NewData, Task, shuffled


@final
class Classifier(eqx.Module):
    """A linear lift to more channels, the ODE from t=0 to 1, and a linear readout."""

    lift: eqx.nn.Conv
    field: Callable | None
    readout: eqx.nn.Linear
    integrator: Integrator
    pool: bool
    # One number for all channels, or one for each. The mean is counted from `origin`, if any.
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    labels: tuple[Any, ...]
    origin: tuple[float, ...] = ()

    def solve(
        self, x: Float[Array, "channels *space"], adjoint: Any = None
    ) -> tuple[Float[Array, " classes"], diffrax.Solution]:
        dims = self.lift.num_spatial_dims
        x = from_origin(x, self.origin, 0)
        # A sample with one channel may come without that axis, as in its file.
        x = x[None] if x.ndim == dims else x
        mean, std = (_along_channels(each, dims) for each in (self.mean, self.std))
        lifted = self.lift(((x - mean) / std).astype(self.lift.weight.dtype))
        solution = self.integrator.end(self.field or _still, lifted, 0.0, 1.0, adjoint=adjoint)
        features = solution.ys[0].reshape(len(lifted), -1)  # pyright: ignore[reportOptionalSubscript]
        return self.readout(
            jax.nn.logsumexp(features, 1) if self.pool else features.ravel()
        ), solution

    def __call__(self, x: Float[Array, "channels *space"]) -> Float[Array, " classes"]:
        """One sample's logits, in the order of `labels`; NaN if its solve failed."""
        logits, solution = self.solve(x)
        return jnp.where(diffrax.is_okay(solution.result), logits, jnp.nan)


def _along_channels(values: float | tuple[float, ...], dims: int) -> Any:
    return np.reshape(values, (-1, *[1] * dims)) if isinstance(values, tuple) else values


def _still(t: Any, y: Array, args: Any) -> Array:
    return jnp.zeros_like(y)


def no_field(channels: int, *, key: PRNGKeyArray, **settings: Any) -> None:
    """The baseline `model=none`: the same classifier with the ODE removed."""


def _classify(model: Classifier, x: Float[Array, "channels *space"]) -> Classified:
    return Classified(*model.solve(x))


def _shifted(x: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Each sample moves by up to `most` places along each axis, and its edges are repeated."""
    for axis in range(2, x.ndim):
        places = np.arange(x.shape[axis]) + rng.integers(-most, most + 1, (len(x), 1))
        others = [other for other in range(1, x.ndim) if other != axis]
        x = np.take_along_axis(x, np.expand_dims(places.clip(0, x.shape[axis] - 1), others), axis)
    return x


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
    shift: float = 0.0,
    validation: float = 0.1,
    test: float = 0.2,
    revision: int = REVISION,
) -> Task:
    """Classify the NPZ file that `data` names, or without `data` scikit-learn's digits."""
    require_count("task.stride", stride)
    if not (isinstance(shift, int | float) and 0 <= shift < 1):
        raise ValueError(f"task.shift is a share of a side, from 0 to below 1, not {shift!r}.")
    if not takes(field, "dims"):
        raise ValueError(
            "A classifier needs a model on signals or images, whose builder takes dims=. Use "
            "model=conv_field or model=conv_potential, or another experiment."
        )
    settings = task_settings(revision)
    samples = _digits() if data is None else read_labelled(**data, is_strict=settings.checks_files)
    (train, checked, held_out), labels = three_parts(samples, validation, test), samples.labels
    origin, mean, std = (channel_scales if settings.scales_exactly else _pooled_scales)(train.x)
    train, checked, held_out = moved_parts((train, checked, held_out), origin)

    keys, dims = jr.split(jr.key(seed), 3), train.x.ndim - 2

    def ends() -> tuple[eqx.nn.Conv, eqx.nn.Linear]:
        inputs = train.x.shape[1]
        lift = eqx.nn.Conv(dims, inputs, channels, kernel, stride, kernel // 2, key=keys[0])
        features = (
            channels if pool else jax.eval_shape(lift.__call__, train.x[0].astype(float)).size
        )
        return lift, eqx.nn.Linear(features, len(labels), key=keys[2])

    # The field comes first, as too many channels are refused there before any weight is drawn.
    net = field(channels, key=keys[1], dims=dims)
    sizes = {"task.channels": channels, "task.kernel": kernel}
    lift, readout = built("The first and the last layer", ends, sizes)
    model = Classifier(
        lift=lift,
        field=net,
        readout=readout,
        integrator=integrator,
        pool=pool,
        mean=mean[0] if len(mean) == 1 else mean,
        std=std[0] if len(std) == 1 else std,
        labels=labels,
        origin=origin,
    )
    clean = shuffled(train, batch_size, seed)
    most_places = round(shift * min(train.x.shape[2:]))

    def batches(step: int) -> Labelled:
        (x, y), rng = clean(step), np.random.default_rng([seed, step, 1])
        x = (
            x + noise * _along_channels(model.std, dims) * rng.normal(size=x.shape)
            if noise
            else x.astype(float)
        )
        return Labelled(_shifted(x, most_places, rng) if most_places else x, y)

    return classifier_task(model, _classify, batches, checked, held_out, "mistakes.png")


def _on_new_data(model: Classifier, keys: Mapping[str, Any]) -> NewData:
    path = keys["data"]["path"]
    part = new_samples(read_labelled(**keys["data"]), model.labels, path)
    lift = model.lift
    require_sample_shape(part.x, (lift.in_channels, *[None] * lift.num_spatial_dims), path)
    features = jax.eval_shape(lift.__call__, part.x[0].astype(float)).size
    if not model.pool and features != model.readout.in_features:
        require_sample_shape(part.x, (), path)
    return scored_on(model, _classify, part, "mistakes.png")


build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]


def _pooled_scales(x: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """Return no origin, and one mean and one spread for all channels."""
    found = moments(x)
    return (), (found.mean.item(),), (found.std.item() or 1.0,)


def _digits() -> Samples:
    from sklearn.datasets import load_digits  # Slow to import, and only this task needs it.

    digits: Any = load_digits()
    return Samples(Labelled(digits.images[:, None], digits.target), None, tuple(range(10)), "nhw")
