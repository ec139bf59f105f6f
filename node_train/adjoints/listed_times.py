"""Gives the right derivative to the steps of a controller that has `jump_ts` or `step_ts`.

diffrax makes each step a constant multiple of the last, and differentiates that product. After a
step that a listed time has cut to almost nothing, the multiples are huge, and so is the derivative.
Here a step's length is a constant, unless the step ends at a listed time and so moves with it.
"""

import dataclasses
from typing import Any, final

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..backend import diffrax_internals
from .call import Call
from .trees import tangent


def _listed_ends(controller: Any) -> list[tuple[Array, Array]]:
    """Return each `step_ts` and `jump_ts`, paired with the times at which steps to them end."""
    if not isinstance(controller, diffrax.ClipStepSizeController):
        return []
    steps, jumps = controller.step_ts, controller.jump_ts
    found = [] if steps is None else [(steps, steps)]
    found += [] if jumps is None else [(jumps, diffrax_internals.just_before(jumps))]
    return [*_listed_ends(controller.controller), *found]


def _at_listed_time(
    controller: Any, end: Float[Array, ""], otherwise: Float[Array, ""]
) -> Float[Array, ""]:
    """Return `end`, with the derivative of the listed time that it is at, or of `otherwise`."""
    moves = tangent(otherwise)
    for times, ends in _listed_ends(controller):
        if times.size:
            is_there = ends.astype(end.dtype) == end
            time = jnp.where(is_there.any(), times[is_there.argmax()], 0).astype(end.dtype)
            moves = jnp.where(is_there.any(), tangent(time), moves)
    return jax.lax.stop_gradient(end) + moves


class AbstractWrappedController(diffrax.AbstractAdaptiveStepSizeController):
    """Passes everything but `adapt_step_size` on to the controller that it wraps."""

    controller: Any

    rtol = property(lambda self: self.controller.rtol)  # pyright: ignore
    atol = property(lambda self: self.controller.atol)  # pyright: ignore
    norm = property(lambda self: self.controller.norm)  # pyright: ignore

    def wrap(self, direction: Any) -> Any:
        return type(self)(self.controller.wrap(direction))  # pyright: ignore[reportCallIssue]

    def init(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self.controller.init(*args)


@final
class _ConstantLengths(AbstractWrappedController):
    """Gives a step's length no derivative, unless the step ends at a listed time."""

    def adapt_step_size(self, *args: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        accepted, start, end, *rest = self.controller.adapt_step_size(*args)
        return accepted, start, _at_listed_time(self.controller, end, start), *rest


def with_sound_time_derivatives(call: Call) -> Call:
    """Return `call`, with its controller in `_ConstantLengths` if it has listed times."""
    controller = call.stepsize_controller
    if not _listed_ends(controller):
        return call
    first_end = _at_listed_time(controller, call.first_end, call.first_end)
    return dataclasses.replace(
        call,
        stepsize_controller=_ConstantLengths(controller),  # pyright: ignore[reportCallIssue]
        init_state=diffrax_internals.with_fields(call.init_state, tnext=first_end),
    )
