"""What all potentials share: the field is the gradient of a scalar."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class AbstractPotential(eqx.Module):
    """A field that is the gradient of a scalar potential: dy/dt = +grad V(t, y).

    The state moves towards higher V, so define V as minus an energy that should fall. Subclass this
    and define `value(t, y)`, or `value(t, y, args)` to read the solve's `args`. Keep it smooth,
    because training takes its second derivatives.
    """

    @abc.abstractmethod
    def value(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, ""]:
        """Return the potential V, a scalar.

        Args:
            t: The time.
            y: The state.
        """

    def time_derivative(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, ""]:
        """Return the partial derivative of the potential in time.

        Args:
            t: The time.
            y: The state.
            args: The condition, if the model reads one.
        """
        t, value = jnp.asarray(t, y.dtype), self._value_given(args)
        return jax.jvp(lambda t: value(t, y), (t,), (jnp.ones_like(t),))[1]

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        return jax.grad(self._value_given(args), argnums=1)(t, y)

    def _value_given(self, args: Any) -> Callable[..., Float[Array, ""]]:
        value: Any = self.value
        named = inspect.signature(value).parameters.get("args")
        takes_args = named is not None and named.kind != named.VAR_POSITIONAL
        return functools.partial(value, args=args) if takes_args else value
