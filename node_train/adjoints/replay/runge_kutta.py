"""The stepper for explicit Runge-Kutta methods."""

import functools
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from ..idle import unless_idle
from ..interpolation import Step
from ..trees import (
    Time,
    accumulate,
    add,
    allocate,
    at,
    combine,
    put,
    scale,
    select,
    strict_product,
    zeros_like,
)
from .batched import BatchedProblem, Point
from .deferred import DeferredPullback
from .residuals import Activations
from .scheme import Scheme
from .stepper import Cotangents, Factors, Index, Keep, Start, Trial


class Window(NamedTuple):
    """The records of the latest steps."""

    # A row for each evaluated stage of each slot.
    stages: PyTree[Array]
    # The first state and the slopes, if outputs or times are differentiated through them.
    interpolants: list[PyTree[Array]]
    # The controls' increments, which can cost far more to evaluate than the field does.
    increments: PyTree[Array]


@final
class RungeKutta:
    """A `Stepper` for an explicit Runge-Kutta `Scheme`.

    A stage's record is its input, or with `keep="activations"` the field's residuals. The carry is
    the last slope if the next step reuses it, and otherwise the levels of any Brownian trees.
    """

    def __init__(self, batched: BatchedProblem, scheme: Scheme, keep: Keep) -> None:
        self.batched, self._scheme = batched, scheme
        self._first = batched.first_point()
        self._activations = None
        if keep == "activations":
            self._activations = Activations(batched.linearise, self._first)

    def first_carry(self) -> PyTree:
        return self.restored(self.batched.solve_times.t0, self.batched.y0)[1]

    def checkpoint(self, y: PyTree, carry: PyTree) -> PyTree:
        return y

    def restored(self, t: Time, checkpoint: PyTree) -> tuple[PyTree, PyTree]:
        batched, y = self.batched, checkpoint
        if self._scheme.fsal:
            return y, batched.field(batched.params, *Point(t, y))
        return y, batched.levels(t)

    def zero_slopes(self) -> list[PyTree]:
        return [zeros_like(self.batched.y0)] * len(self._scheme.b)

    def last_carry_bar(self) -> PyTree:
        # Increments are differentiated from scratch, and not through the levels.
        return zeros_like(self.batched.y0) if self._scheme.fsal else None

    def pull_first_carry(self, carry_bar: PyTree) -> Start:
        if carry_bar is None:
            return Start()
        params_bar, point = self.batched.linearise(self._first)[1](carry_bar)
        return Start(point.t, point.y, params_bar)

    def _evaluate(self, point: Point) -> tuple[PyTree, PyTree]:
        """Return the slope at `point`, and the record from which it can be differentiated."""
        if self._activations:
            return self._activations.record(point)
        return self.batched.field(self.batched.params, *point), point.y

    def window(self, slots: int) -> Window:
        batched = self.batched
        record = jax.eval_shape(self._evaluate, self._first)[1]
        # A function of the interpolated state is differentiated at that state.
        interpolates = batched.is_timed or any(output.fn for output in batched.problem.outputs)
        return Window(
            allocate(slots * len(self._scheme.evaluated), record),
            allocate(slots, [batched.y0] * (1 + len(self._scheme.b)) if interpolates else []),
            None if self._activations else allocate(slots, self._first.increment),
        )

    @functools.cached_property
    def _deferred(self) -> DeferredPullback:
        activations = self._activations
        assert activations

        def pull(record: PyTree, slope_bar: PyTree) -> tuple[PyTree, Point]:
            return activations.pullback(record)(slope_bar)

        return DeferredPullback(pull, activations.like, self.batched.y0)

    def blank_rows(self, steps: int) -> list[Array]:
        """Return room for the `Factors` of so many steps, which `transpose` then fills."""
        return self._deferred.blank(steps * len(self._scheme.evaluated))

    def products(
        self,
        window: Window,
        slots: Int[Array, " steps"],
        moved: Bool[Array, " steps"],
        rows: list[Array],
    ) -> PyTree:
        """Return the deferred part of the params' cotangent, from those slots that have `moved`."""
        stages = len(self._scheme.evaluated)

        def read(store: Array) -> Array:
            steps = (
                store.reshape(-1, stages, *store.shape[1:]).at[slots].get(mode="promise_in_bounds")
            )
            return jax.lax.collapse(steps, 0, 2)

        records = jax.tree.map(read, window.stages)
        return self._deferred.summed(records, rows, jnp.repeat(moved, stages))

    def _row(self, slot: Index, stage: Any) -> Index:
        """Return the row of `Window.stages` that holds one stage of one slot."""
        return slot * len(self._scheme.evaluated) + (stage - self._scheme.evaluated.start)

    def step(
        self, t0: Time, t1: Time, y: PyTree, carry: PyTree, window: Any, slot: Index
    ) -> tuple[Trial, Window | None]:
        stages, interpolants, increments = window or (None, [], None)
        batched, scheme = self.batched, self._scheme
        increment, levels = batched.increment(batched.params, t0, t1, carry)

        def field(stage: Any, point: tuple[Time, PyTree], stages: PyTree) -> tuple[PyTree, PyTree]:
            if self._activations:
                point = batched.moved_to_start(t1 > t0, *point)
            slope, record = self._evaluate(Point(*point, increment))
            return slope, window and put(stages, self._row(slot, stage), record)

        y1, slopes, stages = scheme.step(field, t0, t1, y, carry, stages)
        if interpolants:
            interpolants = put(interpolants, slot, [y, *slopes])
        if increments is not None:
            increments = put(increments, slot, increment)
        error = None
        if scheme.error is not None:
            error = scale(scheme.length(t0, t1), combine(scheme.error, slopes))
        trial = Trial(y1, slopes[-1] if scheme.fsal else levels, error, slopes)
        return trial, window and Window(stages, interpolants, increments)

    def has_nonfinite_record(self, window: Window, slot: Index) -> Bool[Array, ""] | None:
        # Stage inputs are moved to the start when they are read, but activations cannot be mended.
        if not (self._activations and self.batched.may_idle and self.batched.problem.adaptive):
            return None
        count = len(self._scheme.evaluated)
        rows = [jax.lax.dynamic_slice_in_dim(x, slot * count, count) for x in window.stages]
        return self._activations.has_nonfinite(rows)

    def recorded(self, window: Window, slot: Index, t0: Time, t1: Time) -> Step:
        y0, *slopes = at(window.interpolants, slot) or zeros_like(
            [self.batched.y0, *self.zero_slopes()]
        )
        return Step(t0, t1, y0, slopes)

    def transpose(
        self, window: Window, slot: Index, step: Step, seen: Step | None, bars: Cotangents
    ) -> tuple[Cotangents, tuple[Time, Time] | None]:
        batched, scheme, t0, t1 = self.batched, self._scheme, step.t0, step.t1
        y_bar, carry_bar, params_bar, factors = bars
        slope_bars = list(seen.slopes) if seen else [None] * len(scheme.b)
        increment = at(window.increments, slot)
        # A sample that sat this step out has t0 == t1, and hands its slope on untouched.
        moved = t1 > t0
        stepped_bar = unless_idle(moved, y_bar)
        # Unrolled stages write their factors together, because each write is a kernel of its own.
        unwritten: list[list[Array]] = []

        def pull(stage: Any, cotangent: tuple[Time, PyTree], carry: tuple) -> PyTree:
            (t, slope_bar), (sums, rows) = cotangent, carry
            record = at(window.stages, self._row(slot, stage))
            if factors:
                params_part, bar, own = self._deferred.at_stage(record, slope_bar)
                own = own if batched.may_idle else unless_idle(moved, own)
                if scheme.unroll:
                    unwritten.insert(0, own)
                else:
                    rows = put(rows, self._row(factors.place, stage), own)
            elif self._activations:
                params_part, bar = self._activations.pullback(record)(slope_bar)
            else:
                point = Point(*batched.moved_to_start(moved, t, record), increment)
                params_part, bar = batched.linearise(point)[1](slope_bar)
            bar = unless_idle(moved, bar)
            time_parts = None
            if not batched.may_idle:
                params_part = unless_idle(moved, params_part)
            if batched.moves_steps:
                share = jnp.asarray(scheme.c, t.dtype)[stage]
                time_parts = strict_product(1 - share, bar.t), strict_product(share, bar.t)
            increment_part = bar.increment if batched.pulls_increments else None
            return bar.y, (accumulate(sums, (params_part, time_parts, increment_part)), rows)

        if scheme.fsal:
            slope_bars[-1] = add(slope_bars[-1], select(moved, carry_bar, zeros_like(y_bar)))
        time_bars = zeros_like((t0, t1)) if batched.moves_steps else None
        increment_bar = self._first.increment if batched.pulls_increments else None
        sums = params_bar, time_bars, zeros_like(increment_bar)
        z_bars, first_bar, ((params_bar, time_bars, increment_bar), rows) = scheme.transpose(
            pull, t0, t1, stepped_bar, slope_bars, (sums, factors and factors.rows)
        )
        if factors and unwritten:
            first = self._row(factors.place, scheme.evaluated.start)
            rows = [
                jax.lax.dynamic_update_slice_in_dim(store, jnp.stack(own), first, 0)
                for store, *own in zip(rows, *unwritten, strict=True)
            ]
        if scheme.fsal:
            carry_bar = select(moved, first_bar, carry_bar)

        if increment_bar is not None:
            params_part, time_parts = self._pull_increment(t0, t1, increment_bar)
            params_bar, time_bars = accumulate((params_bar, time_bars), (params_part, time_parts))
        elif batched.moves_steps:
            length_bar = scheme.length_bar(t0, step.slopes, y_bar, z_bars)
            time_bars = add(time_bars, (-length_bar, length_bar))
        if batched.moves_steps:
            time_bars = add(select(moved, time_bars, zeros_like(time_bars)), seen and seen[:2])
        y0_bar = add(y_bar, *z_bars, seen and seen.y0)
        factors = factors and Factors(factors.place - 1, rows)
        return Cotangents(y0_bar, carry_bar, params_bar, factors), time_bars

    def _pull_increment(self, t0: Time, t1: Time, increment_bar: PyTree) -> tuple[PyTree, Any]:
        """Pull an increment's cotangent back to the params, and to the times if they vary."""
        batched = self.batched

        def increment(params: PyTree, times: tuple[Time, Time] | None) -> PyTree:
            return batched.increment(params, *(times or (t0, t1)))[0]

        _, pull = jax.vjp(increment, batched.params, (t0, t1) if batched.moves_steps else None)
        return pull(increment_bar)
