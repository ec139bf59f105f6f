"""The stepper for explicit Runge-Kutta methods."""

from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..trees import Time, accumulate, add, allocate, at, combine, put, scale, select
from .bound import Bound
from .residuals import Activations
from .stepper import Cotangents, Index, Trial

Keep = Literal["stages", "activations"]


@final
class RungeKutta:
    """A stage's record is its input, or with `keep="activations"` the field's activations."""

    def __init__(self, bound: Bound, keep: Keep) -> None:
        self.bound, self._scheme = bound, bound.problem.scheme
        self._activations = None
        if keep == "activations":
            self._activations = Activations(bound.field, bound.params, bound.clock.t0, bound.y0)

    def first_carry(self, t: Time, y: PyTree) -> PyTree:
        return self.bound.field(self.bound.params, t, y) if self._scheme.fsal else None

    def pull_first_carry(self, carry_bar: PyTree) -> tuple[PyTree, PyTree]:
        return self._pull(self.bound.clock.t0, self.bound.y0, carry_bar)

    def _pull(self, t: Time, y: PyTree, slope_bar: PyTree) -> tuple[PyTree, PyTree]:
        _, pull = jax.vjp(lambda params, y: self.bound.field(params, t, y), self.bound.params, y)
        return pull(slope_bar)

    def _evaluate(self, t: Time, z: PyTree) -> tuple[PyTree, PyTree]:
        """A slope, and the record from which it can be differentiated."""
        if self._activations:
            return self._activations.record(t, z)
        return self.bound.field(self.bound.params, t, z), z

    def window(self, slots: int) -> PyTree:
        y0 = self.bound.y0
        record = jax.eval_shape(self._evaluate, self.bound.clock.t0, y0)[1]
        # A function of the interpolated state is differentiated at that state.
        interpolant = [y0] * (1 + len(self._scheme.b)) if any(self.bound.problem.outputs) else []
        return allocate(slots * len(self._scheme.evaluated), record), allocate(slots, interpolant)

    def _row(self, slot: Index, stage: Any) -> Index:
        return slot * len(self._scheme.evaluated) + (stage - self._scheme.evaluated.start)

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: PyTree, slot: Index
    ) -> tuple[Trial, PyTree]:
        stages, interpolants = window or (None, [])
        scheme = self._scheme

        def field(stage: Any, point: tuple[Time, PyTree], stages: PyTree) -> tuple[PyTree, PyTree]:
            if self._activations:
                point = self.bound.parked(t1 > t0, *point)
            slope, record = self._evaluate(*point)
            return slope, window and put(stages, self._row(slot, stage), record)

        y1, slopes, stages = scheme.step(field, t0, t1, y, carry, stages)
        if interpolants:
            interpolants = put(interpolants, slot, [y, *slopes])
        error = None if scheme.error is None else scale(t1 - t0, combine(scheme.error, slopes))
        trial = Trial(y1, slopes[-1] if scheme.fsal else None, error, slopes)
        return trial, window and (stages, interpolants)

    def is_spoilt(self, window: PyTree, slot: Index) -> Bool[Array, ""] | None:
        # Stage inputs are parked when they are read, but activations cannot be mended.
        if not (self._activations and self.bound.may_idle and self.bound.problem.adaptive):
            return None
        count = len(self._scheme.evaluated)
        stores = filter(eqx.is_inexact_array, jax.tree.leaves(window[0]))
        rows = [jax.lax.dynamic_slice_in_dim(x, slot * count, count) for x in stores]
        return ~jnp.array([jnp.isfinite(x).all() for x in rows], bool).all()

    def transpose(
        self,
        window: PyTree,
        slot: Index,
        times: tuple[Time, Time, Time],
        output_bars: list[PyTree],
        bars: Cotangents,
    ) -> Cotangents:
        stages, interpolants = window
        y0, *slopes = at(interpolants, slot) or [None]
        previous_end, t0, t1 = times
        y_bar, carry_bar, params_bar, cursors = bars
        zero = jax.tree.map(jnp.zeros_like, y_bar)

        y0_bar = zero if self.bound.outputs else None
        slope_bars, cursors = [y0_bar] * len(self._scheme.b), list(cursors)
        for i, outputs in enumerate(self.bound.outputs):
            cursors[i], (y0_bar, slope_bars, params_bar) = outputs.transpose(
                cursors[i],
                output_bars[i],
                previous_end,
                self.bound.params,
                (t0, t1, y0, slopes),
                (y0_bar, slope_bars, params_bar),
            )

        # A sample that sat this step out has t0 == t1, and hands its slope on untouched.
        moved = t1 > t0

        def pull(stage: Any, cotangent: tuple[Time, PyTree], params_bar: PyTree) -> PyTree:
            (t, slope_bar), record = cotangent, at(stages, self._row(slot, stage))
            if self._activations:
                params_part, z_bar = self._activations.pull(record, slope_bar)
            else:
                params_part, z_bar = self._pull(*self.bound.parked(moved, t, record), slope_bar)
            return z_bar, accumulate(params_bar, params_part)

        if self._scheme.fsal:
            slope_bars[-1] = add(slope_bars[-1], select(moved, carry_bar, zero))
        y_bar, first_bar, params_bar = self._scheme.transpose(
            pull, t0, t1, y_bar, slope_bars, params_bar
        )
        if self._scheme.fsal:
            carry_bar = select(moved, first_bar, carry_bar)
        return Cotangents(add(y_bar, y0_bar), carry_bar, params_bar, cursors)
