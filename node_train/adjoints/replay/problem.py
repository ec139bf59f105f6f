"""Turns what `diffeqsolve` hands an adjoint into plain arrays and closed functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr
from jaxtyping import Array, Float, PyTree

from ...backend import diffrax_internals
from ...backend.jaxprs import equations
from ...backend.roots import with_lean_roots
from ..call import Call, UnsupportedError
from ..closure import Closed, close, has_custom_vjp_apart_from, strong
from ..idle import detached_terms
from ..listed_times import with_sound_time_derivatives
from ..precision import full_precision
from ..trees import cast_like, zeros_like
from . import brownian, events
from .scheme import Scheme

# Exact types: a subclass may step or interpolate in its own way.
_RUNGE_KUTTA = (
    diffrax.Euler,
    diffrax.Heun,
    diffrax.Midpoint,
    diffrax.Ralston,
    diffrax.Bosh3,
    diffrax.Tsit5,
    diffrax.Dopri5,
    diffrax.Dopri8,
)
_TERMS = {diffrax.ODETerm, diffrax.ControlTerm}
_LEAST_STENCIL = 32
_FIXED = (diffrax.ConstantStepSize, diffrax.StepTo)


class SolveTimes(NamedTuple):
    """The inputs that decide at which times things happen."""

    t0: Float[Array, "*grids"]
    t1: Float[Array, "*grids"]
    first_end: Float[Array, "*grids"]
    controller_state: PyTree[Array]
    # None for a set of outputs that follows the steps.
    save_times: list[Float[Array, "*grids _"] | None]


class Inputs(NamedTuple):
    """All the arrays of a solve. Each list of params is what some functions closed over."""

    y0: PyTree[Array]
    params: list[Array]
    solve_times: SolveTimes
    controller_params: list[Array]
    event_params: list[Array]
    first_check: events.Check | None
    # The arrays of the solver's first state. None for a `Scheme`, which makes its own.
    solver_state: PyTree[Array]


class Controls(NamedTuple):
    """The functions that evaluate the controls of an SDE or a CDE."""

    # `levels(params, t)`, as in `brownian`.
    levels: Callable
    # `increment(params, t0, t1, levels at t0, levels at t1)`.
    increment: Callable
    # The slice of the params that the controls close over.
    share: slice


class SolverStep(NamedTuple):
    """A solver's own step and interpolation, as functions of the params."""

    # `step(params, moves, t0, t1, y, solver_state)`, with the results of diffrax's, or None for
    # any that is of no use.
    step: Callable
    # `interpolate(params, t0, t1, dense_info, t)`.
    interpolate: Callable
    may_fail: bool


class Output(NamedTuple):
    """A `SubSaveAt` that saves during the solve."""

    # `fn(params, t, y)`; None where the state itself is saved.
    fn: Callable | None
    # After how many steps it saves again; 0 if it has save times instead.
    every: int


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The static part of a solve. Each function takes one sample, and its arrays first."""

    # It has either a scheme and a field, or a solver's step.
    scheme: Scheme | None
    # `field(params, t, y, increment)`. The increment is None unless the scheme is controlled.
    field: Callable | None
    solver_step: SolverStep | None
    controls: Controls | None
    control: Callable
    # `check(event_params, t, y, old_values)`, if there is an event.
    check: Callable | None
    finds_root: bool
    dense: bool
    outputs: list[Output]
    adaptive: bool
    jumps: bool
    max_steps: int
    # Whether a `custom_vjp` does not read the state, and so would see a whole batch's cotangent.
    has_shared_custom_vjp: bool
    # Whether the field reads shifted copies of an array, as finite differences do.
    has_stencil: bool


def _has_stencil(jaxpr: Jaxpr) -> bool:
    """Return whether a jaxpr takes several slices that each hold most of an array of some size."""
    slices = (x for x in equations(jaxpr) if x.primitive.name == "slice")
    avals: list[Any] = [(x.outvars[0].aval, x.invars[0].aval) for x in slices]
    return sum(_LEAST_STENCIL <= whole.size < 2 * part.size for part, whole in avals) > 1


def _require_support(call: Call) -> None:
    """Raise `UnsupportedError` if the solve has a feature that replay lacks."""
    saveat, controller = call.saveat, call.stepsize_controller
    if type(controller) is diffrax.ClipStepSizeController:
        controller = controller.controller
    leaves = jax.tree.leaves(call.y0)
    other = None if _is_runge_kutta(call) else f"{type(call.solver).__name__} on these terms"
    obstacles = {
        f"jump_ts with {other}": other and has_jumps(call),
        f"an event's root finder with {other}": other and _finds_root(call),
        f"the controller {type(controller).__name__}": type(controller)
        not in (*_FIXED, diffrax.PIDController),
        "UnsafeBrownianPath": diffrax_internals.is_unsafe_sde(call.terms),
        "max_steps=None or 0": not call.max_steps,
        "steps and ts in one SubSaveAt": any(sub.steps for sub in call.timed_subs),
        "saved or passed solver state": saveat.solver_state
        or saveat.controller_state
        or saveat.made_jump
        or call.passed_solver_state,
        "a progress meter": not isinstance(call.progress_meter, diffrax.NoProgressMeter),
        "an empty state": not leaves,
    }
    for feature, present in obstacles.items():
        if present:
            raise UnsupportedError(feature)


def _is_runge_kutta(call: Call) -> bool:
    """Return whether a `Scheme` can stand in for the solver's own step, which is slower."""
    return type(call.solver) in _RUNGE_KUTTA and diffrax_internals.term_types(call.terms) <= _TERMS


