"""An adjoint that transposes accepted Runge-Kutta steps from records of them."""

import functools
from dataclasses import replace
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from . import sweeps
from .batch import Batch, call_with_batch
from .ending import end_state
from .problem import Inputs, Problem, UnsupportedError, extract
from .stepper import Keep, Stepper
from .trees import cotangents, size_bytes

# Stages are written out in line where the state, and one step's activations, are this small.
_UNROLL_STATE_BYTES = 16 * 2**10
_UNROLL_ACTIVATION_BYTES = 2**20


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

    def loop(self, **call: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        problem, inputs = extract(call)
        layout = sweeps.Layout(
            min(self.window, problem.max_steps), self.checkpoints, self.expected_steps
        )
        run = functools.partial(_run, problem, self.keep, layout)
        like = jax.eval_shape(lambda: _ending_like(problem, inputs))
        ending = call_with_batch(run, inputs, like)
        return end_state(call, *ending), {}


def record_bytes(call: dict[str, Any]) -> dict[Keep, int]:
    """One sample's record of one step, for each kind of record; or raise `UnsupportedError`."""
    problem, inputs = extract(call)
    kinds: tuple[Keep, ...] = ("stages", "activations")
    return {keep: _record_bytes(problem, Batch((), ()), inputs, keep) for keep in kinds}


def _record_bytes(problem: Problem, batch: Batch, inputs: Inputs, keep: Keep) -> int:
    floats = [eqx.is_inexact_array(x) for x in inputs.params]
    return size_bytes(
        jax.eval_shape(lambda: Stepper(problem, batch, inputs, keep, floats).window(1))
    )


def _ending_like(problem: Problem, inputs: Inputs) -> tuple:
    stepper = Stepper(problem, Batch((), ()), inputs, None, [False] * len(inputs.params))
    return _ending(sweeps.start(stepper), Batch((), ()))


def _ending(end: sweeps.Progress, batch: Batch) -> tuple:
    """The differentiable results, and then the others."""
    cursors = [cursor for cursor, _ in end.saved]
    counts = (end.t, end.result, end.attempts, end.accepted, cursors)
    return (
        (end.y, [buffer for _, buffer in end.saved]),
        jax.tree.map(lambda x: jnp.broadcast_to(x, batch.shape), counts),
    )


def _run(problem: Problem, keep: Keep, layout: sweeps.Layout, batch: Batch, inputs: Inputs) -> Any:
    state_bytes = size_bytes(jax.eval_shape(lambda: batch.fill(inputs, lambda x: x.y0)))
    is_small = state_bytes <= _UNROLL_STATE_BYTES
    if (
        is_small
        and _record_bytes(problem, batch, inputs, "activations") <= _UNROLL_ACTIVATION_BYTES
    ):
        problem = replace(problem, scheme=replace(problem.scheme, unroll=True))

    @eqx.filter_custom_vjp
    def solve(inputs: Inputs) -> tuple:
        stepper = Stepper(problem, batch, inputs, None, [False] * len(inputs.params))
        return _ending(sweeps.solve(stepper), batch)

    @solve.def_fwd
    def _(perturbed: Any, inputs: Inputs) -> tuple:
        if any(jax.tree.leaves((perturbed.clock, perturbed.controller_params))):
            raise UnsupportedError("a gradient with respect to times")
        end, memory = sweeps.forward(
            Stepper(problem, batch, inputs, keep, perturbed.params), layout
        )
        return _ending(end, batch), (memory, [cursor for cursor, _ in end.saved])

    @solve.def_bwd
    def _(kept: tuple[sweeps.Memory, list], bars: tuple, perturbed: Any, inputs: Inputs) -> Inputs:
        stepper = Stepper(problem, batch, inputs, keep, perturbed.params)
        like = jax.eval_shape(lambda: _ending(sweeps.start(stepper), batch)[0])
        y_bar, output_bars = cotangents(like, bars[0])
        y0_bar, params_bar = sweeps.backward(stepper, layout, *kept, y_bar, output_bars)
        # An initial state that the batch shares collects every sample's cotangent.
        share = jax.linear_transpose(
            lambda y0: batch.fill(inputs._replace(y0=y0), lambda x: x.y0), inputs.y0
        )
        nothing = jax.tree.map(lambda _: None, inputs)
        return nothing._replace(y0=share(y0_bar)[0], params=params_bar)

    return solve(inputs)
