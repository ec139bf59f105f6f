"""The time of one gradient at five budgets: no budget may be much slower than a smaller one."""

import argparse
import functools
import os
import sys
import tempfile

import node_train as nt

from . import workloads
from .measure import MIB, print_table, side_by_side, step_alone

# From near the least budget to where everything can be stored.
BUDGETS_MIB = {"potential": (8, 12, 24, 64, 512), "grid": (29, 48, 96, 256, 512)}
MOST_SLOWDOWN = 1.1
# With 7, two copies of one program have differed by 30%.
ROUNDS = 25


def slowdown(name):
    """The largest ratio of a budget's time to that of a smaller one."""
    work = workloads.WORKLOADS[name]()
    args = (work.model, work.y0)
    plans = {
        size: nt.plan(work.gradient, *args, budget=size * MIB, progress=False)
        for size in BUDGETS_MIB[name]
    }
    calls = {size: functools.partial(step_alone, plan, *args) for size, plan in plans.items()}
    times = side_by_side(calls, rounds=ROUNDS)
    rows = [
        [
            size,
            f"{times[size] * 1e3:.0f}",
            f"{plan.predicted_bytes / MIB:.1f}",
            plan.candidate.to_json(),
        ]
        for size, plan in plans.items()
    ]
    print_table([f"{name}, budget in MiB", "ms", "Predicted MiB", "Plan"], rows)
    return max(times[size] / times[less] for size in times for less in times if less < size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BUDGETS_MIB))
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        found = {name: slowdown(name) for name in parser.parse_args().names}
    rows = [[name, f"{ratio:.2f}"] for name, ratio in found.items()]
    print_table(["", "Worst time against a smaller budget"], rows)
    sys.exit("More memory has cost time." if max(found.values()) > MOST_SLOWDOWN else None)


if __name__ == "__main__":
    main()
