"""Interpolates the saved outputs that fall in a step, and transposes that."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from ._private import any_in_batch
from .trees import Time, accumulate, add, combine, scale, select

Cursor = Int[Array, "*clock"]


@dataclasses.dataclass(frozen=True, eq=False)
class Outputs:
    """One set of save times. Buffers are laid out as (*batch, times, ...)."""

    # `weights(t0, t1, t)` gives the `w` with y(t) = y(t0) + sum(w * slopes).
    weights: Callable[[Time, Time, Time], list[Time]]
    times: Float[Array, "*clock times"]
    # `fn(params, t, y)` over the batch, or None to save the state itself.
    fn: Callable | None
    batch_axes: int

    def _each_clock(self, fn: Callable) -> Callable:
        """Map `fn(buffer, cursor, ..., axis)` over the samples if they keep their own time."""
        clock_axes = self.times.ndim - 1
        mapped = lambda *args: fn(*args, self.batch_axes - clock_axes)  # noqa: E731
        for _ in range(clock_axes):
            mapped = jax.vmap(mapped)
        return mapped

    def _read(self, buffer: PyTree, cursor: Cursor) -> PyTree:
        read = self._each_clock(
            lambda x, i, axis: jax.lax.dynamic_index_in_dim(
                x, i, axis, keepdims=False, allow_negative_indices=False
            )
        )
        return jax.tree.map(lambda x: read(x, cursor), buffer)

    def _write(self, buffer: PyTree, cursor: Cursor, value: PyTree) -> PyTree:
        write = self._each_clock(
            lambda x, i, v, axis: jax.lax.dynamic_update_index_in_dim(
                x, v, i, axis, allow_negative_indices=False
            )
        )
        return jax.tree.map(lambda x, v: write(x, cursor, v), buffer, value)

    def _time(self, cursor: Cursor) -> Time:
        return jnp.take_along_axis(self.times, cursor[..., None], axis=-1, mode="clip")[..., 0]

    def blank(self, params: PyTree, t: Time, y: PyTree) -> tuple[Cursor, PyTree]:
        like = y if self.fn is None else jax.eval_shape(self.fn, params, t, y)
        axis, count = self.batch_axes, self.times.shape[-1]
        return jnp.zeros(t.shape, jnp.int32), jax.tree.map(
            lambda x: jnp.full((*x.shape[:axis], count, *x.shape[axis:]), jnp.inf, x.dtype), like
        )

    def save(
        self,
        saved: tuple[Cursor, PyTree],
        accepted: Bool[Array, "*clock"],
        params: PyTree,
        step: tuple[Time, Time, PyTree, list[PyTree]],
    ) -> tuple[Cursor, PyTree]:
        """Write the outputs up to the end of `step`, which is (t0, t1, y at t0, slopes)."""
        t0, t1, y0, slopes = step

        def due(cursor: Cursor) -> Bool[Array, "*clock"]:
            return accepted & (cursor < self.times.shape[-1]) & (self._time(cursor) <= t1)

        def save_one(saved: tuple[Cursor, PyTree]) -> tuple[Cursor, PyTree]:
            cursor, buffer = saved
            t, now = self._time(cursor), due(cursor)
            y = add(y0, combine(self.weights(t0, t1, t), slopes))
            value = y if self.fn is None else self.fn(params, t, y)
            value = select(now, value, self._read(buffer, cursor))
            return cursor + now.astype(cursor.dtype), self._write(buffer, cursor, value)

        return jax.lax.while_loop(lambda saved: any_in_batch(due(saved[0])), save_one, saved)

    def transpose(
        self,
        cursor: Cursor,
        buffer_bar: PyTree,
        after: Time,
        params: PyTree,
        step: tuple[Time, Time, PyTree, list[PyTree]],
        bars: tuple[PyTree, list[PyTree], PyTree],
    ) -> tuple[Cursor, tuple[PyTree, list[PyTree], PyTree]]:
        """Add the cotangents of outputs later than `after` to those of (y0, slopes, params)."""
        t0, t1, y0, slopes = step

        def due(cursor: Cursor) -> Bool[Array, "*clock"]:
            return (cursor > 0) & (self._time(cursor - 1) > after)

        def transpose_one(carry: PyTree) -> PyTree:
            cursor, (y0_bar, slope_bars, params_bar) = carry
            now = due(cursor)
            # A sample with nothing due is parked at t0, where it cannot extrapolate to NaN.
            t = jnp.where(now, self._time(cursor - 1), t0)
            weights = self.weights(t0, t1, t)
            y_bar = self._read(buffer_bar, cursor - 1)
            y_bar = select(now, y_bar, jax.tree.map(jnp.zeros_like, y_bar))
            if (fn := self.fn) is not None:
                # Its slopes may be those of a rejected step, and NaN.
                y = select(now, add(y0, combine(weights, slopes)), y0)
                params_part, y_bar = jax.vjp(lambda p, y: fn(p, t, y), params, y)[1](y_bar)
                params_bar = accumulate(params_bar, params_part)
            slope_bars = [
                add(bar, scale(w, y_bar)) for bar, w in zip(slope_bars, weights, strict=True)
            ]
            return cursor - now.astype(cursor.dtype), (add(y0_bar, y_bar), slope_bars, params_bar)

        return jax.lax.while_loop(
            lambda carry: any_in_batch(due(carry[0])), transpose_one, (cursor, bars)
        )
