"""Checks node_train on a real GPU in under 8 minutes, offline, and writes one results file.

Each check has a process of its own, because peak counters and allocator caps last for one.
With --cpu it runs at toy sizes, which tests this script and measures nothing about a GPU.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import optax

import node_train as nt
from node_train.planning import targets
from node_train.tasks import Integrator, simulated
from node_train.training.dry_run import dry_run

from . import workloads
from .measure import MIB, compiled, relative_error, side_by_side

BUDGET = 1024 * MIB
OPTIONS = nt.FitOptions(progress=False)


def grid_problem(small):
    task = simulated.grid(
        field=nt.zoo.reaction_diffusion,
        integrator=Integrator(diffrax.Euler(), dt=0.01) if small else Integrator(max_steps=1000),
        batch_size=1,
        seed=0,
        side=8 if small else 768,
        samples=1,
    )
    return task.model, task.loss, optax.adam(1e-2), task.batches


def device(small, scratch):
    card = jax.devices()[0]
    if not small:
        if card.platform != "gpu":
            sys.exit(
                "JAX sees no GPU. Install the `cuda` extra, or pass --cpu to test this script."
            )
        (scratch / "target.txt").write_text(targets.capture(card))
    pool = (card.memory_stats() or {}).get("bytes_limit")
    return {"name": card.device_kind, "jax": jax.__version__, "pool_bytes": pool}


def gradients(small, scratch):
    chosen = (
        "finite_differences and stages" if small else "finite_differences or every_count or event"
    )
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_adjoints.py", "-k", chosen]
    limit = None if small else CHECKS[gradients] - 10
    return {"passed": subprocess.run(command, timeout=limit).returncode == 0}


def capped_training(small, scratch):
    summary = nt.fit(*grid_problem(small), steps=8, budget=BUDGET, options=OPTIONS).summary
    keys = ("budget_bytes", "predicted_bytes", "peak_bytes", "median_step_s", "forward_s", "plans")
    cap = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    peak = summary["peak_bytes"]
    # A second plan would be the fallback after running out of memory.
    passed = summary["plans"] == 1 and peak is not None and peak <= BUDGET
    return {"passed": passed, "cap_bytes": cap} | {key: summary[key] for key in keys}


def estimate_without_gpu(small, scratch):
    target = None if small else str(scratch / "target.txt")
    plan = dry_run(
        *grid_problem(small), steps=8, budget=BUDGET, options=OPTIONS, target=target
    ).run_plan.plan
    return {"device": plan.device, "estimated_bytes": plan.predicted_bytes}


def full_card(small, scratch):
    """The grid, sized so that diffrax's default takes about 70% of the allocator's pool."""
    pool = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", MIB)

    def stock(work, fn):
        adjoint = diffrax.RecursiveCheckpointAdjoint()
        return compiled(functools.partial(fn, adjoint=adjoint), work.model, work.y0)

    trial = workloads.grid(16 if small else 512)
    side = int(len(trial.y0) * math.sqrt(0.7 * pool / stock(trial, trial.gradient)[1]))
    work = workloads.grid(side)
    default, size, _ = stock(work, work.gradient)
    plan = nt.plan(work.gradient, work.model, work.y0, steps=1, progress=False)
    ours = functools.partial(plan.step, work.model, work.y0)
    calls = {"forward": stock(work, work.loss)[0], "diffrax_default": default, "node_train": ours}
    error = relative_error(ours(), default())
    return {
        "passed": error < 1e-3,
        "side": side,
        "seconds": side_by_side(calls, seconds=1),
        "bytes": {"diffrax_default": size, "node_train": plan.predicted_bytes},
        "gradient_error": error,
    }


def precision(small, scratch):
    def steps(work, name):
        with jax.default_matmul_precision(name):
            solution = eqx.filter_jit(work.solve)(
                work.model, work.y0, diffrax.RecursiveCheckpointAdjoint()
            )
        return int(solution.stats["num_steps"].max())

    works = {"series": workloads.series()} | ({} if small else {"potential": workloads.potential()})
    return {
        label: {name: steps(work, name) for name in ("tensorfloat32", "highest")}
        for label, work in works.items()
    }


# Seconds that each may take: 465 in all.
CHECKS = {
    device: 25,
    gradients: 110,
    capped_training: 80,
    estimate_without_gpu: 80,
    full_card: 130,
    precision: 40,
}


def in_process(check, small, scratch, results):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("CLIENT_MEM_FRACTION")}
    environment["NODE_TRAIN_CACHE"] = str(scratch)
    if small or check is estimate_without_gpu:
        environment["JAX_PLATFORMS"] = "cpu"
    elif check is capped_training:
        card_bytes = results["device"]["pool_bytes"] / 0.75
        environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(BUDGET / card_bytes)
    # Set, so that the tests do not turn the compiler's optimisations off.
    environment.setdefault("XLA_FLAGS", "")
    command = [sys.executable, "-m", "benchmarks.gpu_check", *["--cpu"] * small]
    command += ["--only", check.__name__, "--output", scratch / check.__name__]
    try:
        limit = None if small else CHECKS[check]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=limit
        )
    except subprocess.TimeoutExpired:
        return {"passed": False, "error": f"It took over {CHECKS[check]} s."}
    result = (
        {"passed": False} if done.returncode else json.loads((scratch / check.__name__).read_text())
    )
    return (
        result
        if result.get("passed", True)
        else result | {"error": (done.stdout + done.stderr)[-2000:]}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        check = {check.__name__: check for check in CHECKS}[options.only]
        options.output.write_text(json.dumps(check(options.cpu, options.output.parent)))
        return
    options.output.parent.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for check in CHECKS:
            result = results[check.__name__] = in_process(
                check, options.cpu, Path(scratch), results
            )
            print(check.__name__, result, flush=True)
            if "error" in results["device"]:
                sys.exit(1)
            content = {"version": 1, "on_gpu": not options.cpu, **results}
            options.output.write_text(json.dumps(content, indent=2) + "\n")
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
