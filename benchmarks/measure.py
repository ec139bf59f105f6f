"""Timing, and the process's real memory."""

import ctypes
import functools
import re
import time
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from node_train.planning.comparison import compare_with, medians_in_turns
from node_train.planning.timing import seconds as seconds_of

MIB = 2**20


def side_by_side(calls, seconds=10.0, rounds=3):
    """Return the median seconds of each call, taken in turns as `nt.compare` takes them."""
    timers = {name: functools.partial(seconds_of, call) for name, call in calls.items()}
    return medians_in_turns(timers, seconds, rounds)


def against_counts(plan, step, args, counts):
    """Return `nt.compare`'s result for each checkpoint count of stock diffrax.

    `step` has a parameter `adjoint`, and a count of None is diffrax's default.
    """
    adjoints = {count: diffrax.RecursiveCheckpointAdjoint(count) for count in counts}
    return {count: compare_with(plan, step, args, x) for count, x in adjoints.items()}


def step_alone(plan, *args):
    """A full plan lowers malloc's thresholds for the process, which would slow the others too."""
    result = plan.step(*args)
    plan.step.memory.close()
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
