"""Integrates the density of trained 2-D flows: python -m benchmarks.density RUN_DIR..."""

import sys

import jax
import numpy as np

import node_train as nt

if __name__ == "__main__":
    axis, spacing = np.linspace(-6, 6, 121, dtype=np.float32, retstep=True)
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    for run_dir in sys.argv[1:]:
        flow = nt.load(run_dir)
        log_prob = jax.lax.map(lambda x, flow=flow: flow.log_prob(x), points, batch_size=121)
        print(f"{run_dir}: {np.exp(log_prob).sum() * spacing**2:.4f}")
