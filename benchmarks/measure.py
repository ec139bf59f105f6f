"""Timing and memory, measured without the package's own instruments."""

import ctypes
import re
import statistics
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

MIB = 2**20


def seconds_of(call):
    started = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def side_by_side(calls, seconds=10.0, rounds=3):
    """Median seconds of each call. They take turns, so that the machine's moods hit all alike."""
    times = {name: [] for name in calls}
    warm_up_s = {name: seconds_of(call) for name, call in calls.items()}
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name, call in calls.items():
            # Short calls come several in a row, as in training, or each would find cold caches.
            times[name] += [seconds_of(call) for _ in range(5 if warm_up_s[name] < 0.2 else 1)]
    return {name: statistics.median(values) for name, values in times.items()}


def step_alone(plan, *args):
    """A full plan lowers malloc's thresholds for the process, which would slow the others too."""
    result = plan.step(*args)
    plan.step._memory.close()
    return result


def resident_bytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_growth_bytes(call):
    """How far one call, after a warm-up, raises the process's resident memory. Linux only."""
    jax.block_until_ready(call())
    time.sleep(0.2)  # XLA frees the workspace a moment after the results are ready.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes()
    jax.block_until_ready(call())
    return resident_bytes("VmHWM") - before


def compiled(fn, *args):
    """`fn(*args)` under plain `jax.jit`: a call, the compiler's bytes, and seconds to compile."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    started = time.perf_counter()
    program = jax.jit(lambda arrays: fn(*eqx.combine(arrays, rest))).lower(arrays).compile()
    memory = program.memory_analysis()
    kinds = ("argument", "output", "temp", "generated_code")
    size = sum(getattr(memory, f"{kind}_size_in_bytes") for kind in kinds)
    return (lambda: program(arrays)), size, time.perf_counter() - started


def relative_error(found, expected):
    found, expected = (np.asarray(ravel_pytree(tree)[0]) for tree in (found, expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def print_table(header, rows):
    for line in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, line)), "|", flush=True)
    print()
