"""Checks node_train on a real GPU in under 8 minutes, offline, and saves results as it goes.

Each check has a process of its own, because peak counters and the allocator's pool last for one.
Most of the time goes on compiling, so checks that need not have the whole GPU run side by side.
With --cpu it runs at toy sizes, which tests this script and measures nothing about a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from . import gpu_checks, gpu_turns

TOTAL_S = 465
# With less time than this left, a check could not even compile.
SHORTEST_CHECK_S = 15


def in_process(check, small, scratch, deadline):
    name, started = check.__name__, time.monotonic()
    limit_s = None if small else deadline - started
    if limit_s is not None and limit_s < SHORTEST_CHECK_S:
        return {"skipped": f"No time was left. Run it alone: ARGS={name}"}
    # The checks choose the allocator's settings themselves.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(gpu_checks.ALLOCATOR)}
    environment["NODE_TRAIN_CACHE"] = str(scratch / "cache")
    if check in gpu_checks.SIDE_BY_SIDE and check not in gpu_checks.SIZE_THEIR_POOL:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if platforms := environment.get("JAX_PLATFORMS"):
        # Some checks build their model on the host.
        environment["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms.split(","), "cpu"]))
    if small or name == "estimate_without_gpu":
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-m", "benchmarks.gpu_check", name, *["--cpu"] * small]
    command += ["--here", "--output", scratch / name]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=limit_s
        )
    except subprocess.TimeoutExpired:
        return {"passed": False, "error": f"It took over {limit_s:.0f} s."}
    if done.returncode:
        return {"passed": False, "error": (done.stdout + done.stderr)[-4000:]}
    wall_s = round(time.monotonic() - started, 1)
    return json.loads((scratch / name).read_text()) | {"wall_s": wall_s}


def results_of(checks, small, scratch):
    """Yields each check's name and result as it ends."""
    arguments = (small, scratch, time.monotonic() + TOTAL_S)
    groups = [(gpu_checks.ALONE, 1), (gpu_checks.SIDE_BY_SIDE, 2 * os.cpu_count())]
    for group, workers in groups:
        with ThreadPoolExecutor(workers) as pool:
            names = {
                pool.submit(in_process, check, *arguments): check.__name__
                for check in group
                if check in checks
            }
            yield from ((names[done], done.result()) for done in as_completed(names))


def main():
    checks = {check.__name__: check for check in gpu_checks.ALONE + gpu_checks.SIDE_BY_SIDE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(checks), help=", ".join(checks))
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(checks):
        parser.error(f"There is no check {min(unknown)}. Choose from {', '.join(checks)}.")
    if options.here:
        gpu_turns.join(options.output.parent)
        result = checks[options.names[0]](options.cpu, options.output.parent)
        options.output.write_text(json.dumps(result))
        return

    options.output.parent.mkdir(parents=True, exist_ok=True)
    results, chosen = {}, [checks[name] for name in ("device", *options.names)]
    with tempfile.TemporaryDirectory() as scratch:
        for name, result in results_of(chosen, options.cpu, Path(scratch)):
            results[name] = result
            print(name, result, flush=True)
            if "error" in results["device"]:
                sys.exit(1)
            content = {"version": 1, "on_gpu": not options.cpu, **results}
            options.output.write_text(json.dumps(content, indent=2) + "\n")
    sys.exit(any(result.get("passed") is False for result in results.values()))


if __name__ == "__main__":
    main()
