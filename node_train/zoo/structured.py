"""Autonomous fields with a structure that physics suggests."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .mlp import Mlp
from .shapes import require_shape


@final
class HamiltonianField(eqx.Module):
    net: Mlp
    log_damping: Float[Array, " half"] | None

    def energy(self, y: Float[Array, "*state"]) -> Float[Array, ""]:
        require_shape(y, (self.net.in_size,))
        return self.net(y)[0]

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        by_position, by_momentum = jnp.split(jax.grad(self.energy)(y), 2)
        friction = 0 if self.log_damping is None else jnp.exp(self.log_damping) * by_momentum
        return jnp.concatenate([by_momentum, -by_position - friction])


@final
class SecondOrderField(eqx.Module):
    net: Mlp

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size,))
        return jnp.concatenate([y[len(y) // 2 :], self.net(y)])


@final
class AugmentedField(eqx.Module):
    net: Mlp
    extra: int = eqx.field(static=True)

    def augment(self, y: Float[Array, " size"]) -> Float[Array, " augmented"]:
        """The state to solve from: `y`, followed by zeros."""
        return jnp.pad(y, (0, self.extra))

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size,))
        return self.net(y)


@final
class DrivenField(eqx.Module):
    net: Mlp
    inputs: int = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size - self.inputs,))
        if not self.inputs:
            return self.net(y)
        u: Any = args(t) if callable(args) else args
        if u is None or jnp.size(u) != self.inputs:
            raise ValueError(f"Pass {self.inputs} inputs as `args`: an array, or a function of t.")
        return self.net(jnp.append(y, u))


def _half(size: int) -> int:
    if size % 2:
        raise ValueError(f"The state is two halves, so its size must be even, not {size}.")
    return size // 2


def hamiltonian_field(
    size: int, *, key: PRNGKeyArray, width: int = 64, depth: int = 2, damped: bool = False
) -> HamiltonianField:
    """Hamilton's equations for a learned `energy` of (positions, momenta).

    The energy is conserved or, if `damped`, can only fall.
    """
    log_damping = jnp.full(_half(size), -3.0, dtype=float)
    return HamiltonianField(Mlp(size, 1, width, depth, key=key), log_damping if damped else None)


def second_order_field(
    size: int, *, key: PRNGKeyArray, width: int = 64, depth: int = 2
) -> SecondOrderField:
    """A learned acceleration, for a state of (positions, velocities)."""
    return SecondOrderField(Mlp(size, _half(size), width, depth, key=key))


def augmented_field(
    size: int, *, key: PRNGKeyArray, extra: int = 2, width: int = 64, depth: int = 2
) -> AugmentedField:
    """A field on `size + extra` states, in which paths of the first `size` may cross."""
    return AugmentedField(Mlp(size + extra, size + extra, width, depth, key=key), extra)


def driven_field(
    size: int, *, key: PRNGKeyArray, inputs: int = 0, width: int = 64, depth: int = 2
) -> DrivenField:
    """dy/dt = MLP(y, u), where `args` is u(t): its value, or a function of t."""
    return DrivenField(Mlp(size + inputs, size, width, depth, key=key), inputs)
