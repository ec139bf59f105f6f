"""Autonomous fields with a structure that physics suggests."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import refuse_condition
from .mlp import Mlp
from .shapes import require_shape


@final
class OwnNet(eqx.Module):
    """Lets a user's network of one vector stand in for an `Mlp`."""

    net: Callable
    in_size: int = eqx.field(static=True)
    out_size: int = eqx.field(static=True)

    def __call__(self, x: Float[Array, " inputs"], args: Any = None) -> Float[Array, " outputs"]:
        refuse_condition(args, "its own network in place of net=")
        out = jnp.ravel(self.net(x))
        if out.size != self.out_size:
            raise ValueError(
                f"net must map a vector of length {self.in_size} to {self.out_size} number(s), "
                f"but gave {out.size}."
            )
        return out


def _own_or_new(
    net: Callable | None,
    sizes: tuple[int, int],
    key: PRNGKeyArray | None,
    *layers: int,
    **read: int,
) -> Mlp | OwnNet:
    if net is None and key is None:
        raise ValueError("Give key= for a new network, or your own as net=.")
    if net is None:
        return Mlp(*sizes, *layers, key=key, **read)  # pyright: ignore[reportArgumentType]
    if not callable(net) or any(read.values()):
        raise ValueError("net must be a function of one vector, so it can read no condition.")
    return OwnNet(net, *sizes)


@final
class HamiltonianField(eqx.Module):
    net: Mlp | OwnNet
    log_damping: Float[Array, " half"] | None

    def energy(self, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        require_shape(y, (self.net.in_size,))
        return self.net(y, args)[0]

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        by_position, by_momentum = jnp.split(jax.grad(self.energy)(y, args), 2)
        friction = 0 if self.log_damping is None else jnp.exp(self.log_damping) * by_momentum
        return jnp.concatenate([by_momentum, -by_position - friction])


@final
class SecondOrderField(eqx.Module):
    net: Mlp | OwnNet
    inputs: int = eqx.field(static=True, default=0)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size - self.inputs,))
        return jnp.concatenate([y[len(y) // 2 :], self.net(_with_inputs(t, y, args, self.inputs))])


@final
class AugmentedField(eqx.Module):
    net: Mlp
    extra: int = eqx.field(static=True)

    def augment(self, y: Float[Array, " size"]) -> Float[Array, " augmented"]:
        """Return the state to solve from, which is `y` followed by zeros."""
        return jnp.pad(y, (0, self.extra))

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size,))
        return self.net(y, args)


@final
class DrivenField(eqx.Module):
    net: Mlp
    inputs: int = eqx.field(static=True)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.net.in_size - self.inputs,))
        return self.net(_with_inputs(t, y, args, self.inputs))


@final
class CorrectedLinearField(eqx.Module):
    linear: eqx.nn.Linear
    net: Mlp | None
    inputs: int = eqx.field(static=True)
    # So many leading states only add up their rates: no rate depends on them.
    integrals: int = eqx.field(static=True, default=0)

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (len(self.linear.weight),))
        given = _with_inputs(t, y, args, self.inputs)
        if self.integrals:
            given = jnp.where(jnp.arange(len(given)) < self.integrals, 0, given)
        rate = _affine(self.linear, given)
        if self.net is None:
            return rate
        given = given[: self.net.in_size]
        for layer in self.net.layers[:-1]:
            given = self.net.activation(_affine(layer, given))
        return rate + _affine(self.net.layers[-1], given)


def _affine(layer: eqx.nn.Linear, x: Array) -> Array:
    """`layer(x)` without a matrix product, which XLA would not fuse with its neighbours."""
    assert layer.bias is not None
    return jnp.sum(layer.weight * x[None], axis=1) + layer.bias


def _with_inputs(t: ArrayLike, y: Array, args: Any, inputs: int) -> Float[Array, " given"]:
    if not inputs:
        refuse_condition(args, "inputs=")
        return y
    u: Any = args(t) if callable(args) else args
    if u is None or jnp.size(u) != inputs:
        raise ValueError(f"Pass {inputs} inputs as `args`: an array, or a function of t.")
    return jnp.append(y, u)


def _half(size: int) -> int:
    if size % 2:
        raise ValueError(f"The state is two halves, so its size must be even, not {size}.")
    return size // 2


