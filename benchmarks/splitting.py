"""What solving in parts does for an MLP field on 8,192 samples, under a loss that couples them.

Each tight plan's real peak is taken in a process of its own, and all are timed in turns. Linux CPU.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

import node_train as nt
from node_train.strategies.allowed import pinned_from_json

from .measure import MIB, peak_growth_bytes, print_table, relative_error, side_by_side, step_alone

SAMPLES, STEPS = 8192, 8
# The smallest that leave the batch whole. An adjoint is used as it is.
WHOLE = [nt.adjoints.ReplayAdjoint("stages", 1, 1, 1), nt.adjoints.CheckpointAdjoint(1)]


def problem():
    field = nt.zoo.mlp_field(2, key=jax.random.key(0), width=256)
    return field, jax.random.normal(jax.random.key(1), (SAMPLES, 2))


def gradient(field, y0, *, adjoint):
    def loss(field):
        """Matches the batch's covariance and its quantiles, so no sample has a loss of its own."""
        options = {"dt": 1 / STEPS, "solver": diffrax.Midpoint(), "batched": True, "throw": False}
        ends = nt.solve(field, y0, [0, 1], adjoint=adjoint, **options).ys[:, -1]
        quantiles = jnp.sort(ends[:, 0]) - jnp.linspace(-1, 1, SAMPLES)
        return jnp.sum((jnp.cov(ends.T) - jnp.eye(2) / 3) ** 2) + jnp.mean(quantiles**2)

    return eqx.filter_grad(loss)(field)


def minimum_bytes(strategy):
    try:
        nt.plan(gradient, *problem(), budget=1, strategy=strategy, progress=False)
    except nt.BudgetError as error:
        return error.minimum_bytes
    raise AssertionError("One byte was enough.")


def measure_peak(budget):
    args = problem()
    plan = nt.plan(gradient, *args, budget=budget, steps=1, progress=False)
    held = sum(x.nbytes for x in jax.tree.leaves(args) if eqx.is_array(x))
    peak = held + peak_growth_bytes(functools.partial(plan.step, *args))
    print(json.dumps([plan.to_json()["adjoint"], peak]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak", type=int, help=argparse.SUPPRESS)
    if budget := parser.parse_args().peak:
        return measure_peak(budget)
    print(f"jax {jax.__version__}\n")
    args, least, whole = problem(), minimum_bytes("auto"), min(map(minimum_bytes, WHOLE))
    budgets = {"Half the unsplit minimum": whole // 2, "Least": least}
    # With memory to spare malloc keeps a call's workspace, so a later call shows no rise.
    plans, peaks = {"Ample": nt.plan(gradient, *args, budget="256MiB", steps=1, progress=False)}, {}
    for name, budget in budgets.items():
        command = [sys.executable, "-m", "benchmarks.splitting", "--peak", str(budget)]
        chosen, peaks[name] = json.loads(subprocess.check_output(command))
        # Here it is only timed, and this process's earlier plans would blur its peak.
        keys = {"budget": "256MiB", "strategy": pinned_from_json(chosen), "progress": False}
        plans[name] = nt.plan(gradient, *args, **keys)

    calls = {name: functools.partial(step_alone, plan, *args) for name, plan in plans.items()}
    seconds = side_by_side(calls, rounds=3)
    stock = eqx.filter_jit(gradient)(*args, adjoint=diffrax.RecursiveCheckpointAdjoint(STEPS + 1))
    rows = [
        [
            name,
            *(
                f"{size / MIB:.1f}"
                for size in (budgets.get(name, plan.budget_bytes), plan.predicted_bytes)
            ),
            f"{peaks[name] / MIB:.1f}" if name in peaks else "",
            plan.candidate.samples_at_once or SAMPLES,
            f"{seconds[name] * 1e3:.0f}",
            f"{seconds[name] / seconds['Ample']:.2f}",
            f"{relative_error(calls[name](), stock):.0e}",
        ]
        for name, plan in plans.items()
    ]
    header = ["Budget, MiB", "Predicted", "Real peak", "Samples at once", "ms", "Against ample"]
    print_table(["", *header, "Gradient error"], rows)
    print(f"The unsplit minimum is {whole / MIB:.1f} MiB, {whole / least:.1f} times the least.")
    is_over = any(peaks[name] > budget for name, budget in budgets.items())
    sys.exit("A peak is over its budget." if is_over else None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        main()
