"""The potential of OT-Flow (Onken, Fung, Li and Ruthotto 2021), whose trace has a closed form."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .conditions import Condition, condition_for, conditioned
from .potential import AbstractPotential
from .shapes import require_layers, require_shape

_MOST_RANK = 10


@final
class OtPotential(AbstractPotential):
    """w . N(s) + |A s|^2 / 2 + b . s, where s = (y, t) and N is a residual network."""

    opening: eqx.nn.Linear
    residuals: tuple[eqx.nn.Linear, ...]
    readout: Float[Array, " width"]
    quadratic: Float[Array, "rank inputs"]
    linear: Float[Array, " inputs"]
    condition: Condition | None

    def _forward(self, t: ArrayLike, y: Array, args: Any) -> tuple[Array, Array, list[Array]]:
        """Return s, N(s), and the input of each activation, whose derivative is tanh."""
        require_shape(y, (len(self.linear) - 1,))
        s = jnp.append(y, jnp.asarray(t, y.dtype))
        sums = [conditioned(self.opening(s), self.condition, args)]
        hidden = jnp.logaddexp(sums[0], -sums[0])
        for layer in self.residuals:
            sums.append(layer(hidden))
            hidden += jnp.logaddexp(sums[-1], -sums[-1]) / len(self.residuals)
        return s, hidden, sums

    def value(self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None) -> Float[Array, ""]:
        s, hidden, _ = self._forward(t, y, args)
        return self.readout @ hidden + jnp.sum((self.quadratic @ s) ** 2) / 2 + self.linear @ s

    def with_trace(
        self, t: ArrayLike, y: Float[Array, " size"], args: Any = None
    ) -> tuple[Float[Array, " size"], Float[Array, ""]]:
        """Return the field and the exact trace of its Jacobian, without differentiating."""
        s, _, sums = self._forward(t, y, args)
        first, *slopes = map(jnp.tanh, sums)
        step = 1 / max(len(slopes), 1)
        # The derivative of w . N in each layer's output, from the first layer's on.
        bars = [self.readout]
        for layer, slope in zip(self.residuals[::-1], slopes[::-1], strict=True):
            bars.insert(0, bars[0] + step * (slope * bars[0]) @ layer.weight)
        gradient = (first * bars[0]) @ self.opening.weight + self.linear
        gradient += (self.quadratic @ s) @ self.quadratic

        jacobian = self.opening.weight[:, :-1]
        trace = ((1 - first**2) * bars[0]) @ jnp.sum(jacobian**2, 1)
        jacobian = first[:, None] * jacobian
        for layer, slope, bar in zip(self.residuals, slopes, bars[1:], strict=True):
            inner = layer.weight @ jacobian
            trace += step * ((1 - slope**2) * bar) @ jnp.sum(inner**2, 1)
            jacobian += step * slope[:, None] * inner
        return gradient[:-1], trace + jnp.sum(self.quadratic[:, :-1] ** 2)


def ot_potential(
    size: int,
    *,
    key: PRNGKeyArray,
    width: int = 64,
    depth: int = 1,
    classes: int = 0,
    conditions: int = 0,
) -> OtPotential:
    """Build OT-Flow's potential V (Onken et al. 2021), whose field is dy/dt = +grad V(t, y).

    V is a residual network plus a quadratic term of rank up to 10. The paper's field is minus the
    gradient, so its potential is -V. The result is an `AbstractPotential`, and its `with_trace(t,
    y, args)` returns the field and the exact trace of its Jacobian in one pass, which makes it a
    cheap field for `nt.Flow`.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        width: The number of units in each hidden layer.
        depth: The number of residual layers.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    require_layers(width, depth)
    keys = jr.split(key, depth + 3)
    return OtPotential(
        opening=eqx.nn.Linear(size + 1, width, key=keys[0]),
        residuals=tuple(eqx.nn.Linear(width, width, key=k) for k in keys[3:]),
        readout=jr.normal(keys[1], (width,)) / width**0.5,
        quadratic=0.3 * jr.normal(keys[2], (min(_MOST_RANK, size + 1), size + 1)) / size**0.5,
        linear=jnp.zeros(size + 1),
        condition=condition_for(width, classes, conditions, key),
    )
