"""Binds a `Problem` to its arrays and its batch, which gives a stepper all that it works on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..batch import Vmaps
from ..call import UnsupportedError
from ..idle import vmap_with_stand_ins, with_stand_ins
from ..interpolation import Differentiated, Reader, Step, WeightedSlopes
from ..outputs import Outputs
from ..trees import Time, select, zeros_like
from .problem import Inputs, Output, Problem, SolveTimes
from .step_outputs import LastStep, StepEnds


class Point(NamedTuple):
    """Where the field is evaluated. As a cotangent, it has None for what is not differentiated."""

    t: Any
    y: PyTree[Array]
    # The increment of the controls over the whole step, or None for an ODE.
    increment: PyTree[Array] = None


class Varies(NamedTuple):
    """Which of the inputs are differentiated."""

    params: list[bool]
    # None if no time is differentiated.
    solve_times: SolveTimes | None = None


class BatchedProblem:
    """A `Problem` whose functions take the whole batch.

    Its `params` are only the differentiated arrays. The functions close over the others.
    """

    def __init__(self, problem: Problem, vmaps: Vmaps, inputs: Inputs, varies: Varies) -> None:
        self.problem, self.varies = problem, varies
        self.y0 = vmaps.fill(inputs, lambda x: x.y0)
        self.params, frozen = eqx.partition(inputs.params, varies.params)
        self.is_timed = varies.solve_times is not None
        # Save times alone leave the steps where they are, and a Brownian path has no slope in time.
        step_times = varies.solve_times and varies.solve_times._replace(save_times=[])
        self.moves_steps = any(jax.tree.leaves(step_times))
        controls, scheme, solver_step = problem.controls, problem.scheme, problem.solver_step
        if solver_step and self.is_timed:
            raise UnsupportedError("a gradient in times, unless by explicit Runge-Kutta")
        self.pulls_increments = controls is not None and (
            self.moves_steps or any(varies.params[controls.share])
        )

        # On fixed steps samples share a time grid, unless their times differ or some may stop.
        self.own_time = own_time = (
            problem.adaptive
            or problem.check is not None
            or bool(solver_step and solver_step.may_fail)
            or vmaps.maps(lambda x: (x.solve_times, x.controller_params))
        )
        self.solve_times = (
            vmaps.fill(inputs, lambda x: x.solve_times) if own_time else inputs.solve_times
        )
        # Whether one sample can sit a step out while another takes it.
        self.may_idle = own_time and bool(vmaps.shape)
        control = problem.control
        if own_time:
            control = vmaps.lift(control, lambda x: x.controller_params, 0, 0, 0, 0)
        self.control = functools.partial(control, inputs.controller_params)

        self.first_check = vmaps.fill(inputs, lambda x: x.first_check)
        self.check = None
        if problem.check is not None:
            check = vmaps.lift(problem.check, lambda x: x.event_params, 0, 0, 0)
            self.check = functools.partial(check, inputs.event_params)

        # A sample that takes no step may be padding, at which the field has no derivative.
        self.solver_state = vmaps.fill(inputs, lambda x: x.solver_state)
        safe = self.y0, self.solver_state
        if (
            self.may_idle
            and vmaps.samples
            and (self.check or vmaps.maps(lambda x: x.solve_times[:2]))
        ):
            moves = self.solve_times.t0 < self.solve_times.t1
            moves &= ~self.first_check.happened if self.first_check else True
            safe = with_stand_ins(moves, safe)
        self.safe_y0, self.safe_solver_state = safe

        def lift(fn: Callable, *axes: int | None) -> Callable:
            lifted = vmaps.lift(fn, lambda x: x.params, *axes)
            return lambda params, *xs: lifted(eqx.combine(params, frozen), *xs)

        time_axis = 0 if own_time else None
        self.field: Any = problem.field and lift(problem.field, time_axis, 0, 0)
        self.solver_step: Any = solver_step and lift(solver_step.step, *[time_axis] * 3, 0, 0)
        self.controls = controls and controls._replace(
            levels=lift(controls.levels, time_axis),
            increment=lift(controls.increment, time_axis, time_axis, 0, 0),
        )

        axes = len(vmaps.shape)
        if scheme:
            inside, end = WeightedSlopes(scheme.weights), Differentiated(scheme.end)
            dense = Differentiated(lambda step, _: scheme.dense_info(step, axes))
        else:
            assert solver_step
            interpolate = lift(solver_step.interpolate, time_axis, time_axis, 0, time_axis)

            def between(step: Step, t: Time) -> PyTree:
                return interpolate(self.params, step.t0, step.t1, step.slopes[1], t)

            inside = Differentiated(between)
            end = Differentiated(lambda step, _: step.slopes[0])
            dense = Differentiated(lambda step, _: step.slopes[1])

        def at_steps(reader: Reader, fn: Callable | None, every: int) -> StepEnds:
            t0 = self.solve_times.t0
            rows = max(1, problem.max_steps // every)
            return StepEnds(reader, jnp.zeros((*t0.shape, rows), t0.dtype), fn, axes, every)

        def lift_output(fn: Callable) -> Callable:
            if not self.may_idle:
                lifted = lift(fn, time_axis, 0)
                return lambda _, *args: lifted(*args)
            lent = vmap_with_stand_ins(fn, tuple(level.params for level in vmaps.mapped))
            return lambda is_due, params, *xs: lent(is_due, eqx.combine(params, frozen), *xs)

        def outputs(output: Output, times: Array | None) -> Outputs:
            fn = output.fn and lift_output(output.fn)
            if times is None:
                return at_steps(end, fn, output.every)
            return Outputs(inside, times, fn, axes)

        self.outputs: list[Outputs | LastStep] = [
            *map(outputs, problem.outputs, self.solve_times.save_times),
            *([at_steps(dense, None, 1)] if problem.dense else []),
            *[LastStep()] * problem.finds_root,
        ]

    def levels(self, t: Time) -> PyTree:
        """Return the values of the Brownian trees at `t`, or None for an ODE."""
        return self.controls and self.controls.levels(self.params, t)

    def increment(
        self, params: PyTree, t0: Time, t1: Time, start: PyTree = None
    ) -> tuple[PyTree, PyTree]:
        """Return the controls' increment over a step, and their levels at its end.

        `start` is their levels at `t0`, if those are known already.
        """
        if self.controls is None:
            return None, None
        levels = functools.partial(self.controls.levels, params)
        # Across a jump, a step starts a little after the last one ended.
        start = levels(t0) if start is None or self.problem.jumps else start
        end = levels(t1)
        return self.controls.increment(params, t0, t1, start, end), end

    def first_point(self) -> Point:
        """Return a point at the start of the solve, with an increment of zero."""
        t = self.solve_times.t0
        like = self.controls and jax.eval_shape(self.increment, self.params, t, t)[0]
        return Point(t, self.safe_y0, zeros_like(like))

    def linearise(self, point: Point) -> tuple[PyTree, Callable]:
        """Return the slope at `point`, and its pullback to the params and the point."""
        is_moving = Point(self.moves_steps, True, self.pulls_increments)
        moving, fixed = eqx.partition(point, is_moving)
        return jax.vjp(
            lambda params, moving: self.field(params, *eqx.combine(moving, fixed)),
            self.params,
            moving,
        )

    def moved_to_start(self, moves: Array, t: Time, y: PyTree) -> tuple[Time, PyTree]:
        """Return the point, with idle samples at the start of their solve, as `idle` explains."""
        return (
            select(moves, (t, y), (self.solve_times.t0, self.safe_y0)) if self.may_idle else (t, y)
        )
