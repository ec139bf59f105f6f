"""How a network reads a condition, a class label or a vector, from the solve's `args`."""

from typing import Any, final

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, PRNGKeyArray

from ..checks import require_count


@final
class Condition(eqx.Module):
    """A layer that turns a label or a vector into a shift for each hidden unit."""

    weight: Float[Array, "units entries"]
    is_label: bool = eqx.field(static=True)

    def __call__(self, args: Any) -> Float[Array, " units"]:
        entries = self.weight.shape[1]
        given: Any = jnp.asarray(args) if eqx.is_array_like(args) else None
        if not self.is_label:
            if given is None or given.size != entries:
                raise ValueError(f"Pass this model's condition as `args`: {entries} numbers.")
            return self.weight @ given.ravel().astype(self.weight.dtype)
        is_whole = given is not None and not given.shape and given.dtype.kind in "iu"
        if not (is_whole and (isinstance(args, jax.core.Tracer) or 0 <= int(args) < entries)):
            raise ValueError(
                f"Pass this model's class as `args`: one whole number from 0 to {entries - 1}."
            )
        is_chosen = jnp.arange(entries) == given
        # A traced label cannot be refused, so one that is out of range fails the solve.
        return jnp.where(
            is_chosen.any(), self.weight @ is_chosen.astype(self.weight.dtype), jnp.nan
        )


def condition_for(units: int, classes: int, conditions: int, key: PRNGKeyArray) -> Condition | None:
    require_count("classes", classes, least=0)
    require_count("conditions", conditions, least=0)
    if classes and conditions:
        raise ValueError(
            "Give classes= or conditions=. For both, put a one-hot label in the vector."
        )
    if not (entries := classes or conditions):
        return None
    weight = jr.normal(jr.fold_in(key, entries), (units, entries))
    return Condition(0.5 * weight / max(conditions, 1) ** 0.5, bool(classes))


def conditioned(x: Float[Array, "units *space"], condition: Condition | None, args: Any) -> Array:
    """Return a layer's output `x`, shifted by the condition in `args`."""
    if condition is not None:
        return x + jnp.expand_dims(condition(args), range(1, x.ndim))
    refuse_condition(args, "classes= or conditions=")
    return x


def refuse_condition(args: Any, remedy: str) -> None:
    """Raise if `args` is an array of numbers, since this model would ignore it.

    Anything else is taken to be meant for other parts of the solve.
    """
    if eqx.is_array_like(args) and jnp.size(args):
        raise ValueError(
            f"This model was given a condition as `args`, but reads none. Build it with {remedy}, "
            "or call it without `args`."
        )
