"""A neural SDE learns an Ornstein-Uhlenbeck process. Run: python examples/neural_sde.py

The data follow dy = -RATE y dt + NOISE dW. The loss is the energy score of Gneiting and Raftery
(2007), E|X - y| - E|X - X'| / 2, which is least when the model's samples X and X' have the law of
the observation y. The result is the variance that the learned process settles to.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import node_train as nt

RATE, NOISE, LAG, DT = 1.0, 1.0, 0.5, 0.025
VARIANCE = NOISE**2 / (2 * RATE)


def transitions(step):
    """Pairs of states LAG apart, drawn exactly from the stationary process."""
    rng, decay = np.random.default_rng(step), np.exp(-RATE * LAG)
    before = rng.normal(0, np.sqrt(VARIANCE), (256, 1))
    return before, rng.normal(decay * before, np.sqrt(VARIANCE * (1 - decay**2)))


def loss(model, batch, *, adjoint, key):
    before, after = batch

    def path(y0, key):
        return model.sample(y0, [0.0, LAG], dt=DT, key=key, adjoint=adjoint, throw=False)

    twice = jax.vmap(path, (None, 0))
    solutions = jax.vmap(twice)(before, jax.random.split(key, (len(before), 2)))
    ends = solutions.ys[:, :, -1, 0]
    score = jnp.abs(ends - after).mean(1) - 0.5 * jnp.abs(ends[:, 0] - ends[:, 1])
    return score, solutions


@eqx.filter_jit
def stationary_variance(model):
    ts = np.arange(0.0, 21.0)
    paths = jax.vmap(lambda key: model.sample(jnp.zeros(1), ts, dt=DT, key=key).ys)
    # The first few time constants still remember the start.
    return paths(jax.random.split(jax.random.key(1), 512))[:, 5:].var()


def main(steps=600, run_dir=None):
    model = nt.zoo.neural_sde(1, key=jax.random.key(0), width=16)
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    model = nt.fit(model, loss, optimizer, transitions, steps=steps, run_dir=run_dir).model
    return {"variance": float(stationary_variance(model)), "true_variance": VARIANCE}


if __name__ == "__main__":
    print(main())
