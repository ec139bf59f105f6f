"""The trained surrogate, which steps a field from frame to frame."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ...backend.cpu.wide_convolution import with_channels_last
from ...integrator import Integrator

# The cosine and the sine of the time of day, and of twice that.
HARMONICS = (1, 2)
CONDITIONS = 2 * len(HARMONICS)

Frame = Float[Array, "channels *space"]


class TimeOfDay(NamedTuple):
    """The share of its day that has passed at a rollout's first frame."""

    phase: Float[ArrayLike, "*batch"]
    # 1, or 0 if the model has to do without.
    is_known: Float[ArrayLike, "*batch"]


@final
class Surrogate(eqx.Module):
    """A learned field on a grid, with the scaling of the data that it was trained on.

    The field acts on standardised frames, and one unit of its time is one frame.

    Attributes:
        field: The network.
        integrator: The settings of the solve from one frame to the next.
        channels: The name of each channel.
        mean: Each channel's mean in the training data.
        std: Each channel's standard deviation there.
        change: Each standardised channel's typical change in a frame, by which the network's
            output is multiplied. It is 0 for a channel that never changed.
        dims: The number of axes of the grid.
        step: The time between frames if the file gave it, in seconds for dates.
        step_days: The same in days if the model reads the time of day, and otherwise None.
    """

    field: Callable
    integrator: Integrator
    channels: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    change: tuple[float, ...]
    dims: int
    step: float | None
    step_days: float | None

    def along_channels(self, values: tuple[float, ...]) -> np.ndarray:
        """Return a number for each channel as an array that broadcasts against a frame."""
        return np.reshape(values, (-1, *[1] * self.dims))

    def standardised(self, frames: Any) -> Any:
        """Return frames in the file's units as the field's states. NumPy keeps their digits."""
        mean, std = (
            np.expand_dims(self.along_channels(each), tuple(range(frames.ndim - self.dims - 1)))
            for each in (self.mean, self.std)
        )
        return (frames - mean) / std

    def in_units(self, state: Frame) -> Frame:
        """Return a state of the field as a frame in the file's units."""
        return state * self.along_channels(self.std) + self.along_channels(self.mean)

    def advance(self, state: Frame, number: Array, time: TimeOfDay) -> tuple[Frame, Any]:
        """Return the state after that of frame `number`, and the solution without its states."""

        def rate(t: Any, y: Frame, _: Any) -> Frame:
            condition = None
            if self.step_days:
                days = time.phase + (number + t) * self.step_days
                angles = 2 * jnp.pi * days * np.array(HARMONICS)
                condition = time.is_known * jnp.append(jnp.cos(angles), jnp.sin(angles))
            change = self.along_channels(self.change).astype(y.dtype)
            return change * self.field(jnp.zeros_like(t), y, condition)

        # Room for exactly the steps of a frame spares the backward pass its search for checkpoints.
        dt = self.integrator.dt
        exact = {"max_steps": math.ceil(1 / dt) + (dt < 1)} if dt else {}
        solution: Any = self.integrator.end(rate, state, 0.0, 1.0, **exact)
        after = jnp.where(diffrax.is_okay(solution.result), solution.ys[0], jnp.nan)
        return after, dataclasses.replace(solution, ys=None)

    def rollout(
        self, first: Float[ArrayLike, "..."], frames: int, *, hour: ArrayLike | None = None
    ) -> Float[Array, "frames ..."]:
        """Return the next `frames` frames after `first`, in the file's units.

        From a solve that fails onwards, they are NaN.

        Args:
            first: A frame of shape `(channels, *space)`. For a batch, use `jax.vmap`.
            frames: How many to return, which may be far more than in training.
            hour: The time of day of `first`, from 0 to 24 on the file's clock, for a model that
                reads it. Such a model has also learned to forecast without, if less well.
        """
        if isinstance(frames, bool) or not isinstance(frames, int | np.integer) or frames < 0:
            raise ValueError(f"frames must be a whole number from 0, not {frames!r}.")
        if hour is not None and not self.step_days:
            raise ValueError("This model does not read the time of day. Leave out hour=.")
        first = first if isinstance(first, jax.Array) else np.asarray(first, np.float64)
        if first.ndim != 1 + self.dims or len(first) != len(self.channels):
            raise ValueError(
                f"first must be one frame of {len(self.channels)} channel(s) on a grid of "
                f"{self.dims} axes, with the channels first, but has the shape {first.shape}."
            )
        phase = jnp.asarray(0 if hour is None else hour, float) / 24
        time = TimeOfDay(phase, jnp.asarray(hour is not None, float))
        return _rollout(self, jnp.asarray(self.standardised(first), float), int(frames), time)


@eqx.filter_jit
def _rollout(model: Surrogate, state: Frame, frames: int, time: TimeOfDay) -> Array:
    model = dataclasses.replace(model, field=with_channels_last(model.field))

    def step(state: Frame, number: Array) -> tuple[Frame, Frame]:
        state, _ = model.advance(state, number, time)
        return state, model.in_units(state)

    return jax.lax.scan(step, state, jnp.arange(frames))[1]
