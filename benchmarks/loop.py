"""What the training loop adds to a step, and whether memory stays flat over 10,000 steps."""

import functools
import statistics
import tempfile
import time
from pathlib import Path

import diffrax
import jax
import numpy as np
import optax

import node_train as nt
from node_train.tasks import Integrator, simulated
from node_train.training.dry_run import dry_run
from node_train.training.folder import read_lines

from .measure import MIB, resident_bytes

OPTIONS = nt.FitOptions(progress=False, strategy="stages", updates_per_call=1)
BLOCK = 50


def problem(batch_size):
    field, fixed = functools.partial(nt.zoo.mlp_field), Integrator(diffrax.Midpoint(), dt=0.125)
    task = simulated.oscillator(field=field, integrator=fixed, batch_size=batch_size, seed=0)
    return task.model, task.loss, optax.adam(1e-3), task.batches


def overhead(folder):
    """Blocks of steps take turns with blocks of bare calls, made while `fit` waits for a batch."""
    *rest, batches = problem(64)
    bare = dry_run(*rest, batches, steps=None, budget="1GiB", options=OPTIONS)
    looped_s, bare_s, resumed = [], [], []

    def pausing(step):
        if step % (BLOCK + 4) == 4:
            resumed.append(time.perf_counter())
        if step % (BLOCK + 4) == 0:
            looped_s.append((time.perf_counter() - resumed[-1]) / BLOCK)
            time.sleep(0.1)  # For the steps that were prefetched.
            started = time.perf_counter()
            for _ in range(BLOCK):
                jax.block_until_ready(bare.plan.step(*bare.arguments))
            bare_s.append((time.perf_counter() - started) / BLOCK)
        return batches(step)

    nt.fit(*rest, pausing, steps=40 * (BLOCK + 4), budget="1GiB", run_dir=folder, options=OPTIONS)
    ratio = statistics.median(np.divide(looped_s, bare_s)[1:])
    print(f"bare step {statistics.median(bare_s) * 1e3:.2f} ms, loop {ratio - 1:+.1%}")


def long_run(folder):
    *rest, batches = problem(4)
    resident, compiled = {}, []

    def watched(step):
        if step == 10:
            jax.monitoring.register_event_duration_secs_listener(
                lambda event, *_, **__: compiled.append(event) if "compile" in event else None
            )
        if step in (1000, 5000, 10_000):
            resident[step] = round(resident_bytes() / MIB, 1)
        return batches(step)

    nt.fit(*rest, watched, steps=10_000, budget="1GiB", run_dir=folder, options=OPTIONS)
    plans = sum(event["kind"] == "plan" for event in read_lines(folder / "events.jsonl"))
    print(f"resident MiB by step {resident}, {plans} plan, {len(compiled)} later compilations")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch, "overhead"))
        long_run(Path(scratch, "long"))
