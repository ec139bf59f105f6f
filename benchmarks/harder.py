"""Other solvers, uneven batches and wide convolutions: a gradient against diffrax's best count."""

import argparse
import functools
import importlib.util
import os
import statistics
import tempfile

import jax
import jax.numpy as jnp

import node_train as nt

from . import harder_workloads
from .measure import MIB, against_counts, compiled, print_table, side_by_side, step_alone

BUDGET, SIDE = 256 * MIB, 1024


def ode_net_operations(work, evaluations=25):
    """Of its convolutions: each once forward, and once for each of its two gradients."""
    places = work.y0[:, 0].size
    return evaluations * 3 * sum(2 * places * conv.weight.size for conv in work.model[0])


def measure(name, work, counts):
    args = (work.model, work.y0)
    plan = nt.plan(work.gradient, *args, budget=BUDGET, progress=False)
    steps, limit = plan.solver_steps, work.options["max_steps"]
    # A checkpoint for every step recomputes nothing.
    enough = limit if limit < 2 * steps else steps + 1

    compared = against_counts(plan, work.gradient, args, [enough, *counts * (enough > 4)])
    best = min(compared.values(), key=lambda found: found.stock_s / found.planned_s)
    seconds = {}
    if name == "ode_net":
        calls = {"ours": functools.partial(step_alone, plan, *args)}
        calls["product"] = compiled(lambda x: x @ x, jnp.ones((SIDE, SIDE)))[0]
        if importlib.util.find_spec("torchdiffeq"):
            from . import torch_workloads

            calls["torchdiffeq"] = torch_workloads.gradient(name, work)
        seconds = side_by_side(calls, seconds=4)
    notes = [str(plan.candidate)]
    if "product" in seconds:
        rate = 2 * SIDE**3 / seconds["product"]
        share = ode_net_operations(work) / seconds["ours"] / rate
        notes.append(f"{share:.0%} of the product's {rate / 1e9:.0f} GFLOP/s")
    if "torchdiffeq" in seconds:
        notes.append(
            f"torchdiffeq takes {seconds['torchdiffeq'] / seconds['ours']:.2f} times as long"
        )
    return best.planned_s, best.stock_s, compared[enough].difference, "; ".join(notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(harder_workloads.ALL)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    options, ratios = parser.parse_args(), {}
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    print_table(["", "ms", "diffrax, ms", "Times faster", "Gradient error", ""], [])
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        for name in options.names:
            ours_s, stock_s, error, note = measure(name, harder_workloads.ALL[name](), [None, 16])
            ratios[name] = stock_s / ours_s
            cells = [f"{ours_s * 1e3:.3g}", f"{stock_s * 1e3:.4g}", f"{ratios[name]:.2f}"]
            print("|", " | ".join([name, *cells, f"{error:.0e}", note]), "|", flush=True)
    if ratios.keys() >= harder_workloads.SOLVERS.keys():
        mean = statistics.geometric_mean(ratios[name] for name in harder_workloads.SOLVERS)
        print(f"\nGeometric mean of the five solvers: {mean:.2f}")


if __name__ == "__main__":
    main()
