"""A latent ODE, for irregular series (Rubanova, Chen and Duvenaud 2019)."""

from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..solve import solve
from .mlp import Mlp
from .shapes import require_shape


@final
class LatentOde(eqx.Module):
    """The model that `latent_ode` builds. Called as a field, it returns dz/dt."""

    recogniser: eqx.nn.GRUCell
    posterior: eqx.nn.Linear
    dynamics: Mlp
    readout: eqx.nn.Linear

    def __call__(
        self, t: ArrayLike, z: Float[Array, "*state"], args: Any = None
    ) -> Float[Array, "*state"]:
        require_shape(z, (self.dynamics.in_size,))
        return self.dynamics(z, args)

    def encode(
        self, ts: Float[ArrayLike, " times"], ys: Float[ArrayLike, "times size"]
    ) -> tuple[Float[Array, " latent"], Float[Array, " latent"]]:
        """Return the mean and the standard deviation of the latent state at `ts[0]`.

        Args:
            ts: The times of the observations.
            ys: A row of observations for each time. NaN marks a gap.
        """
        ts, ys = jnp.asarray(ts), jnp.asarray(ys)
        require_shape(ys, ("times", self.readout.weight.shape[0]))
        seen = ~jnp.isnan(ys)
        rows = jnp.column_stack([ts - ts[0], jnp.where(seen, ys, 0), seen.astype(ys.dtype)])

        def read(hidden: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            values, has_any = row
            return jnp.where(has_any, self.recogniser(values, hidden), hidden), None

        # Backwards, so that the last thing read is the nearest to the state that is wanted.
        start = jnp.zeros(self.recogniser.hidden_size, rows.dtype)
        hidden, _ = jax.lax.scan(read, start, (rows, seen.any(axis=1)), reverse=True)
        mean, raw_std = jnp.split(self.posterior(hidden), 2)
        return mean, jax.nn.softplus(raw_std) + 1e-4

    def decode(
        self, z0: Float[Array, " latent"], ts: Float[ArrayLike, " times"], **options: Any
    ) -> tuple[Float[Array, "times size"], diffrax.Solution]:
        """Return the observations that a latent state predicts, and the solution behind them.

        Args:
            z0: The latent state at `ts[0]`.
            ts: The times at which to predict.
            options: More arguments for `nt.solve`, such as `solver` or `adjoint`.
        """
        solution: Any = solve(self, z0, ts, **options)
        return jax.vmap(self.readout)(solution.ys), solution

    @staticmethod
    def kl(mean: Float[Array, " latent"], std: Float[Array, " latent"]) -> Float[Array, ""]:
        """Return a posterior's Kullback-Leibler divergence from the standard normal prior.

        Args:
            mean: The posterior's mean, from `encode`.
            std: The posterior's standard deviation, from `encode`.
        """
        return jnp.sum(0.5 * (mean**2 + std**2 - 1) - jnp.log(std))


def latent_ode(
    size: int,
    *,
    key: PRNGKeyArray,
    latent: int = 4,
    width: int = 32,
    depth: int = 1,
    classes: int = 0,
    conditions: int = 0,
) -> LatentOde:
    """Build a latent ODE for irregular series (Rubanova, Chen and Duvenaud 2019).

    A GRU encodes a series into a distribution of latent states, dz/dt = MLP(z) carries one forward,
    and a linear layer reads the observations from it.

    Args:
        size: The number of channels in a series.
        key: The random key for the initial weights.
        latent: The length of the latent state.
        width: The number of units in the GRU and in each hidden layer.
        depth: The number of hidden layers.
        classes: If above zero, the model reads a label from 0 to `classes - 1` from the solve's
            `args`.
        conditions: If above zero, the model reads a vector of this length from the solve's `args`.
            Give this or `classes`, not both.
    """
    keys = jr.split(key, 4)
    dynamics = Mlp(
        latent, latent, width, depth, key=keys[0], classes=classes, conditions=conditions
    )
    return LatentOde(
        recogniser=eqx.nn.GRUCell(1 + 2 * size, width, key=keys[1]),
        posterior=eqx.nn.Linear(width, 2 * latent, key=keys[2]),
        dynamics=dynamics,
        readout=eqx.nn.Linear(latent, size, key=keys[3]),
    )
