"""diffrax's checkpointed adjoint, with a gradient that does not depend on the count.

A recomputed step is compiled apart from the original and may round differently. That is
harmless until the rounding tips a decision: which step an output falls in, whether a step is
accepted, whether an event has happened. So the forward pass writes its decisions on a tape, and
a recomputation reads them instead of deciding again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from . import _private


class _Decision(NamedTuple):
    """What followed one attempted step."""

    recorded: Bool[Array, ""]
    accepted: Bool[Array, ""]
    jumped: Bool[Array, ""]
    went_on: Bool[Array, ""]
    start: Float[Array, ""]
    end: Float[Array, ""]

    def pack(self) -> Float[Array, "3"]:
        """As one row, because on small problems each array in the loop costs time."""
        flags = sum(flag.astype(self.end.dtype) * 2**bit for bit, flag in enumerate(self[:4]))
        return jax.lax.stop_gradient(jnp.stack([flags, self.start, self.end]))

    @classmethod
    def unpack(cls, row: Float[Array, "3"]) -> "_Decision":
        flags, start, end = jax.lax.stop_gradient(row)
        bits = [flags.astype(jnp.int32) & 2**bit > 0 for bit in range(4)]
        return cls(*bits, start=start, end=end)


class _Obedient(diffrax.AbstractAdaptiveStepSizeController):
    """Accepts what the tape accepted. Its state is the wrapped state and this step's decision."""

    controller: Any

    rtol = property(lambda self: self.controller.rtol)  # pyright: ignore
    atol = property(lambda self: self.controller.atol)  # pyright: ignore
    norm = property(lambda self: self.controller.norm)  # pyright: ignore

    def wrap(self, direction: Any) -> Any:
        return _Obedient(self.controller.wrap(direction))  # pyright: ignore[reportCallIssue]

    def init(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.controller.init(*args)

    def adapt_step_size(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        state, decision = args[-1]
        accepted, start, end, jumped, state, result = self.controller.adapt_step_size(
            *args[:-1], state
        )
        accepted = jnp.where(decision.recorded, decision.accepted, accepted)
        return accepted, start, end, jumped, (state, decision), result


def _taped_loop(
    cond: Callable,
    body: Callable,
    init: Any,
    *,
    max_steps: int,
    buffers: Callable,
    checkpoints: int | None,
    adaptive: bool,
) -> Any:
    def taped_body(carry: PyTree) -> PyTree:
        state, index, _, tape = carry
        # Blank on the way forward; filled in when the step is recomputed.
        old = _Decision.unpack(tape[index])
        if adaptive:
            state = _private.with_fields(state, controller_state=(state.controller_state[0], old))
        new = body(state)

        def as_recorded(value: Array, recorded: Array) -> Array:
            if jnp.issubdtype(recorded.dtype, jnp.floating):
                recorded = recorded + (value - jax.lax.stop_gradient(value))
            return jnp.where(old.recorded, recorded, value)

        decision = _Decision(
            recorded=jnp.array(True),
            accepted=new.num_accepted_steps > state.num_accepted_steps,
            jumped=as_recorded(new.made_jump, old.jumped),
            went_on=as_recorded(cond(new), old.went_on),
            start=as_recorded(new.tprev, old.start),
            end=as_recorded(new.tnext, old.end),
        )
        new = _private.with_fields(
            new,
            tprev=decision.start,
            tnext=decision.end,
            made_jump=decision.jumped,
            controller_state=(new.controller_state[0], init.controller_state[1])
            if adaptive
            else new.controller_state,
        )
        return new, index + 1, decision.went_on, tape.at[index].set(decision.pack())

    final, *_ = _private.checkpointed_loop(
        lambda carry: carry[2],
        taped_body,
        (init, 0, cond(init), jnp.zeros((max_steps, 3), init.tprev.dtype)),
        max_steps=max_steps,
        buffers=lambda carry: [*buffers(carry[0]), carry[3]],
        checkpoints=checkpoints,
    )
    return final


class CheckpointAdjoint(diffrax.RecursiveCheckpointAdjoint):
    """`RecursiveCheckpointAdjoint`, whose recomputed steps repeat the forward pass's decisions."""

    def loop(self, **problem: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        controller, state = problem["stepsize_controller"], problem["init_state"]
        if problem["max_steps"] is None or _private.is_unsafe_sde(problem["terms"]):
            # With no bound there is no tape. Hiding the controller's constants from the
            # compiler at least makes both passes compute fixed step times alike.
            hidden = jax.lax.optimization_barrier(state.controller_state)
            problem["init_state"] = _private.with_fields(state, controller_state=hidden)
            return super().loop(**problem)

        adaptive = isinstance(controller, diffrax.AbstractAdaptiveStepSizeController)
        if not adaptive and (self.checkpoints or 0) >= problem["max_steps"]:
            # Every step starts from its own checkpoint, which holds its times.
            return super().loop(**problem)
        if adaptive:
            problem["stepsize_controller"] = _Obedient(controller)  # pyright: ignore[reportCallIssue]
            blank = _Decision.unpack(jnp.zeros(3, state.tprev.dtype))
            problem["init_state"] = _private.with_fields(
                state, controller_state=(state.controller_state, blank)
            )
        loop = functools.partial(_taped_loop, checkpoints=self.checkpoints, adaptive=adaptive)
        final, stats = _private.diffrax_loop(self, loop, **problem)
        if adaptive:
            final = _private.with_fields(final, controller_state=final.controller_state[0])
        return final, stats
