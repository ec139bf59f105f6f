"""Adapts diffrax's checkpointed adjoint so that any number of checkpoints gives one gradient.

A recomputed step is compiled apart from the original and may round differently. That is
harmless until the rounding tips a decision: which step an output falls in, whether a step is
accepted, whether an event has happened. So the forward pass writes its decisions on a tape, and
a recomputation reads them instead of deciding again. It also learns which steps were rejected,
and keeps those out of the gradient.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, final

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from ..backend import diffrax_internals
from .batch import Vmaps
from .call import Call
from .idle import without_unread_outputs
from .listed_times import AbstractWrappedController, with_sound_time_derivatives
from .precision import full_precision
from .sample import Arrays, Function, finish_loop, trace_loop, whole
from .skip_rejected import SkipRejectedSolver
from .trees import tangent

TAPE_COLUMNS = 3


class _Decision(NamedTuple):
    """What the loop decided after one attempted step, and the times of the next."""

    recorded: Bool[Array, ""]
    accepted: Bool[Array, ""]
    jumped: Bool[Array, ""]
    went_on: Bool[Array, ""]
    start: Float[Array, ""]
    end: Float[Array, ""]

    def pack(self) -> Float[Array, "3"]:
        """Return these fields as one array, as on small problems each array in a loop is slow."""
        flags = sum(flag.astype(self.end.dtype) * 2**bit for bit, flag in enumerate(self[:4]))
        return jax.lax.stop_gradient(jnp.stack([flags, self.start, self.end]))

    @classmethod
    def unpack(cls, row: Float[Array, "3"]) -> "_Decision":
        flags, start, end = jax.lax.stop_gradient(row)
        bits = [flags.astype(jnp.int32) & 2**bit > 0 for bit in range(4)]
        return cls(*bits, start=start, end=end)


class _TapedController(AbstractWrappedController):
    """Repeats the forward pass's decisions to accept or reject steps, from a tape of them.

    Its state is the wrapped controller's state and this step's decision.
    """

    def adapt_step_size(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        state, decision = args[-1]
        accepted, start, end, jumped, state, result = self.controller.adapt_step_size(
            *args[:-1], state
        )
        accepted = jnp.where(decision.recorded, decision.accepted, accepted)
        return accepted, start, end, jumped, (state, decision), result


def _as_recorded(old: _Decision, new: Any, went_on: Array) -> _Decision:
    """Return the decision after the step that led to the loop state `new`.

    If the tape has recorded one, `old`, its values are used, with the derivatives of `new`.
    """

    def recorded(value: Array, taped: Array) -> Array:
        return jnp.where(old.recorded, taped, value)

    # A rejected step is not really taken again, so the controller shortens it by another factor.
    length = new.tnext - new.tprev
    is_rescaled = old.recorded & ~old.accepted & (length > 0)
    factor = jnp.where(is_rescaled, (old.end - old.start) / jax.lax.stop_gradient(length), 1)
    return old._replace(
        recorded=jnp.array(True),
        jumped=recorded(new.made_jump, old.jumped),
        went_on=recorded(went_on, old.went_on),
        start=recorded(new.tprev, old.start + tangent(new.tprev)),
        end=recorded(new.tnext, old.end + tangent(new.tprev) + factor * tangent(length)),
    )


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
    """Run Equinox's checkpointed loop with a tape, whose decisions a recomputed step repeats."""

    def taped_body(carry: PyTree) -> PyTree:
        state, index, is_going, tape = carry
        # The tape's row is blank in the forward pass, and filled in when the step is recomputed.
        # XLA would repeat the read in each of its uses, and copy the whole tape so that those come
        # before the write. It never repeats a division, so the row is divided by ones.
        ones = (index + jnp.arange(TAPE_COLUMNS) >= 0).astype(tape.dtype)
        old = _Decision.unpack(tape[index] / ones)
        is_void = ~is_going | (old.recorded & ~old.accepted)
        wrapped_states = {"solver_state": (state.solver_state, is_void)}
        if adaptive:
            wrapped_states["controller_state"] = (state.controller_state, old)
        new = body(diffrax_internals.with_fields(state, **wrapped_states))

        accepted = new.num_accepted_steps > state.num_accepted_steps
        decision = _as_recorded(old, new, cond(new))._replace(accepted=accepted)
        new = diffrax_internals.with_fields(
            new,
            tprev=decision.start,
            tnext=decision.end,
            made_jump=decision.jumped,
            **{name: getattr(new, name)[0] for name in wrapped_states},
        )
        return new, index + 1, decision.went_on, tape.at[index].set(decision.pack())

    wrapped = ["solver_state", *["controller_state"] * adaptive]
    bare = diffrax_internals.with_fields(init, **{name: getattr(init, name)[0] for name in wrapped})
    last, *_ = diffrax_internals.checkpointed_loop(
        lambda carry: carry[2],
        taped_body,
        (bare, 0, cond(init), jnp.zeros((max_steps, TAPE_COLUMNS), init.tprev.dtype)),
        max_steps=max_steps,
        buffers=lambda carry: [*buffers(carry[0]), carry[3]],
        checkpoints=checkpoints,
    )
    return diffrax_internals.with_fields(
        last, **{name: (getattr(last, name), getattr(init, name)[1]) for name in wrapped}
    )