def _is_adaptive(call: Call) -> bool:
    return type(call.stepsize_controller) not in _FIXED


def has_jumps(call: Call) -> bool:
    return getattr(call.stepsize_controller, "jump_ts", None) is not None


def _finds_root(call: Call) -> bool:
    return call.event is not None and call.event.root_finder is not None


def looped_subs(call: Call) -> list[diffrax.SubSaveAt]:
    """Return each `SubSaveAt` that saves during the solve, and not only at its ends."""
    return [sub for sub in call.subs if sub.steps or sub.ts is not None]


def scheme_of(call: Call) -> Scheme | None:
    """Return the solve's Runge-Kutta scheme, or None if the solver's own step must be used.

    Raises `UnsupportedError` for a solve that replay cannot take.
    """
    _require_support(call)
    if not _is_runge_kutta(call):
        return None
    return Scheme.of(
        call.solver,
        adaptive=_is_adaptive(call),
        interpolated=bool(call.timed_subs) or _finds_root(call) or call.saveat.dense,
        jumps=has_jumps(call),
        controlled=diffrax.ControlTerm in diffrax_internals.term_types(call.terms),
    )


def _solver_step(
    call: Call, t: Array, y: PyTree, with_params: Callable
) -> tuple[SolverStep, PyTree]:
    """Return the solver's closure-converted methods, and the arrays of its first state."""
    solver = with_lean_roots(diffrax_internals.with_scan_kind(call.solver, "bounded"))
    first, static = eqx.partition(call.solver_state, eqx.is_array_like)
    first = strong(first)
    may_fail = []

    def step(moves: Array, t0: Array, t1: Array, y: PyTree, state: PyTree) -> tuple:
        state = eqx.combine(state, static)
        y1, error, dense, state, result = solver.step(
            detached_terms(moves, call.terms), t0, t1, y, call.args, state, False
        )
        may_fail.append(result is not diffrax.RESULTS.successful)
        result = jax.tree.map(jnp.int32, result) if may_fail[-1] else None
        y1, state = cast_like(strong((y1, eqx.filter(state, eqx.is_array_like))), (y, first))
        return y1, *strong((error if _is_adaptive(call) else None, dense, state, result))

    def interpolate(t0: Array, t1: Array, dense: PyTree, t: Array) -> PyTree:
        return cast_like(solver.interpolation_cls(t0=t0, t1=t1, **dense).evaluate(t), y)

    closed = with_params(step, jnp.array(True), t, t, y, first)
    dense = zeros_like(closed.like[2])
    if not all(map(eqx.is_inexact_array, jax.tree.leaves(dense))):
        raise UnsupportedError("a solver that interpolates from other than floating-point numbers")
    return SolverStep(closed, with_params(interpolate, t, t, dense, t), any(may_fail)), first


@dataclasses.dataclass(frozen=True, eq=False)
class _FunctionOfParams:
    """Calls a closed function with its own slice of all the solve's params."""

    closed: Closed
    share: slice

    @property
    def like(self) -> PyTree:
        return self.closed.like[0]

    def __call__(self, params: list[Array], *xs: PyTree) -> PyTree:
        return self.closed(params[self.share], *xs)[0]


