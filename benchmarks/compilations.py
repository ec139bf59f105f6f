"""How often the step is compiled for a refusal, and for a plan in a tight budget.

The forward solves that count the solver's steps are one more program, which is not counted here.
"""

import contextlib
import io
import os
import sys
import tempfile

import jax

import node_train as nt

from . import workloads
from .measure import MIB, print_table

# The budgets, as multiples of the least.
TIGHT = (1.25, 2)


def compilations(work, budget):
    """Return how many candidates planning compiles, and the least budget if it refuses."""
    least = None
    with contextlib.redirect_stderr(io.StringIO()) as progress:
        try:
            nt.plan(work.gradient, work.model, work.y0, budget=budget)
        except nt.BudgetError as error:
            least = error.minimum_bytes
    return progress.getvalue().count("plan: compiling"), least


def row(name):
    work = workloads.WORKLOADS[name]()
    refusal, least = compilations(work, 1)
    plans = [compilations(work, int(times * least))[0] for times in TIGHT]
    return [name, f"{least / MIB:.1f}", refusal, *plans]


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        header = ["", "Least budget, MiB", "A refusal", *(f"{x} times the least" for x in TIGHT)]
        print_table(header, map(row, sys.argv[1:] or workloads.WORKLOADS))
