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
    """dy = f(y) dt + g(y) dW, in Itô's sense. Called as a field, it gives the drift f."""

    drift_net: Mlp
    noise_net: Mlp

    def __call__(
        self, t: ArrayLike, y: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(y, (self.drift_net.in_size,))
        return self.drift_net(y, args)

    def diffusion(self, y: Float[Array, " size"], args: Any = None) -> Float[Array, " size"]:
        """g, which is positive."""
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
        """One path at the increasing times `ts`, by Euler-Maruyama. `options` are `nt.solve`'s."""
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
    """Drift and diffusion are each a perceptron of the state."""
    return NeuralSde(
        *(
            Mlp(size, size, width, depth, key=k, classes=classes, conditions=conditions)
            for k in jr.split(key)
        )
    )