def hamiltonian_field(
    size: int,
    *,
    key: PRNGKeyArray | None = None,
    net: Callable | None = None,
    width: int = 64,
    depth: int = 2,
    damped: bool = False,
    classes: int = 0,
    conditions: int = 0,
) -> HamiltonianField:
    """Build Hamilton's equations for a learned energy.

    The state is the positions followed by the momenta, and the result's `energy(y)` returns the
    energy.

    Args:
        size: The length of the state, which must be even.
        key: The random key for the initial weights.
        net: Your own network from the state to the energy, in place of a new MLP. It is trained
            with the field, and needs no `key`.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        damped: Whether to learn a friction too. The energy can then only fall, and is otherwise
            conserved.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    log_damping = jnp.full(_half(size), -3.0, dtype=float)
    energy = _own_or_new(net, (size, 1), key, width, depth, classes=classes, conditions=conditions)
    return HamiltonianField(energy, log_damping if damped else None)


def second_order_field(
    size: int,
    *,
    key: PRNGKeyArray | None = None,
    net: Callable | None = None,
    inputs: int = 0,
    width: int = 64,
    depth: int = 2,
) -> SecondOrderField:
    """Build a field with a learned acceleration, on a state of positions and then velocities.

    Args:
        size: The length of the state, which must be even.
        key: The random key for the initial weights.
        net: Your own network from the state, followed by any inputs, to the acceleration. It takes
            the place of a new MLP, is trained with the field, and needs no `key`.
        inputs: The length of the input u. The solve's `args` is u itself, or a function of t that
            returns it.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
    """
    return SecondOrderField(
        _own_or_new(net, (size + inputs, _half(size)), key, width, depth), inputs
    )


def augmented_field(
    size: int,
    *,
    key: PRNGKeyArray,
    extra: int = 2,
    width: int = 64,
    depth: int = 2,
    classes: int = 0,
    conditions: int = 0,
) -> AugmentedField:
    """Build an MLP field with extra states, so that paths of the original states may cross.

    The state has shape `(size + extra,)`. The result's `augment(y)` appends zeros to a vector of
    length `size`, to give the state to solve from.

    Args:
        size: The number of original states.
        key: The random key for the initial weights.
        extra: The number of added states.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    size += extra
    net = Mlp(size, size, width, depth, key=key, classes=classes, conditions=conditions)
    return AugmentedField(net, extra)


def driven_field(
    size: int, *, key: PRNGKeyArray, inputs: int = 0, width: int = 64, depth: int = 2
) -> DrivenField:
    """Build the field dy/dt = MLP(y, u), for a system that a measured input u drives.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        inputs: The length of the input u. The solve's `args` is u itself, or a function of t that
            returns it.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
    """
    return DrivenField(Mlp(size + inputs, size, width, depth, key=key), inputs)


def corrected_linear_field(
    size: int,
    *,
    key: PRNGKeyArray,
    inputs: int = 0,
    width: int | None = None,
    depth: int = 1,
    reads_inputs: bool = True,
) -> CorrectedLinearField:
    """Build the field dy/dt = A y + B u + c + MLP(y, u), a linear model with a learned correction.

    The network's output starts at zero, so that the field starts as its linear part.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        inputs: The length of the input u. The solve's `args` is u itself, or a function of t that
            returns it.
        width: The number of units in each hidden layer, or 0 for no network. None means 8 here, and
            lets `experiment=series` choose.
        depth: The number of hidden layers.
        reads_inputs: Whether the network reads u as well as y.
    """
    linear_key, net_key = jax.random.split(key)
    linear = _times(0.1, eqx.nn.Linear(size + inputs, size, key=linear_key))
    if width == 0:
        return CorrectedLinearField(linear, None, inputs)
    net = Mlp(size + inputs * reads_inputs, size, width or 8, depth, key=net_key)
    # With the usual small weights, every unit would be nearly linear over the data.
    ends = _times(2.0, net.layers[0]), _times(0.0, net.layers[-1])
    net = eqx.tree_at(lambda net: (net.layers[0], net.layers[-1]), net, ends)
    return CorrectedLinearField(linear, net, inputs)


def _times(factor: float, layer: eqx.nn.Linear) -> eqx.nn.Linear:
    return jax.tree.map(lambda x: factor * x, layer)
