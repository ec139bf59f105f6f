"""The exact divergence of 10,000 states, sparse against dense: python -m benchmarks.divergence."""

import statistics
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from node_train.solvers import sparse_divergence
from node_train.zoo.grid import reaction_diffusion


def dense_divergence(mode):
    """One product per state, in batches small enough for the cache: faster than a full matrix."""

    def divergence(field, t, y, args):
        linearise = jax.linearize if mode == "forward" else jax.vjp
        slope, product = linearise(lambda v: field(t, v.reshape(y.shape), args).ravel(), y.ravel())

        def diagonal_entry(i):
            return jax.tree.leaves(product(jax.nn.one_hot(i, y.size)))[0][i]

        return slope, jax.lax.map(diagonal_entry, jnp.arange(y.size), batch_size=10).sum()

    return divergence


def timed(divergence, field, y, repeats):
    run = eqx.filter_jit(divergence)
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        _, value = jax.block_until_ready(run(field, 0.0, y, None))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), float(value)


def main():
    # Weak diffusion, so that its constant diagonal does not drown the learned one.
    field = reaction_diffusion(2, key=jax.random.key(0), diffusion=0.1)
    y = jax.random.normal(jax.random.key(1), (50, 100, 2))
    print(f"device: {jax.devices()[0].device_kind}, jax {jax.__version__}, {y.size} states")
    for mode in ("forward", "reverse"):
        sparse = sparse_divergence(field, y, mode=mode)
        sparse_s, value = timed(sparse, field, y, repeats=50)
        dense_s, truth = timed(dense_divergence(mode), field, y, repeats=3)
        np.testing.assert_allclose(value, truth, rtol=1e-5)
        print(
            f"{mode}: dense {1e3 * dense_s:.0f} ms, sparse {1e3 * sparse_s:.3f} ms in "
            f"{sparse.passes} passes, {dense_s / sparse_s:.0f}x; "
            f"relative difference {abs(value / truth - 1):.1e}"
        )


if __name__ == "__main__":
    main()
