"""Checks node_train on a real GPU in under 8 minutes, offline, and saves results as it goes.

Each check has a process of its own, because peak counters and the allocator's pool last for one.
With --cpu it runs at toy sizes, which tests this script and measures nothing about a GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import gpu_checks

TOTAL_S = 465
LONGEST_CHECK_S = 100
# With less time than this left, a check could not even compile.
SHORTEST_CHECK_S = 15


def in_process(name, small, scratch, limit_s):
    # The checks choose the allocator's settings themselves.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(gpu_checks.ALLOCATOR)}
    environment["NODE_TRAIN_CACHE"] = str(scratch / "cache")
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
        return {"passed": False, "error": (done.stdout + done.stderr)[-2000:]}
    return json.loads((scratch / name).read_text())


def main():
    checks = {check.__name__: check for check in gpu_checks.IN_ORDER}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(checks), help=", ".join(checks))
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(checks):
        parser.error(f"There is no check {min(unknown)}. Choose from {', '.join(checks)}.")
    if options.here:
        result = checks[options.names[0]](options.cpu, options.output.parent)
        options.output.write_text(json.dumps(result))
        return

    options.output.parent.mkdir(parents=True, exist_ok=True)
    results, deadline = {}, time.monotonic() + TOTAL_S
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(["device", *options.names]):
            started = time.monotonic()
            limit_s = None if options.cpu else min(LONGEST_CHECK_S, deadline - started)
            if limit_s is not None and limit_s < SHORTEST_CHECK_S:
                results[name] = {"skipped": f"No time was left. Run it alone: ARGS={name}"}
            else:
                results[name] = in_process(name, options.cpu, Path(scratch), limit_s)
                results[name]["wall_s"] = round(time.monotonic() - started, 1)
            print(name, results[name], flush=True)
            if "error" in results["device"]:
                sys.exit(1)
            content = {"version": 1, "on_gpu": not options.cpu, **results}
            options.output.write_text(json.dumps(content, indent=2) + "\n")
    sys.exit(any(result.get("passed") is False for result in results.values()))


if __name__ == "__main__":
    main()
