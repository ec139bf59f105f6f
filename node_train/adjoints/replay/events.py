"""Checks an event's conditions after a step, by diffrax's rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from ..call import Call
from ..closure import strong


class Check(NamedTuple):
    """The value of each event condition, and a mask that holds only the first that is met."""

    values: list[Array]
    mask: list[Bool[Array, "*grids"]]

    @property
    def happened(self) -> Bool[Array, "*grids"]:
        return jnp.stack(self.mask).any(axis=0)


def first_check(call: Call) -> Check:
    return strong(Check(*map(jax.tree.leaves, call.first_event_check)))


def _has_happened(old: Array, new: Array, upwards: bool | None) -> Bool[Array, ""]:
    """Return whether a condition is true, or has crossed zero in the wanted direction."""
    if new.dtype == bool:
        return new
    if upwards is None:
        return jnp.sign(old) != jnp.sign(new)
    return (old <= 0) & (new > 0) if upwards else (old > 0) & (new <= 0)


def check(call: Call, t: Array, y: PyTree, old_values: list[Array]) -> Check:
    """Evaluate the event's conditions at `(t, y)`, and compare them with `old_values`."""
    assert call.event is not None
    names = ("terms", "solver", "t0", "t1", "dt0", "saveat", "stepsize_controller", "max_steps")
    context = {name: getattr(call, name) for name in names}
    conditions, structure = jax.tree.flatten(call.event.cond_fn, is_leaf=callable)
    directions = structure.flatten_up_to(call.event.direction)
    values = strong([condition(t, y, call.args, **context) for condition in conditions])
    mask = []
    earlier = jnp.array(False)
    for old, new, upwards in zip(old_values, values, directions, strict=True):
        mask.append(_has_happened(old, new, upwards) & ~earlier)
        earlier |= mask[-1]
    return Check(values, mask)
