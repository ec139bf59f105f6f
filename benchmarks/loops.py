"""Time and memory of rollouts in `lax.scan`, and of derivatives other than one gradient."""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import tempfile
from unittest import mock

import diffrax
import equinox.internal as eqxi
import jax

import node_train as nt
from node_train.backend.scans import with_scans
from node_train.strategies.allowed import pinned_from_json

from . import loop_workloads
from .measure import (
    MIB,
    compiled,
    peak_growth_bytes,
    print_table,
    relative_error,
    side_by_side,
    step_alone,
)

AMPLE = "8GiB"
SIMULATORS = ("exponax", "jax_cfd")


def planned(step, args, budget):
    plan = nt.plan(step, *args, budget=budget, progress=False)
    return plan, functools.partial(step_alone, plan, *args)


def workload(name):
    if name in loop_workloads.ROLLOUTS:
        return loop_workloads.ROLLOUTS[name]()
    args = loop_workloads.network(16, 128, 128, 16), loop_workloads.starts(64, 16)
    return getattr(loop_workloads, name), args


def peak_here_bytes(name, budget, chosen):
    step, args = workload(name)
    plan = nt.plan(step, *args, budget=budget, strategy=pinned_from_json(chosen), progress=False)
    return peak_growth_bytes(lambda: plan.step(*args)) + sum(
        x.nbytes for x in jax.tree.leaves(args)
    )


def real_peak_bytes(name, plan):
    """Measure the plan in a process of its own, where no earlier program blurs its peak."""
    # Otherwise malloc would keep the warm-up's memory, and the call would seem to need none.
    settings = mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072")
    with settings, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(peak_here_bytes, (name, plan.budget_bytes, plan.candidate.to_json()))


def equinox_scan(checkpoints, scan):
    """Compute a scan of the user's with Equinox's checkpointed one."""
    assert not scan.params["reverse"]
    step, first, xs = scan.arguments()
    options = {"kind": "checkpointed", "checkpoints": checkpoints}
    last, ys = eqxi.scan(step, first, xs, scan.params["length"], **options)
    return [*last, *ys]


def rollout(name):
    step, args = workload(name)
    stock, stock_bytes, _ = compiled(step, *args)
    tight, ours = planned(step, args, budget := stock_bytes // 10)
    peak_bytes = real_peak_bytes(name, tight)
    calls = {"stock": stock, "tight": ours, "ample": planned(step, args, AMPLE)[1]}
    for count in (counts := (16, 64, tight.loops[0].length)):
        call, size, _ = compiled(with_scans(step, functools.partial(equinox_scan, count)), *args)
        calls |= {count: call} if size <= budget else {}
    times = side_by_side(calls, seconds=15)
    equinox_s = min((times[count] for count in counts if count in times), default=float("nan"))
    ratios = (s / times["stock"] for s in (times["tight"], equinox_s, times["ample"]))
    return [
        name,
        f"{times['stock'] * 1e3:.0f}",
        *(f"{size / MIB:.1f}" for size in (stock_bytes, budget, peak_bytes)),
        *(f"{ratio:.2f}" for ratio in ratios),
        f"{relative_error(ours(), stock()):.0e}",
        tight.candidate,
    ]


def derivative(step, adjoint, share):
    """Plan `step` in a share of the memory that it takes under `adjoint`, or in ample memory."""
    _, args = workload(step.__name__)
    stock, stock_bytes, _ = compiled(functools.partial(step, adjoint=adjoint), *args)
    plan, ours = planned(step, args, int(share * stock_bytes) if share else AMPLE)
    peak_bytes = real_peak_bytes(step.__name__, plan)
    times = side_by_side({"stock": stock, "ours": ours})
    return [
        step.__name__,
        type(adjoint).__name__,
        f"{times['stock'] * 1e3:.1f}",
        *(f"{size / MIB:.1f}" for size in (stock_bytes, plan.budget_bytes, peak_bytes)),
        f"{times['stock'] / times['ours']:.2f}",
        f"{relative_error(ours(), stock()):.0e}",
        plan.candidate,
    ]


def derivatives():
    for step in loop_workloads.SECOND_DERIVATIVES:
        yield derivative(step, diffrax.DirectAdjoint(), 1 / 8)
    yield derivative(loop_workloads.sensitivities, diffrax.ForwardMode(), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*loop_workloads.ROLLOUTS, "derivatives"]
    parser.add_argument("names", nargs="*", default=everything, help=", ".join(everything))
    names = parser.parse_args().names
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}\n")
    if absent := [x for x in names if x in SIMULATORS and not importlib.util.find_spec(x)]:
        print(f"Skipped, since they are not installed: {', '.join(absent)}\n")
    rollouts = [name for name in names if name in loop_workloads.ROLLOUTS and name not in absent]
    sizes = ["Its MiB", "Budget", "Real peak"]
    with tempfile.TemporaryDirectory() as os.environ["NODE_TRAIN_CACHE"]:
        ratios = ["Our time", "Equinox's", "Ours with ample memory"]
        header = ["Rollout", "jax.jit, ms", *sizes, *ratios, "Error", "Plan"]
        print_table(header, map(rollout, rollouts))
        if "derivatives" in names:
            header = ["Loss", "Against", "Its ms", *sizes, "Times faster", "Error", "Plan"]
            print_table(header, derivatives())


if __name__ == "__main__":
    main()
