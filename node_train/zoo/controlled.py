"""A neural controlled differential equation (Kidger, Morrill, Foster and Lyons 2020)."""

from typing import Any, final

import diffrax
import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..solve import solve
from .mlp import Mlp
from .shapes import require_shape


@final
class NeuralCde(eqx.Module):
    """The model that `neural_cde` builds.

    Called as a field, with the path X as `args`, it returns F(z) dX/dt.
    """

    initial: eqx.nn.Linear
    net: Mlp
    readout: eqx.nn.Linear

    def __call__(
        self, t: ArrayLike, z: Float[Array, "*state"], path: diffrax.AbstractPath
    ) -> Float[Array, "*state"]:
        return self.matrix(z) @ path.derivative(t)  # pyright: ignore[reportArgumentType]

    def matrix(self, z: Float[Array, "*state"]) -> Float[Array, "hidden columns"]:
        """Return F(z), whose first column multiplies the increment of time.

        Args:
            z: The hidden state.
        """
        require_shape(z, (self.net.in_size,))
        # Bounded, so that a long series cannot make the state grow exponentially.
        return jnp.tanh(self.net(z)).reshape(len(z), -1)

    def solve(
        self, ts: Float[ArrayLike, " times"], xs: Float[ArrayLike, "times size"], **options: Any
    ) -> tuple[Float[Array, " outputs"], diffrax.Solution]:
        """Return the readout at the end of a series, and the solution behind it.

        Args:
            ts: The times of the observations, which must increase strictly.
            xs: A row of observations for each time. NaN marks a gap.
            options: More arguments for `nt.solve`, such as `solver` or `adjoint`.
        """
        ts, xs = jnp.asarray(ts), jnp.asarray(xs)
        require_shape(xs, ("times", self.initial.weight.shape[1]))
        # With time as a channel, the model can tell how fast the path was travelled.
        points = jnp.column_stack([ts - ts[0], xs])
        # A gap in the first row has nothing before it to be filled from.
        points = points.at[0].set(jnp.nan_to_num(points[0]))
        coefficients = diffrax.backward_hermite_coefficients(
            ts, points, fill_forward_nans_at_end=True
        )
        path = diffrax.CubicInterpolation(ts, coefficients)
        z0, end = self.initial(points[0, 1:]), diffrax.SaveAt(t1=True)
        solution: Any = solve(self, z0, ts, args=path, saveat=end, **options)
        return self.readout(solution.ys[0]), solution


def neural_cde(
    size: int,
    *,
    key: PRNGKeyArray,
    outputs: int = 1,
    hidden: int = 8,
    width: int = 32,
    depth: int = 1,
) -> NeuralCde:
    """Build a neural controlled differential equation (Kidger et al. 2020).

    A cubic spline X through a series drives a hidden state by dz = F(z) dX, and a linear layer
    reads the result from its last value.

    Args:
        size: The number of channels in a series.
        key: The random key for the initial weights.
        outputs: The length of the result, such as the number of classes.
        hidden: The length of the hidden state z.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
    """
    keys = jr.split(key, 3)
    return NeuralCde(
        initial=eqx.nn.Linear(size, hidden, key=keys[0]),
        net=Mlp(hidden, hidden * (1 + size), width, depth, key=keys[1]),
        readout=eqx.nn.Linear(hidden, outputs, key=keys[2]),
    )
