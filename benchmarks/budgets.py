"""The real peak of 30 steps on the grid at ten budgets, through nt.fit and a plain loop. Linux CPU.

Each row has a process of its own. "Measured" is what was live after the first step, plus the
growth of the process's peak resident memory from then on.
"""

import argparse
import ctypes
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax

import node_train as nt
from node_train.backend.default_adjoint import with_adjoint
from node_train.tasks import Integrator, simulated

from .measure import MIB, print_table, resident_bytes

STEPS = 30
# From the minimum to where a window holds the whole solve. The planner fills nearly all of each.
BUDGETS_MIB = (28, 31, 35, 40, 47, 56, 66, 80, 96, 128)


class Peak:
    def start(self, live):
        time.sleep(0.3)  # XLA frees the workspace a moment after the results are ready.
        gc.collect()  # Garbage that went later would hide as much of the peak.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        live_bytes = sum(x.nbytes for x in jax.tree.leaves(live) if eqx.is_array(x))
        self._offset, self.bytes = live_bytes - resident_bytes(), 0

    def read(self):
        self.bytes = max(self.bytes, self._offset + resident_bytes("VmHWM"))


def through_fit(task, budget, run_dir):
    peak = Peak()

    def watch(row, model):
        if row["step"] == 1:
            peak.start((model, task.batches(1)))
        peak.read()

    options = nt.FitOptions(progress=False, strategy="stages", snapshot_every=10)
    problem = (task.model, task.loss, optax.adam(1e-2), task.batches)
    keys = {"steps": STEPS, "budget": budget, "run_dir": run_dir, "test": task.test}
    result = nt.fit(*problem, **keys, on_step=watch, options=options)
    # The run's own meter also covers the first step, and the test after the last.
    return result.plan, max(peak.bytes, result.summary["peak_bytes"])


def through_loop(task, budget, run_dir):
    def step(model, batch, *, adjoint):
        loss = with_adjoint(task.loss, adjoint)
        grads = eqx.filter_grad(lambda m: loss(m, batch)[0].mean())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads))

    def batch(number):
        return jax.tree.map(lambda x: x.astype(np.float32), task.batches(number))

    model, peak = task.model, Peak()
    plan = nt.plan(step, model, batch(1), budget=budget, strategy="stages", progress=False)
    peak.start((jax.block_until_ready(plan.step(model, batch(1))), batch(1)))
    for number in range(1, STEPS + 1):
        model = plan.step(model, batch(number))
    jax.block_until_ready(model)
    peak.read()
    return plan, peak.bytes


WAYS = {"fit": through_fit, "loop": through_loop}


def one_row(way, budget_mib):
    integrator = Integrator(max_steps=1000)
    task = simulated.grid(
        field=nt.zoo.reaction_diffusion, integrator=integrator, batch_size=1, seed=0, samples=2
    )
    with tempfile.TemporaryDirectory() as run_dir:
        plan, peak_bytes = WAYS[way](task, budget_mib * MIB, run_dir)
    print(json.dumps([plan.predicted_bytes, peak_bytes]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budgets", nargs="*", type=int, default=BUDGETS_MIB, help="in MiB")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return one_row(options.only, options.budgets[0])
    rows, is_over = [], False
    for budget in options.budgets:
        rows.append([budget])
        for way in WAYS:
            command = [sys.executable, "-m", "benchmarks.budgets", str(budget), "--only", way]
            sizes = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            rows[-1] += [f"{size / MIB:.1f}" for size in sizes]
            is_over |= sizes[1] > budget * MIB
        print(*rows[-1], file=sys.stderr)
    header = ["Budget, MiB", "nt.fit, predicted", "Measured", "Plain loop, predicted", "Measured"]
    print_table(header, rows)
    sys.exit("A peak is over its budget." if is_over else None)


if __name__ == "__main__":
    main()
