"""Real process memory against the budget and the prediction, from the minimum up. Linux CPU."""

import functools
import sys

import diffrax
import equinox as eqx
import jax
import numpy as np

import node_train as nt

from . import workloads
from .measure import MIB, peak_growth_bytes, print_table, relative_error


def main(names):
    for name in names:
        work, rows = workloads.WORKLOADS[name](), []
        args = (work.model, work.y0)
        held = sum(x.nbytes for x in jax.tree.leaves(args) if eqx.is_array(x))
        unrecomputed = diffrax.RecursiveCheckpointAdjoint(128)
        reference = eqx.filter_jit(work.gradient)(*args, adjoint=unrecomputed)
        try:
            nt.plan(work.gradient, *args, budget=1, progress=False)
        except nt.BudgetError as error:
            least = error.minimum_bytes
        for budget in (least * np.array([1, 1.25, 1.6, 3, 10])).astype(int).tolist():
            plan = nt.plan(work.gradient, *args, budget=budget, steps=1, progress=False)
            call = functools.partial(plan.step, *args)
            sizes = (budget, plan.predicted_bytes, held + peak_growth_bytes(call))
            error = f"{relative_error(call(), reference):.0e}"
            chosen = f"{plan.strategy} {plan.checkpoints}"
            rows.append(
                [chosen, *(f"{size / MIB:.1f}" for size in sizes), error, plan.compilations]
            )
        header = [name, "Budget MiB", "Predicted", "Measured", "Gradient error", "Compilations"]
        print_table(header, rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["potential", "grid"])
