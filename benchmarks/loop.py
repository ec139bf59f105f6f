"""What the training loop adds to a step, and whether memory stays flat over 10,000 steps."""

import collections
import dataclasses
import functools
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import diffrax
import jax
import numpy as np
import optax

import node_train as nt
from node_train.runs.folder import read_lines
from node_train.tasks import Integrator, simulated
from node_train.training import replanning

from .measure import MIB, resident_bytes

OPTIONS = nt.FitOptions(progress=False, strategy="stages", updates_per_call=1)
BLOCK, BATCH_SIZE = 25, 64
BARE_LOOPS = {"that feeds new batches": True, "over one batch kept on the device": False}


def problem(batch_size):
    field, fixed = functools.partial(nt.zoo.mlp_field), Integrator(diffrax.Midpoint(), dt=0.125)
    task = simulated.oscillator(field=field, integrator=fixed, batch_size=batch_size, seed=0)
    return task.model, task.loss, optax.adam(1e-3), task.batches


def overhead(folder):
    """Blocks of steps take turns with bare loops, which run while `fit` waits for a batch."""
    *rest, batches = problem(BATCH_SIZE)
    planned, times = {}, collections.defaultdict(list)

    def plan_run(setup, state, inputs, *more, original=replanning.plan_run):
        found = original(setup, state, inputs, *more)
        planned.update(step=found.plan.step, state=state, inputs=inputs)
        return found

    def bare_s(new_batches):
        state, inputs = planned["state"], planned["inputs"]
        started = time.perf_counter()
        for i in range(BLOCK):
            if new_batches:
                inputs = dataclasses.replace(inputs, batches=batches(i + 1)[None])
            state, *_ = jax.block_until_ready(planned["step"](state, inputs))
        return (time.perf_counter() - started) / BLOCK

    def pausing(step):
        if step % (BLOCK + 4) == 4:
            planned["resumed"] = time.perf_counter()
        if step % (BLOCK + 4) == 0:
            times["fit"].append((time.perf_counter() - planned["resumed"]) / BLOCK)
            time.sleep(0.05)  # For the steps that were prefetched.
            for name in random.sample(list(BARE_LOOPS), 2):
                times[name].append(bare_s(BARE_LOOPS[name]))
        return batches(step)

    with mock.patch.object(replanning, "plan_run", plan_run):
        steps = 200 * (BLOCK + 4)
        loader = map(pausing, itertools.count(1))
        nt.fit(*rest, loader, steps=steps, budget="1GiB", run_dir=folder, options=OPTIONS)
    fit_s = times.pop("fit")
    for name, values in times.items():
        low, middle, high = statistics.quantiles(np.divide(fit_s, values) - 1)
        print(
            f"Against a bare loop {name} ({statistics.median(values) * 1e3:.2f} ms a step): "
            f"{middle:+.1%}, quartiles {low:+.1%} and {high:+.1%}"
        )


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

    loader = map(watched, itertools.count(1))
    nt.fit(*rest, loader, steps=10_000, budget="1GiB", run_dir=folder, options=OPTIONS)
    plans = sum(event["kind"] == "plan" for event in read_lines(folder / "events.jsonl"))
    print(f"resident MiB by step {resident}, {plans} plan, {len(compiled)} later compilations")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch, "overhead"))
        long_run(Path(scratch, "long"))
