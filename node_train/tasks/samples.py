"""What the tasks on a file of samples share: its three parts, and their units."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from ..data.labelled import Labelled, Samples
from ..data.spread import moments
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


def new_samples(samples: Samples, labels: Sequence[Any], path: Any) -> Labelled:
    """Return a file's test part, or else its samples, with each class numbered as in `labels`."""
    x, y = samples.test or samples.train
    if y is None:
        return Labelled(x, None)
    if unseen := sorted(set(np.take(samples.labels, y).tolist()) - set(labels)):
        raise ValueError(
            f"{path} has the labels {unseen}, and the model knows only {list(labels)}."
        )
    return Labelled(x, np.searchsorted(labels, samples.labels)[y])


def require_sample_shape(x: np.ndarray, shape: tuple[int | None, ...], path: Any) -> None:
    """Refuse samples whose shape is not `shape`, in which None stands for any length."""
    pairs = zip(shape, x.shape[1:], strict=False)
    if x.ndim != 1 + len(shape) or any(wanted not in (None, own) for wanted, own in pairs):
        raise ValueError(
            f"{path}: its samples have the shape {x.shape[1:]} with the channels first, which is "
            "not what the model was trained on. Check data.axes."
        )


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
