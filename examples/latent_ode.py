"""A latent ODE on noisy, irregularly sampled oscillations. Run: python examples/latent_ode.py

It maximises the evidence lower bound, E[log p(y | z)] - KL(q(z0 | y) || p(z0)), of Rubanova, Chen
and Duvenaud (2019). It is scored on new series, at times that the encoder does not see.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import node_train as nt

NOISE, TIMES = 0.1, 24
SOLVE = {"rtol": 1e-3, "atol": 1e-3, "max_steps": 64, "throw": False}


def oscillations(count, seed):
    rng = np.random.default_rng(seed)
    ts = np.sort(rng.uniform(0, 5, (count, TIMES)))
    amplitude, phase = rng.uniform(0.5, 1.5, (count, 1)), rng.uniform(0, 2 * np.pi, (count, 1))
    ys = amplitude * np.exp(-0.1 * ts) * np.sin(1.5 * ts + phase)
    return ts, rng.normal(ys, NOISE)[..., None]


def loss(model, batch, *, adjoint, key):
    def one(ts, ys, key):
        # The encoder sees a random half, so that the rest has to be predicted.
        gaps_key, state_key = jax.random.split(key)
        mean, std = model.encode(
            ts, jnp.where(jax.random.bernoulli(gaps_key, shape=ys.shape), ys, jnp.nan)
        )
        z0 = mean + std * jax.random.normal(state_key, mean.shape)
        decoded, solution = model.decode(z0, ts, adjoint=adjoint, **SOLVE)
        reconstruction = -jax.scipy.stats.norm.logpdf(ys, decoded, NOISE).sum()
        return reconstruction, model.kl(mean, std), solution

    reconstruction, kl, solutions = jax.vmap(one)(*batch, jax.random.split(key, len(batch[0])))
    return nt.Output(reconstruction + kl, solutions, {"reconstruction": reconstruction, "kl": kl})


def measure(model, batch):
    def one(ts, ys):
        mean, _ = model.encode(ts, ys.at[1::2].set(jnp.nan))
        decoded = model.decode(mean, ts, **SOLVE)[0]
        # The baseline predicts the mean of the values that the encoder saw.
        errors = {"mse": decoded[1::2] - ys[1::2], "mse_of_mean": ys[::2].mean() - ys[1::2]}
        return {name: jnp.mean(error**2) for name, error in errors.items()}

    return jax.vmap(one)(*batch)


def main(steps=1000, run_dir=None):
    return nt.fit(
        nt.zoo.latent_ode(1, key=jax.random.key(0)),
        loss,
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, steps))
        ),
        lambda step: oscillations(32, seed=step),
        steps=steps,
        run_dir=run_dir,
        test=nt.Evaluation(measure, oscillations(256, seed=0)),
    ).summary["metrics"]


if __name__ == "__main__":
    print(main())
