"""A neural CDE tells which way a spiral turns. Run: python examples/neural_cde.py

The state follows dz = F(z) dX, where X is a spline through the observations (Kidger, Morrill,
Foster and Lyons 2020). Each spiral has its own times, phase and speed, and a fifth of its values
are missing, so no single point gives the answer.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import node_train as nt

TIMES = 20
SOLVE = {"rtol": 1e-2, "atol": 1e-2, "max_steps": 128, "throw": False}


def spirals(count, seed):
    rng = np.random.default_rng(seed)
    ts = np.cumsum(rng.uniform(0.02, 0.3, (count, TIMES)), axis=1)
    is_clockwise = rng.integers(2, size=count)
    speed = rng.uniform(1, 2, count) * np.where(is_clockwise, -1, 1)
    angle = speed[:, None] * ts + rng.uniform(0, 2 * np.pi, (count, 1))
    xs = np.exp(-0.2 * ts)[..., None] * np.stack([np.cos(angle), np.sin(angle)], axis=-1)
    xs = rng.normal(xs, 0.05)
    xs[:, 1:][rng.random(xs[:, 1:].shape) < 0.2] = np.nan
    return ts, xs, is_clockwise


def logits_of(model, ts, xs, adjoint=None):
    return jax.vmap(lambda ts, xs: model.solve(ts, xs, adjoint=adjoint, **SOLVE))(ts, xs)


def loss(model, batch, *, adjoint):
    ts, xs, labels = batch
    logits, solutions = logits_of(model, ts, xs, adjoint)
    value = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return nt.Output(value, solutions, {"accuracy": logits.argmax(1) == labels})


def measure(model, batch):
    ts, xs, labels = batch
    logits = logits_of(model, ts, xs)[0]
    return {"accuracy": (logits.argmax(1) == labels) & jnp.isfinite(logits).all(1)}


def main(steps=300, run_dir=None):
    return nt.fit(
        nt.zoo.neural_cde(2, key=jax.random.key(0), outputs=2),
        loss,
        optax.adam(1e-2),
        lambda step: spirals(32, seed=step),
        steps=steps,
        run_dir=run_dir,
        test=nt.Evaluation(measure, spirals(1000, seed=0)),
    ).summary["metrics"]


if __name__ == "__main__":
    print(main())
