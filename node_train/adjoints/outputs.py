"""Interpolates the saved outputs that fall in a step, and transposes that."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ..backend.diffrax_internals import any_in_batch
from .idle import unless_idle
from .interpolation import Reader, Step
from .trees import Time, accumulate, add, select, zeros_like

Cursor = Int[Array, "*grids"]
Times = Float[Array, "*grids times"]


class Saved(NamedTuple):
    """One set of outputs as saved so far. The cursor counts them."""

    cursor: Cursor
    # None if the times were known before the solve.
    times: Times | None
    values: PyTree[Array]


class Place(NamedTuple):
    """How far the backward pass has got with one set of outputs."""

    # How many outputs have yet to be transposed.
    cursor: Cursor
    # None unless times are differentiated.
    times_bar: Times | None = None


def time_at(times: Times, cursor: Cursor) -> Time:
    """Return each time grid's time at its cursor, which is clipped to the valid range."""
    return jnp.take_along_axis(times, cursor[..., None], axis=-1, mode="clip")[..., 0]


def with_time(times: Times, cursor: Cursor, t: Time) -> Times:
    """Return `times` with `t` written at each time grid's cursor."""
    index = jnp.clip(cursor, 0, times.shape[-1] - 1)[..., None]
    return jnp.put_along_axis(times, index, t[..., None], axis=-1, inplace=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """Saves and transposes the outputs at one set of times.

    Buffers are laid out as (*batch, times, ...).
    """

    reader: Reader
    times: Times
    # `fn(is_due, params, t, y)` over the batch, or None to save the state itself.
    fn: Callable | None
    batch_axes: int

    def _each_time_grid(self, fn: Callable) -> Callable:
        """Map `fn(buffer, cursor, ..., axis)` over the samples if they keep their own time."""
        time_axes = self.times.ndim - 1
        mapped = lambda *args: fn(*args, self.batch_axes - time_axes)  # noqa: E731
        for _ in range(time_axes):
            mapped = jax.vmap(mapped)
        return mapped

    def _read(self, buffer: PyTree, cursor: Cursor) -> PyTree:
        read = self._each_time_grid(
            lambda x, i, axis: jax.lax.dynamic_index_in_dim(
                x, i, axis, keepdims=False, allow_negative_indices=False
            )
        )
        return jax.tree.map(lambda x: read(x, cursor), buffer)

    def _write(self, buffer: PyTree, cursor: Cursor, value: PyTree) -> PyTree:
        write = self._each_time_grid(
            lambda x, i, v, axis: jax.lax.dynamic_update_index_in_dim(
                x, v, i, axis, allow_negative_indices=False
            )
        )
        return jax.tree.map(lambda x, v: write(x, cursor, v), buffer, value)

    def blank(self, params: PyTree, step: Step) -> Saved:
        """Return buffers in which nothing is saved yet, filled with infinity as diffrax's are."""
        t = step.t0
        like = jax.eval_shape(self.reader.read, step, step.t0)
        if self.fn is not None:
            like = jax.eval_shape(self.fn, jnp.ones(t.shape, bool), params, t, like)
        axis = self.batch_axes
        count = self.times.shape[-1]
        values = jax.tree.map(
            lambda x: jnp.full((*x.shape[:axis], count, *x.shape[axis:]), jnp.inf, x.dtype), like
        )
        return Saved(jnp.zeros(t.shape, jnp.int32), None, values)

    def _appended(
        self, saved: Saved, now: Bool[Array, "*grids"], params: PyTree, t: Time, y: PyTree
    ) -> Saved:
        """Return `saved` with one more output for each sample for which `now` holds."""
        cursor, times, values = saved
        value = y if self.fn is None else self.fn(now, params, t, y)
        value = select(now, value, self._read(values, cursor))
        return Saved(cursor + now.astype(cursor.dtype), times, self._write(values, cursor, value))

    def save(
        self,
        saved: Saved,
        accepted: Bool[Array, "*grids"],
        params: PyTree,
        step: Step,
        reached: Any = None,
    ) -> Saved:
        """Write the outputs up to the end of `step`."""

        def due(cursor: Cursor) -> Bool[Array, "*grids"]:
            is_left = cursor < self.times.shape[-1]
            return accepted & is_left & (time_at(self.times, cursor) <= step.t1)

        def save_one(saved: Saved) -> Saved:
            t = time_at(self.times, saved.cursor)
            y = self.reader.read(step, t)
            return self._appended(saved, due(saved.cursor), params, t, y)

        return jax.lax.while_loop(lambda saved: any_in_batch(due(saved.cursor)), save_one, saved)

    def _add_time_cotangent(
        self, place: Place, step_bar: Step, now: Array, t_bar: Time
    ) -> tuple[Place, Step]:
        """Add `t_bar` to the cotangent of the save time at the cursor."""
        cursor, times_bar = place
        assert times_bar is not None
        times_bar = with_time(times_bar, cursor, time_at(times_bar, cursor) + t_bar)
        return Place(cursor, times_bar), step_bar

    def transpose(
        self,
        place: Place,
        values_bar: PyTree,
        after: Time,
        params: PyTree,
        step: Step,
        bars: tuple[Step, PyTree],
    ) -> tuple[Place, tuple[Step, PyTree]]:
        """Add the cotangents of outputs later than `after` to those of `step` and `params`."""
        t0 = step.t0
        is_timed = place.times_bar is not None

        def due(cursor: Cursor) -> Bool[Array, "*grids"]:
            return (cursor > 0) & (time_at(self.times, cursor - 1) > after)

        def transpose_one(carry: tuple[Place, tuple[Step, PyTree]]) -> PyTree:
            (cursor, times_bar), (step_bar, params_bar) = carry
            now = due(cursor)
            t_bar = None
            # A sample with nothing due is read at t0, where it cannot extrapolate to NaN.
            t = jnp.where(now, time_at(self.times, cursor - 1), t0)
            y_bar = self._read(values_bar, cursor - 1)
            y_bar = select(now, y_bar, zeros_like(y_bar))
            if (fn := self.fn) is not None:
                _, pull = jax.vjp(
                    lambda p, y, moving: fn(now, p, moving if is_timed else t, y),
                    *(params, self.reader.read(step, t), t if is_timed else None),
                )
                parts = pull(y_bar)
                params_part, y_bar, t_bar = parts if now.ndim else unless_idle(now, parts)
                params_bar = accumulate(params_bar, params_part)
            place = Place(cursor - now.astype(cursor.dtype), times_bar)
            part, inner_bar = self.reader.pull(step, t, y_bar, is_timed)
            if is_timed:
                found = (part.t0, part.t1, add(t_bar, inner_bar))
                t0_bar, t1_bar, t_bar = select(now, found, zeros_like(found))
                place, part = self._add_time_cotangent(
                    place, part._replace(t0=t0_bar, t1=t1_bar), now, t_bar
                )
            return place, (add(step_bar, part), params_bar)

        return jax.lax.while_loop(
            lambda carry: any_in_batch(due(carry[0].cursor)), transpose_one, (place, bars)
        )