def extract(call: Call) -> tuple[Problem, Inputs]:
    """Split a solve into its static `Problem` and its arrays.

    Raises `UnsupportedError` for a solve that replay cannot take.
    """
    scheme = scheme_of(call)
    jumps = has_jumps(call)
    call = with_sound_time_derivatives(call)
    terms, args, controller = call.terms, call.args, call.stepsize_controller
    t, y, controller_state = strong((call.t0, call.y0, call.controller_state))
    subs = looped_subs(call)
    adaptive = _is_adaptive(call)
    controlled = scheme and scheme.controlled
    order = call.solver.error_order(terms)
    params: list[Array] = []
    shared_custom_vjps: list[bool] = []
    stencils: list[bool] = []

    def with_params(fn: Callable, *example: PyTree) -> Callable:
        """Return `fn` as a function of `params` too, and add the arrays it closes over to those."""
        closed, arrays = close(lambda *xs: (fn(*xs),), *example)
        states = [x is y for x in example for _ in jax.tree.leaves(x)]
        shared_custom_vjps.append(has_custom_vjp_apart_from(closed.jaxpr, states))
        stencils.append(_has_stencil(closed.jaxpr))
        share = slice(len(params), len(params) + len(arrays))
        params.extend(arrays)
        return _FunctionOfParams(closed, share)

    controls, example, unit_step = None, None, None
    if controlled:
        levels = with_params(lambda t: brownian.levels(terms, t), t)
        level = zeros_like(jax.eval_shape(levels, params, t))
        ends = (t, t, level, level)
        increment = with_params(lambda *ends: strong(brownian.increment(terms, *ends)), *ends)
        controls = Controls(levels, increment, slice(len(params)))
        example = zeros_like(jax.eval_shape(increment, params, *ends))
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(example)):
            raise UnsupportedError("a control that is not made of real floating-point numbers")
    elif scheme:
        unit_step = terms.contr(jnp.zeros_like(t), jnp.ones_like(t))

    def slope(t: Array, y: PyTree, increment: PyTree) -> PyTree:
        return cast_like(terms.vf_prod(t, y, args, increment if controlled else unit_step), y)

    def output(sub: diffrax.SubSaveAt) -> Output:
        if diffrax_internals.saves_state(sub):
            return Output(None, sub.steps)
        return Output(with_params(lambda t, y: sub.fn(t, y, args), t, y), sub.steps)

    def adapt(t0: Array, t1: Array, ys: PyTree, state: PyTree) -> tuple:
        y0, y1, error = ys or (None, None, None)
        accepted, start, end, _, state, result = controller.adapt_step_size(
            t0, t1, y0, y1, args, error, order, state
        )
        return strong((accepted, start, end, state, result))

    check, event_params, first_check = None, [], None
    field = solver_step = solver_state = None
    with full_precision(call.solver, adaptive):
        if scheme:
            field = with_params(slope, t, y, example)
        else:
            solver_step, solver_state = _solver_step(call, t, y, with_params)
        if call.event is not None:
            first_check = events.first_check(call)
            check, event_params = close(
                lambda *xs: events.check(call, *xs), t, y, first_check.values
            )
    control, controller_params = close(
        adapt, t, t, (y, y, y) if adaptive else None, controller_state
    )
    outputs = [output(sub) for sub in subs]
    problem = Problem(
        scheme=scheme,
        field=field,
        solver_step=solver_step,
        controls=controls,
        control=control,
        check=check,
        finds_root=_finds_root(call),
        dense=call.saveat.dense,
        outputs=outputs,
        adaptive=adaptive,
        jumps=jumps,
        max_steps=call.max_steps or 0,
        has_shared_custom_vjp=any(shared_custom_vjps),
        has_stencil=any(stencils),
    )
    solve_times = SolveTimes(t, call.t1, call.first_end, controller_state, [sub.ts for sub in subs])
    # The loop only asks whether to stop. A root finder gives the event's time its derivative.
    event_inputs = jax.lax.stop_gradient((event_params, first_check))
    return problem, strong(
        Inputs(y, params, solve_times, controller_params, *event_inputs, solver_state)
    )