def tape_bytes(call: Call) -> int:
    """Return the bytes of one sample's tape, which has room for `max_steps`."""
    return (call.max_steps or 0) * TAPE_COLUMNS * call.t0.dtype.itemsize


def _with_own_copies(
    function: Function, values: list[bool], times: list[bool], vmaps: Vmaps, arrays: Arrays
) -> Arrays:
    """Run `function` on the batch, with differentiated inputs broadcast to every sample.

    The arrays flagged in `values` are broadcast if anything is differentiated, and those flagged in
    `times` if one of them is. Otherwise Equinox's loop would count the cotangent of a result that
    the samples share once for each sample.
    """
    moves_times = any(map(operator.and_, times, vmaps.varies))
    own = [value or (time and moves_times) for value, time in zip(values, times, strict=True)]
    own = [is_own and any(vmaps.varies) for is_own in own]
    filled = vmaps.fill(arrays, lambda x: list(itertools.compress(x, own)))
    mapped = tuple(list(map(operator.or_, level, own)) for level in vmaps.mapped)
    arrays = [filled.pop(0) if is_own else x for x, is_own in zip(arrays, own, strict=True)]
    return whole(function, Vmaps(vmaps.shape, mapped), arrays)


def _skipping_rejected(call: Call, loop: Callable[[Call], Any]) -> Any:
    """Return `loop(call)`, with rejected and idle steps kept out of its gradient."""
    with full_precision(call.solver, call.is_adaptive):
        if call.max_steps == 0 or diffrax_internals.is_unsafe_sde(call.terms):
            return loop(call)
        call = with_sound_time_derivatives(call)
        state = call.init_state
        state = diffrax_internals.with_fields(
            state, solver_state=(state.solver_state, jnp.array(False))
        )
        last, stats = loop(
            dataclasses.replace(call, solver=SkipRejectedSolver.around(call), init_state=state)
        )
    return diffrax_internals.with_fields(last, solver_state=last.solver_state[0]), stats


def _untaped(call: Call) -> dict[str, Any]:
    """Return the keywords for a loop with no tape, with the controller's state behind a barrier.

    Hiding its constants from the compiler makes both passes compute the same times.
    """
    hidden = jax.lax.optimization_barrier(call.controller_state)
    return call.keywords(
        init_state=diffrax_internals.with_fields(call.init_state, controller_state=hidden)
    )


@final
class DirectAdjoint(diffrax.DirectAdjoint):
    """Extends diffrax's `DirectAdjoint` to keep rejected and idle steps out of the gradient.

    It is the last resort, for what no other adjoint can differentiate. A step is idle for a sample
    of a batch that has finished while others have not.
    """

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        loop = super().loop
        solver = diffrax_internals.with_scan_kind(call.solver, "bounded")
        call = dataclasses.replace(call, solver=solver)
        return _skipping_rejected(call, lambda call: loop(**_untaped(call)))


class CheckpointAdjoint(diffrax.RecursiveCheckpointAdjoint):
    """A `RecursiveCheckpointAdjoint` whose recomputed steps repeat the forward pass's decisions.

    A recomputed step may round differently from the original. Here that cannot change whether the
    step is accepted, or where it ends. Rejected steps are kept out of the gradient.

    Attributes:
        checkpoints: How many states of the solve to store. More take more memory, and fewer steps
            are recomputed. None is diffrax's default, which follows from `max_steps`.
    """

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        call = dataclasses.replace(call, saveat=without_unread_outputs(call.saveat))
        sample = trace_loop(call, lambda: _skipping_rejected(call, self._one_sample))
        marked = (
            sample.among(diffrax_internals.carried_values(call.init_state)),
            sample.among(call.times),
        )
        run = functools.partial(_with_own_copies, sample.functions[0], *marked)
        return finish_loop(call, sample, run)

    def _one_sample(self, call: Call) -> Any:
        """Run diffrax's loop for one sample, with a tape if one is needed and possible."""
        if not isinstance(call.solver, SkipRejectedSolver):
            return super().loop(**call.keywords())
        if call.max_steps is None:
            # With no bound there is no tape.
            return super().loop(**_untaped(call))
        if not call.is_adaptive and (self.checkpoints or 0) >= call.max_steps:
            # Every step starts from its own checkpoint, which holds its times.
            return super().loop(**call.keywords())
        return self._taped(call)

    def _taped(self, call: Call) -> Any:
        """Run diffrax's loop with `_taped_loop` as its loop over the steps."""
        loop = functools.partial(
            _taped_loop, checkpoints=self.checkpoints, adaptive=call.is_adaptive
        )
        if not call.is_adaptive:
            return diffrax_internals.diffrax_loop(self, loop, **call.keywords())
        blank = _Decision.unpack(jnp.zeros(TAPE_COLUMNS, call.t0.dtype))
        keywords = call.keywords(
            stepsize_controller=_TapedController(call.stepsize_controller),  # pyright: ignore[reportCallIssue]
            init_state=diffrax_internals.with_fields(
                call.init_state, controller_state=(call.controller_state, blank)
            ),
        )
        last, stats = diffrax_internals.diffrax_loop(self, loop, **keywords)
        return diffrax_internals.with_fields(last, controller_state=last.controller_state[0]), stats
