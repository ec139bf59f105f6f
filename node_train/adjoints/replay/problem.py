"""Turns what `diffeqsolve` hands an adjoint into plain arrays and closed functions."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .. import _private
from ..call import Call, UnsupportedError
from ..closure import close, strong
from ..precision import full_precision
from ..trees import cast_like
from .scheme import Scheme

# Exact types: a subclass may step or interpolate in its own way.
_SOLVERS = (
    diffrax.Euler,
    diffrax.Heun,
    diffrax.Midpoint,
    diffrax.Ralston,
    diffrax.Bosh3,
    diffrax.Tsit5,
    diffrax.Dopri5,
    diffrax.Dopri8,
)
_FIXED = (diffrax.ConstantStepSize, diffrax.StepTo)


class Clock(NamedTuple):
    """The inputs that decide at which times things happen."""

    t0: Float[Array, "*clock"]
    t1: Float[Array, "*clock"]
    first_end: Float[Array, "*clock"]
    controller_state: PyTree[Array]
    save_times: list[Float[Array, "*clock _"]]


class Inputs(NamedTuple):
    y0: PyTree[Array]
    params: list[Array]
    clock: Clock
    controller_params: list[Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """The static part of a solve. Each function takes one sample, and its arrays first."""

    scheme: Scheme
    field: Callable
    control: Callable
    # For each set of save times, `fn(params, t, y)`; None where the state itself is saved.
    outputs: list[Callable | None]
    adaptive: bool
    jumps: bool
    max_steps: int


def _require_support(call: Call) -> None:
    saveat, controller = call.saveat, call.stepsize_controller
    if type(controller) is diffrax.ClipStepSizeController:
        controller = controller.controller
    leaves = jax.tree.leaves(call.y0)
    obstacles = {
        f"the solver {type(call.solver).__name__}": type(call.solver) not in _SOLVERS,
        f"the controller {type(controller).__name__}": type(controller)
        not in (*_FIXED, diffrax.PIDController),
        "terms other than ODETerm": not _private.is_ode(call.terms),
        "events": call.event is not None,
        "max_steps=None or 0": not call.max_steps,
        "SaveAt(steps=...)": any(sub.steps for sub in call.subs),
        "SaveAt(dense=True)": saveat.dense,
        "saved or passed solver state": saveat.solver_state
        or saveat.controller_state
        or saveat.made_jump
        or call.passed_solver_state,
        "a progress meter": not isinstance(call.progress_meter, diffrax.NoProgressMeter),
        "an empty or complex state": not leaves or any(map(jnp.iscomplexobj, leaves)),
    }
    for feature, present in obstacles.items():
        if present:
            raise UnsupportedError(feature)


def extract(call: Call) -> tuple[Problem, Inputs]:
    """Raises `UnsupportedError` for a solve that replay cannot take."""
    _require_support(call)
    terms, args, controller = call.terms, call.args, call.stepsize_controller
    t, y, controller_state = strong((call.t0, call.y0, call.controller_state))
    subs = call.timed_subs
    adaptive = type(controller) not in _FIXED
    jumps = getattr(controller, "jump_ts", None) is not None
    order = call.solver.error_order(terms)

    unit_step = terms.contr(jnp.zeros_like(t), jnp.ones_like(t))

    def slope(t: Array, y: PyTree) -> tuple[PyTree]:
        return (cast_like(terms.vf_prod(t, y, args, unit_step), y),)

    with full_precision(adaptive):
        field, params = close(slope, t, y)
    field_count = len(params)

    def output(sub: diffrax.SubSaveAt) -> Callable | None:
        if sub.fn is diffrax.SubSaveAt(t1=True).fn:
            return None
        fn, arrays = close(lambda t, y: (sub.fn(t, y, args),), t, y)
        share = slice(len(params), len(params) + len(arrays))
        params.extend(arrays)
        return lambda params, t, y: fn(params[share], t, y)[0]

    def control(t0: Array, t1: Array, ys: PyTree, state: PyTree) -> tuple:
        y0, y1, error = ys or (None, None, None)
        accepted, start, end, _, state, result = controller.adapt_step_size(
            t0, t1, y0, y1, args, error, order, state
        )
        return strong((accepted, start, end, state, result))

    outputs = [output(sub) for sub in subs]
    control, controller_params = close(
        control, t, t, (y, y, y) if adaptive else None, controller_state
    )
    problem = Problem(
        scheme=Scheme.of(call.solver, adaptive=adaptive, interpolated=bool(subs), jumps=jumps),
        field=lambda params, t, y: field(params[:field_count], t, y)[0],
        control=control,
        outputs=outputs,
        adaptive=adaptive,
        jumps=jumps,
        max_steps=call.max_steps or 0,
    )
    clock = Clock(t, call.t1, call.first_end, controller_state, [sub.ts for sub in subs])
    return problem, strong(Inputs(y, params, clock, controller_params))
