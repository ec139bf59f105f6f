"""The gradient of an MLP field on fixed steps, against a hand-written scan that stores all."""

import functools
import os
import tempfile

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

import node_train as nt

from .measure import compiled, print_table, relative_error, side_by_side, step_alone

# The batch, the state, the width and the steps.
SIZES = [
    (1, 8, 256, 200),
    (8, 8, 256, 200),
    (1, 64, 512, 100),
    (8, 64, 512, 100),
    (32, 32, 256, 100),
    (32, 8, 64, 200),
    (256, 32, 256, 40),
]


def solved(steps, mlp, y0):
    term = diffrax.ODETerm(lambda t, y, _: mlp(y))
    return diffrax.diffeqsolve(term, diffrax.Midpoint(), 0, 1, 1 / steps, y0).ys[0]


def scanned(steps, mlp, y0):
    def midpoint(y, _):
        return y + mlp(y + mlp(y) / (2 * steps)) / steps, None

    return jax.lax.scan(midpoint, y0, length=steps)[0]


def gradient_of(end):
    return eqx.filter_grad(lambda mlp, batch: jnp.mean(jax.vmap(end, (None, 0))(mlp, batch) ** 2))


def problem(samples, state, width):
    mlp = eqx.nn.MLP(state, state, width, 2, activation=jnp.tanh, key=jax.random.key(0))
    return mlp, jax.random.normal(jax.random.key(1), (samples, state))


def row(sizes):
    args, steps = problem(*sizes[:3]), sizes[3]
    step, by_hand = (gradient_of(functools.partial(end, steps)) for end in (solved, scanned))
    plan = nt.plan(step, *args, budget="1GiB", progress=False)
    calls = {
        "ours": functools.partial(step_alone, plan, *args),
        "scan": compiled(by_hand, *args)[0],
    }
    ours_s, scan_s = side_by_side(calls, seconds=4).values()
    error = relative_error(*(call() for call in calls.values()))
    times = (f"{1e3 * s:.3g}" for s in (ours_s, scan_s))
    return [*sizes, *times, f"{scan_s / ours_s:.2f}", f"{error:.0e}", plan.candidate]


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        header = ["Batch", "State", "Width", "Steps", "ms", "Scan, ms", "Times faster", "Error"]
        print_table([*header, "Plan"], map(row, SIZES))
