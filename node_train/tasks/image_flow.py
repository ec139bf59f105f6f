"""A continuous normalising flow on dequantised images."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..cautions import caution
from ..checks import require_count
from ..data.labelled import (
    IMAGES,
    Labelled,
    Samples,
    channels_first,
    read_labelled,
    require_one_scale,
)
from ..data.spread import pieces
from ..flows import Flow
from ..integrator import Integrator
from ..runs.migrations import REVISION, task_settings
from ..sizes import require_room
from ..training import Evaluation
from .flow_task import Encoded, flow_task
from .pictures import MOST_PANELS, draw_samples
from .pixels import PixelMap
from .samples import new_samples, require_sample_shape, takes, three_parts
from .task import NewData, Task, shuffled

# Validation only ranks a run's models, and a tight solve is slow.
_MOST_VALIDATED, _MOST_FOR_MOMENTS, _RANDOM_IMAGES = 128, 4096, 64
_MOST_LEVELS = 2**16
_SCORE = "bits_per_dim"


@final
class ImageFlow(eqx.Module):
    """A density over images that are shaped as in the file, with values in [0, levels).

    An image goes through `pixels`, has each block of `block` x `block` pixels made into channels,
    and is shifted and scaled pixel by pixel. `flow` is the density of what comes out.
    """

    flow: Flow
    shift: Float[Array, "channels height width"]
    log_scale: Float[Array, "channels height width"]
    shape: tuple[int, ...]
    axes: str
    pixels: PixelMap
    block: int
    # Of the adaptive solve in `log_prob` and `sample`, whatever solver training used.
    tolerance: float
    # Empty unless it is conditional.
    labels: tuple[int, ...]

    @property
    def tight_flow(self) -> Flow:
        integrator = Integrator(rtol=self.tolerance, atol=self.tolerance)
        return dataclasses.replace(self.flow, integrator=integrator)

    def encode(self, x: Float[Array, "count channels height width"]) -> tuple[Array, Array]:
        """The flow's states, and for each the logarithm of the map's Jacobian determinant."""
        values, log_slopes = self.pixels(x)
        states = (_blocked(values, self.block) - self.shift[None]) * jnp.exp(-self.log_scale)[None]
        return states, log_slopes.sum((1, 2, 3)) - self.log_scale.sum()

    def log_prob(
        self, x: Float[ArrayLike, "..."], label: Any = None, *, probes: int | None = None
    ) -> Float[Array, "..."]:
        """In nats, of one image or of each in a batch. `probes` are as in `nt.Flow.log_prob`."""
        images = jnp.asarray(x, float)
        leading = images.shape[: max(images.ndim - len(self.shape), 0)]
        if leading + self.shape != images.shape:
            raise ValueError(f"This flow takes images of shape {self.shape}, not {images.shape}.")
        images = channels_first(images.reshape(-1, *self.shape), self.axes)
        states, log_slopes = self.encode(jnp.clip(images, 0, self.pixels.levels))
        found = self.tight_flow.log_prob(states, self._classes(label, leading), probes=probes)
        is_outside = ((images < 0) | (images > self.pixels.levels)).any((1, 2, 3))
        return jnp.where(is_outside, -jnp.inf, found + log_slopes).reshape(leading)

    def sample(self, count: int, *, key: PRNGKeyArray, label: Any = None) -> Float[Array, "..."]:
        """Round them down for whole pixel values."""
        states = self.tight_flow.sample(count, key=key, condition=self._classes(label, (count,)))
        values = states * jnp.exp(self.log_scale)[None] + self.shift[None]
        images = self.pixels.inverse(_unblocked(values, self.block))
        images = jnp.moveaxis(images, 1, -1) if self.axes == "nhwc" else images
        return images.reshape(count, *self.shape)

    def _classes(self, label: Any, leading: tuple[int, ...]) -> Array | None:
        if not self.labels:
            if label is not None:
                raise ValueError("This flow takes no label. Train one with task.conditional=true.")
            return None
        is_traced = isinstance(label, jax.core.Tracer)
        if label is None or not (is_traced or np.isin(label, self.labels).all()):
            raise ValueError(f"This flow is conditional. Give label=, from {list(self.labels)}.")
        matches = jnp.broadcast_to(jnp.asarray(label), leading).reshape(-1, 1) == jnp.array(
            [self.labels]
        )
        return jnp.where(matches.any(1), matches.argmax(1), -1)


def _blocked(x: Any, block: int) -> Any:
    count, channels, height, width = x.shape
    blocks = x.reshape(count, channels, height // block, block, width // block, block)
    shape = count, channels * block**2, height // block, width // block
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(shape)


def _unblocked(x: Array, block: int) -> Array:
    count, channels, height, width = x.shape
    blocks = x.reshape(count, channels // block**2, block, block, height, width)
    shape = count, channels // block**2, height * block, width * block
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(shape)


def _unit(model: ImageFlow) -> float:
    """Return the nats of an image that come to one bit for each of its dimensions."""
    return math.prod(model.shape) * math.log(2)


def _encode(model: ImageFlow, batch: tuple) -> Encoded:
    x, classes, probes = batch
    return Encoded(model.flow, *model.encode(x), classes, probes)


def _measure(model: ImageFlow, batch: Labelled, *, key: PRNGKeyArray) -> dict[str, Array]:
    states, log_slopes = model.encode(batch.x + jr.uniform(key, batch.x.shape))
    # One probe for each image is enough for a mean over many.
    nats = -model.tight_flow.log_prob(states, batch.y, probes=1) - log_slopes
    return {_SCORE: nats / _unit(model)}


def _read(
    conditional: bool,
    checks_files: bool,
    path: Any = None,
    axes: str | None = None,
    levels: int = 256,
    random_shape: list[int] | None = None,
    any_scale: bool | None = None,
) -> tuple[Samples, int]:
    require_count("data.levels", levels, least=2)
    if levels > _MOST_LEVELS:
        raise ValueError(f"data.levels is over the limit of {_MOST_LEVELS}. Save 16 bits or fewer.")
    if path is None and random_shape:
        shape = (_RANDOM_IMAGES, *random_shape)
        require_room("The random images", 4 * math.prod(shape), {"data.random_shape": max(shape)})
        caution("with no data.path, the pixels are random.")
        x = np.random.default_rng(0).integers(levels, size=shape, dtype=np.int32)
        y = np.arange(len(x)) % 2 if conditional else None
        return Samples(Labelled(x, y), None, (0, 1) * conditional, "nchw"), levels
    # Pixels that are no whole numbers come first, as that says more than another scale does.
    samples = read_labelled(
        path, axes, any_scale=True, layouts=IMAGES, has_labels=conditional, is_strict=checks_files
    )
    for name, part in samples.by_name.items():
        low, high = part.x.min(), part.x.max()
        if low < 0 or high >= levels or any((piece % 1).any() for piece in pieces(part.x)):
            raise ValueError(
                f"{path}, array {name!r}: pixels must be whole numbers from 0 to {levels - 1}, but "
                f"are {part.x.dtype} from {low} to {high}. Set data.levels, or undo any scaling, "
                "as with numpy.round(255 * x)."
            )
    if checks_files and not any_scale:
        require_one_scale(path, samples)
    return samples, levels


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any],
    conditional: bool = False,
    block: int = 2,
    kinetic: float = 0.01,
    jacobian: float = 0.02,
    tolerance: float = 1e-4,
    validation: float = 0.05,
    test: float = 0.1,
    revision: int = REVISION,
) -> Task:
    """Fit the images x in the NPZ file that `data` names, given their labels y if `conditional`."""
    require_count("task.block", block)
    if not (isinstance(tolerance, int | float) and tolerance > 0):
        raise ValueError(f"task.tolerance must be a positive number, not {tolerance!r}.")
    if not takes(field, "dims") or (conditional and not takes(field, "classes")):
        raise ValueError(
            "An image flow needs a model whose builder takes dims=, and for labels classes=. Use "
            "model=conv_field, model=conv_potential or model=unet_field."
        )
    samples, levels = _read(conditional, task_settings(revision).checks_files, **data)
    train, checked, held_out = three_parts(samples, validation, test)
    channels, *sides = train.x.shape[1:]
    block = math.gcd(block, *sides)

    some = train.x[: max(min(_MOST_FOR_MOMENTS, 2**22 // train.x[0].size), 16)]
    noisy = some + np.random.default_rng(0).random(some.shape, np.float32)
    pixels = PixelMap.fitted(some, levels)
    # On the host, as these images are no part of the budget.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        values = _blocked(np.asarray(jax.jit(lambda x: pixels(x)[0])(noisy)), block)
    offered = {"space": values.shape[2:], "pooled": False, "classes": len(samples.labels)}
    keys = {key: value for key, value in offered.items() if takes(field, key)}
    net = field(values.shape[1], key=jr.key(seed), dims=2, **keys)
    if net is None:
        raise ValueError("An image flow needs a field. Use model=conv_field or conv_potential.")
    model = ImageFlow(
        flow=Flow(net, values.shape[1:], integrator, "hutchinson", kinetic, jacobian),
        shift=jnp.asarray(values.mean(0)),
        log_scale=jnp.asarray(np.log(np.maximum(values.std(0), 0.1))),
        shape=tuple(dict(zip("chw", (channels, *sides), strict=True))[a] for a in samples.axes[1:]),
        axes=samples.axes,
        pixels=pixels,
        block=block,
        tolerance=tolerance,
        labels=samples.labels,
    )
    images = shuffled(train, batch_size, seed)

    def batches(step: int) -> tuple:
        # Noise and probes travel with their samples, so splitting a batch changes nothing.
        (x, y), rng = images(step), np.random.default_rng([seed, step, 1])
        probes = 2 * rng.integers(2, size=(len(x), *model.flow.shape), dtype=np.int8) - 1
        return x + rng.random(x.shape), y, probes

    checked = checked and jax.tree.map(lambda x: x[:_MOST_VALIDATED], checked)
    return flow_task(
        model,
        _encode,
        _measure,
        batches,
        checked,
        held_out,
        score=_SCORE,
        unit=_unit(model),
        present=_present,
    )


def _on_new_data(model: ImageFlow, keys: Mapping[str, Any]) -> NewData:
    path = keys["data"]["path"]
    part = new_samples(_read(bool(model.labels), True, **keys["data"])[0], model.labels, path)
    shape = channels_first(np.empty((1, *model.shape)), model.axes).shape[1:]
    require_sample_shape(part.x, shape, path)
    return NewData(Evaluation(_measure, part))


build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]


def _present(model: ImageFlow, run_dir: Path) -> None:
    count = min(MOST_PANELS, max(2**18 // math.prod(model.shape), 4))
    labels = [model.labels[i % len(model.labels)] if model.labels else None for i in range(count)]
    # One at a time, which takes less memory than a training step did.
    images = [model.sample(1, key=jr.key(i), label=label) for i, label in enumerate(labels)]
    captions = ["" if label is None else str(label) for label in labels]
    shown = channels_first(np.concatenate(images), model.axes)
    draw_samples(shown, captions, "Samples from the flow", run_dir / "samples.png")
