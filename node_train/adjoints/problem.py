"""Turns what `diffeqsolve` hands an adjoint into plain arrays and closed functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from . import _private
from .runge_kutta import Scheme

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


class UnsupportedError(ValueError):
    """A solve that only the checkpoint strategy can differentiate."""

    def __init__(self, feature: str) -> None:
        super().__init__(f'This strategy cannot handle {feature}. Use strategy="checkpoint".')
        self.feature = feature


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


def sub_saveats(saveat: diffrax.SaveAt) -> list[diffrax.SubSaveAt]:
    return jax.tree.leaves(saveat.subs, is_leaf=lambda x: isinstance(x, diffrax.SubSaveAt))


def _require_support(call: dict[str, Any]) -> None:
    saveat, controller = call["saveat"], call["stepsize_controller"]
    if type(controller) is diffrax.ClipStepSizeController:
        controller = controller.controller
    leaves = jax.tree.leaves(call["init_state"].y)
    obstacles = {
        f"the solver {type(call['solver']).__name__}": type(call["solver"]) not in _SOLVERS,
        f"the controller {type(controller).__name__}": type(controller)
        not in (*_FIXED, diffrax.PIDController),
        "terms other than ODETerm": not _private.is_ode(call["terms"]),
        "events": call["event"] is not None,
        "max_steps=None or 0": not call["max_steps"],
        "SaveAt(steps=...)": any(sub.steps for sub in sub_saveats(saveat)),
        "SaveAt(dense=True)": saveat.dense,
        "saved or passed solver state": saveat.solver_state
        or saveat.controller_state
        or saveat.made_jump
        or call["passed_solver_state"],
        "a progress meter": not isinstance(call["progress_meter"], diffrax.NoProgressMeter),
        "an empty or complex state": not leaves or any(map(jnp.iscomplexobj, leaves)),
    }
    for feature, present in obstacles.items():
        if present:
            raise UnsupportedError(feature)


def close(fn: Callable, *example: PyTree) -> tuple[Callable, list[Array]]:
    """`fn` as a function of the arrays that it closes over and its arguments, and those arrays."""
    closed = eqx.filter_closure_convert(fn, *example)
    if jax.make_jaxpr(lambda: closed(*example) and None)().effects:
        raise UnsupportedError("side effects, such as printing, inside the solve")
    arrays, static = eqx.partition(closed, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return (lambda leaves, *args: eqx.combine(structure.unflatten(leaves), static)(*args)), leaves


def strong(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)


def extract(call: dict[str, Any]) -> tuple[Problem, Inputs]:
    """Read the keyword arguments of `AbstractAdjoint.loop`, or raise `UnsupportedError`."""
    _require_support(call)
    terms, args, controller = call["terms"], call["args"], call["stepsize_controller"]
    state = call["init_state"]
    t, y, controller_state = strong((call["t0"], state.y, state.controller_state))
    subs: list[Any] = [sub for sub in sub_saveats(call["saveat"]) if sub.ts is not None]
    adaptive = type(controller) not in _FIXED
    jumps = getattr(controller, "jump_ts", None) is not None
    order = call["solver"].error_order(terms)

    unit_step = terms.contr(jnp.zeros_like(t), jnp.ones_like(t))
    field, params = close(lambda t, y: (terms.vf_prod(t, y, args, unit_step),), t, y)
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
        scheme=Scheme.of(call["solver"], adaptive=adaptive, interpolated=bool(subs), jumps=jumps),
        field=lambda params, t, y: field(params[:field_count], t, y)[0],
        control=control,
        outputs=outputs,
        adaptive=adaptive,
        jumps=jumps,
        max_steps=call["max_steps"],
    )
    clock = Clock(t, call["t1"], state.tnext, controller_state, [sub.ts for sub in subs])
    return problem, strong(Inputs(y, params, clock, controller_params))
