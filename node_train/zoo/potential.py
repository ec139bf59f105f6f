"""What all potentials share: the field is the gradient of a scalar."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


class AbstractPotential(eqx.Module):
    """Subclass this and define `value`. Keep it smooth: training takes its second derivatives."""

    @abc.abstractmethod
    def value(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, ""]: ...

    def time_derivative(self, t: ArrayLike, y: Float[Array, "*state"]) -> Float[Array, ""]:
        t = jnp.asarray(t, y.dtype)
        return jax.jvp(lambda t: self.value(t, y), (t,), (jnp.ones_like(t),))[1]

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        return jax.grad(self.value, argnums=1)(t, y)
