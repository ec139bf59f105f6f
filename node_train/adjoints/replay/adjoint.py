"""An adjoint that transposes accepted Runge-Kutta steps from records of them."""

import functools
from dataclasses import replace
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from ..call import Call, UnsupportedError
from ..ending import end_state
from ..trees import cotangents, size_bytes
from . import passes
from .bound import Bound
from .problem import Inputs, Problem, extract
from .runge_kutta import Keep, RungeKutta
from .stepper import Stepper
from .vmaps import Vmaps, call_with_batch

# Stages are written out in line where the state, and one step's activations, are this small.
_UNROLL_STATE_BYTES = 16 * 2**10
_UNROLL_ACTIVATION_BYTES = 2**20
_ONE_SAMPLE = Vmaps((), ())


class ReplayAdjoint(diffrax.AbstractAdjoint):
    """The same discrete gradient as `RecursiveCheckpointAdjoint`, with less recomputed.

    It keeps either the input of each stage or the field's activations for the last `window`
    solver steps, and reaches earlier steps from `checkpoints` states. Any number of steps works;
    `expected_steps` only guides where the first checkpoints go.
    """

    keep: Keep
    window: int
    checkpoints: int
    expected_steps: int

    def __check_init__(self) -> None:
        if self.keep not in ("stages", "activations") or min(self.window, self.checkpoints) < 1:
            raise ValueError(
                'keep must be "stages" or "activations", and window and checkpoints at least 1.'
            )

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        problem, inputs = extract(call)
        layout = passes.Layout(
            min(self.window, problem.max_steps), self.checkpoints, self.expected_steps
        )
        like = jax.eval_shape(lambda: _blank_ending(problem, _ONE_SAMPLE, inputs))
        ending = call_with_batch(functools.partial(_run, problem, self.keep, layout), inputs, like)
        return end_state(call, *ending), {}


def record_bytes(call: Call, keep: Keep) -> int:
    """One sample's record of one step."""
    problem, inputs = extract(call)
    return _record_bytes(problem, _ONE_SAMPLE, inputs, keep)


def tape_bytes(call: Call) -> int:
    """One sample's tape. Its size follows `max_steps`, however few steps are taken."""
    has_jumps = getattr(call.stepsize_controller, "jump_ts", None) is not None
    return (call.max_steps or 0) * (1 + has_jumps) * call.t0.dtype.itemsize


def evaluations(call: Call) -> tuple[int, int]:
    """Calls of the field in a step, and before the first."""
    scheme = extract(call)[0].scheme
    return len(scheme.evaluated), int(scheme.fsal)


def _stepper(
    problem: Problem,
    vmaps: Vmaps,
    inputs: Inputs,
    keep: Keep = "stages",
    differentiated: list[bool] | None = None,
) -> Stepper:
    differentiated = differentiated or [False] * len(inputs.params)
    return RungeKutta(Bound(problem, vmaps, inputs, differentiated), keep)


def _record_bytes(problem: Problem, vmaps: Vmaps, inputs: Inputs, keep: Keep) -> int:
    floats = [eqx.is_inexact_array(x) for x in inputs.params]
    try:
        window = jax.eval_shape(lambda: _stepper(problem, vmaps, inputs, keep, floats).window(1))
    except (NotImplementedError, RuntimeError, ValueError) as error:
        # The field has been traced already, so this comes from differentiating it.
        raise UnsupportedError("a field that has no derivative in one of its arrays") from error
    return size_bytes(window)


def _blank_ending(problem: Problem, vmaps: Vmaps, inputs: Inputs) -> tuple:
    return _ending(passes.start(_stepper(problem, vmaps, inputs)), vmaps)


def _ending(end: passes.Position, vmaps: Vmaps) -> tuple:
    """The differentiable results, and then the others."""
    cursors = [cursor for cursor, _ in end.saved]
    status = end.status
    counts = (status.t, status.result, status.attempts, status.accepted, cursors)
    return (
        (end.y, [buffer for _, buffer in end.saved]),
        jax.tree.map(lambda x: jnp.broadcast_to(x, vmaps.shape), counts),
    )


def _run(problem: Problem, keep: Keep, layout: passes.Layout, vmaps: Vmaps, inputs: Inputs) -> Any:
    state_bytes = size_bytes(jax.eval_shape(lambda: vmaps.fill(inputs, lambda x: x.y0)))
    if (
        state_bytes <= _UNROLL_STATE_BYTES
        and _record_bytes(problem, vmaps, inputs, "activations") <= _UNROLL_ACTIVATION_BYTES
    ):
        problem = replace(problem, scheme=replace(problem.scheme, unroll=True))

    @eqx.filter_custom_vjp
    def solve(inputs: Inputs) -> tuple:
        return _ending(passes.solve(_stepper(problem, vmaps, inputs)), vmaps)

    @solve.def_fwd
    def _(perturbed: Any, inputs: Inputs) -> tuple:
        if any(jax.tree.leaves((perturbed.clock, perturbed.controller_params))):
            raise UnsupportedError("a gradient with respect to times")
        stepper = _stepper(problem, vmaps, inputs, keep, perturbed.params)
        end, memory = passes.forward(stepper, layout)
        return _ending(end, vmaps), (memory, [cursor for cursor, _ in end.saved])

    @solve.def_bwd
    def _(kept: tuple[passes.Memory, list], bars: tuple, perturbed: Any, inputs: Inputs) -> Inputs:
        stepper = _stepper(problem, vmaps, inputs, keep, perturbed.params)
        like = jax.eval_shape(lambda: _blank_ending(problem, vmaps, inputs)[0])
        y_bar, output_bars = cotangents(like, bars[0])
        y0_bar, params_bar = passes.backward(stepper, layout, *kept, y_bar, output_bars)
        # An initial state that the batch shares collects every sample's cotangent.
        share = jax.linear_transpose(
            lambda y0: vmaps.fill(inputs._replace(y0=y0), lambda x: x.y0), inputs.y0
        )
        nothing = jax.tree.map(lambda _: None, inputs)
        return nothing._replace(y0=share(y0_bar)[0], params=params_bar)

    return solve(inputs)
