"""A neural stochastic differential equation with diagonal noise."""

from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import lineax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..solve import solve
from .mlp import Mlp
from .shapes import require_shape


@final
class NeuralSde(eqx.Module):
    """The model that `neural_sde` builds. Called as a field, it returns the drift f."""

    drift_net: Mlp
    noise_net: Mlp

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.drift_net.in_size,))
        return self.drift_net(y, args)

    def diffusion(self, y: Float[Array, " size"], args: Any = None) -> Float[Array, " size"]:
        """Return the diagonal of the diffusion g, which is positive.

        Args:
            y: The state.
            args: The condition, if the model reads one.
        """
        return jax.nn.softplus(self.noise_net(y, args))

    def _noise(self, t: ArrayLike, y: Array, args: Any) -> lineax.DiagonalLinearOperator:
        return lineax.DiagonalLinearOperator(self.diffusion(y, args))

    def sample(
        self,
        y0: Float[ArrayLike, " size"],
        ts: Any,
        *,
        dt: float,
        key: PRNGKeyArray,
        **options: Any,
    ) -> diffrax.Solution:
        """Draw one path, by default with the Euler-Maruyama method.

        Args:
            y0: The state at `ts[0]`.
            ts: The increasing times at which to save the path.
            dt: The step size.
            key: The random key of the Brownian motion.
            options: More arguments for `nt.solve`, such as `solver` or `adjoint`.
        """
        y0 = jnp.asarray(y0)
        shape = jax.ShapeDtypeStruct(y0.shape, y0.dtype)
        # A tree gives the same noise when a step is recomputed.
        motion = diffrax.VirtualBrownianTree(ts[0], ts[-1], tol=dt / 2, shape=shape, key=key)
        terms = diffrax.MultiTerm(diffrax.ODETerm(self), diffrax.ControlTerm(self._noise, motion))
        options.setdefault("solver", diffrax.Euler())
        return solve(terms, y0, ts, dt=dt, **options)


def neural_sde(
    size: int,
    *,
    key: PRNGKeyArray,
    width: int = 32,
    depth: int = 1,
    classes: int = 0,
    conditions: int = 0,
) -> NeuralSde:
    """Build the Itô SDE dy = f(y) dt + g(y) dW, with diagonal noise and MLPs for f and g.

    Args:
        size: The length of the state vector.
        key: The random key for the initial weights.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    return NeuralSde(
        *(
            Mlp(size, size, width, depth, key=k, classes=classes, conditions=conditions)
            for k in jr.split(key)
        )
    )
