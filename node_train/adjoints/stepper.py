"""A problem bound to its batch and arrays: takes, records and transposes single steps."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .batch import Batch
from .outputs import Cursor, Outputs
from .problem import Inputs, Problem
from .residuals import Activations
from .runge_kutta import Time
from .trees import accumulate, add, allocate, at, put, select

Keep = Literal["stages", "activations"]


class Stepper:
    def __init__(
        self,
        problem: Problem,
        batch: Batch,
        inputs: Inputs,
        keep: Keep | None,
        differentiated: list[bool],
    ) -> None:
        self.problem, self.scheme, self._keep = problem, problem.scheme, keep
        self.y0 = batch.fill(inputs, lambda x: x.y0)
        self.params, frozen = eqx.partition(inputs.params, differentiated)

        # Samples on fixed steps share one clock, unless their times differ.
        own_time = problem.adaptive or batch.maps(lambda x: (x.clock, x.controller_params))
        self.clock = batch.fill(inputs, lambda x: x.clock) if own_time else inputs.clock
        # Whether one sample can sit a step out while another takes it.
        self.may_idle = own_time and bool(batch.shape)
        control = problem.control
        if own_time:
            control = batch.lift(control, lambda x: x.controller_params, 0, 0, 0, 0)
        self.control = functools.partial(control, inputs.controller_params)

        def lift(fn: Callable) -> Callable:
            lifted = batch.lift(fn, lambda x: x.params, 0 if own_time else None, 0)
            return lambda params, t, y: lifted(eqx.combine(params, frozen), t, y)

        self._field = lift(problem.field)
        self.outputs = [
            Outputs(self.scheme, times, fn and lift(fn), len(batch.shape))
            for times, fn in zip(self.clock.save_times, problem.outputs, strict=True)
        ]
        if keep == "activations":
            self._activations = Activations(self._field, self.params, self.clock.t0, self.y0)

    def first_slope(self, t: Time, y: PyTree) -> PyTree:
        """The slope that a step from (t, y) would inherit, if the scheme hands one on."""
        return self._field(self.params, t, y) if self.scheme.fsal else None

    def pull(self, t: Time, y: PyTree, slope_bar: PyTree) -> tuple[PyTree, PyTree]:
        return jax.vjp(lambda params, y: self._field(params, t, y), self.params, y)[1](slope_bar)

    def _parked(self, moves: Array, t: Time, z: PyTree) -> tuple[Time, PyTree]:
        """Samples that sit a step out are differentiated at the start of their solve.

        Their cotangents are zero, but where they are now the field's derivative may be NaN.
        """
        return select(moves, (t, z), (self.clock.t0, self.y0)) if self.may_idle else (t, z)

    def spoils(self, window: PyTree, slot: Array, rejected: Array) -> Array:
        """Whether the records of this step cannot be transposed because of who rejected it."""
        if not (self._keep == "activations" and self.may_idle and self.problem.adaptive):
            return jnp.array(False)
        count = len(self.scheme.evaluated)
        rows = [
            jax.lax.dynamic_slice_in_dim(x, slot * count, count) for x in jax.tree.leaves(window[0])
        ]
        finite = [jnp.isfinite(x).all() for x in rows if eqx.is_inexact_array(x)]
        return rejected.any() & ~jnp.array(finite, bool).all()

    def _evaluate(self, t: Time, z: PyTree) -> tuple[PyTree, PyTree]:
        """A slope, and the record from which it can be differentiated."""
        if self._keep == "activations":
            return self._activations.record(t, z)
        return self._field(self.params, t, z), z

    def window(self, steps: int) -> PyTree:
        """Room for the records of so many steps."""
        record = jax.eval_shape(self._evaluate, self.clock.t0, self.y0)[1]
        # A function of the interpolated state is differentiated at that state.
        interpolant = [self.y0] * (1 + len(self.scheme.b)) if any(self.problem.outputs) else []
        return allocate(steps * len(self.scheme.evaluated), record), allocate(steps, interpolant)

    def _row(self, slot: Array, stage: Any) -> Array:
        return slot * len(self.scheme.evaluated) + (stage - self.scheme.evaluated.start)

    def step(
        self, t0: Time, t1: Time, y: PyTree, f: PyTree, window: PyTree, slot: Array
    ) -> tuple[PyTree, list[PyTree], PyTree]:
        """The next state and the slopes, with the step recorded in `window` unless that is None."""
        stages, interpolants = window or (None, [])

        def field(stage: Any, point: tuple[Time, PyTree], stages: PyTree) -> tuple[PyTree, PyTree]:
            if self._keep == "activations":
                point = self._parked(t1 > t0, *point)
            slope, record = self._evaluate(*point)
            return slope, window and put(stages, self._row(slot, stage), record)

        y1, slopes, stages = self.scheme.step(field, t0, t1, y, f, stages)
        if interpolants:
            interpolants = put(interpolants, slot, [y, *slopes])
        return y1, slopes, window and (stages, interpolants)

    def transpose(
        self,
        window: PyTree,
        slot: Array,
        times: tuple[Time, Time, Time],
        output_bars: list[PyTree],
        bars: tuple[PyTree, PyTree, PyTree, list[Cursor]],
    ) -> tuple[PyTree, PyTree, PyTree, list[Cursor]]:
        """Take the cotangents of (y, f, params) and the output cursors back over one step.

        `times` are the end of the step before, and this step's start and end.
        """
        stages, interpolants = window
        y0, *slopes = at(interpolants, slot) or [None]
        previous_end, t0, t1 = times
        y_bar, f_bar, params_bar, cursors = bars
        zero = jax.tree.map(jnp.zeros_like, y_bar)

        y0_bar, slope_bars = None, [None] * len(self.scheme.b)
        cursors = list(cursors)
        for i, outputs in enumerate(self.outputs):
            if i == 0:
                y0_bar, slope_bars = zero, [zero] * len(slope_bars)
            cursors[i], (y0_bar, slope_bars, params_bar) = outputs.transpose(
                cursors[i],
                output_bars[i],
                previous_end,
                self.params,
                (t0, t1, y0, slopes),
                (y0_bar, slope_bars, params_bar),
            )

        def pull(stage: Any, cotangent: tuple[Time, PyTree], params_bar: PyTree) -> PyTree:
            (t, slope_bar), record = cotangent, at(stages, self._row(slot, stage))
            if self._keep == "activations":
                params_part, z_bar = self._activations.pull(record, slope_bar)
            else:
                params_part, z_bar = self.pull(*self._parked(moved, t, record), slope_bar)
            return z_bar, accumulate(params_bar, params_part)

        # A sample that sat this step out has t0 == t1, and hands its slope on untouched.
        moved = t1 > t0
        if self.scheme.fsal:
            slope_bars[-1] = add(slope_bars[-1], select(moved, f_bar, zero))
        y_bar, first_bar, params_bar = self.scheme.transpose(
            pull, t0, t1, y_bar, slope_bars, params_bar
        )
        if self.scheme.fsal:
            f_bar = select(moved, first_bar, f_bar)
        return add(y_bar, y0_bar), f_bar, params_bar, cursors
