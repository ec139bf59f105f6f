"""A task of one's own: a flow that puts points on the ring whose number it is given.

In this folder, run: node-train train --config-dir conf experiment=rings
"""

import jax
import numpy as np

import node_train as nt
from node_train.tasks import Task


def draw(count, rings, rng):
    labels = rng.integers(rings, size=count)
    angles, radii = rng.uniform(0, 2 * np.pi, count), rng.normal(1 + labels, 0.1)
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1), labels


def measure(flow, batch):
    return {"loss": -flow.log_prob(*batch)}


def build(*, field, integrator, batch_size, seed, rings):
    net = field(2, key=jax.random.key(seed), classes=rings)
    flow = nt.Flow(net, (2,), integrator, kinetic=0.01)

    def batches(step):
        return draw(batch_size, rings, np.random.default_rng([seed, step]))

    def present(flow, run_dir):
        for ring in range(rings):
            points = flow.sample(256, key=jax.random.key(0), condition=ring)
            print(f"Ring {ring} has a median radius of {np.median(np.hypot(*points.T)):.2f}.")

    validation = nt.Evaluation(measure, draw(512, rings, np.random.default_rng(0)))
    return Task(flow, nt.Flow.loss, batches, validation, present=present)
