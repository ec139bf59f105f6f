"""Checks node_train on a real GPU, offline, and saves each result as it comes.

Each check has a process of its own, because peak counters and the allocator's pool last for one.
It also has its own time limit and log, so a check that hangs costs only itself.
With --cpu it runs at toy sizes, which tests this script and measures nothing about a GPU.
"""

import argparse
import contextlib
import faulthandler
import importlib
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from node_train.runs.folder import write_atomically

LIMIT_S = 420
# How long a process may take to end. One that is stuck in the driver never does.
GRACE_S = 5
# Each process on a GPU takes up to 1 GiB for its CUDA context.
MOST_SIDE_BY_SIDE = 8
LOG_TAIL = 4000


def save(path, content):
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def run_here(check, small, output):
    """Run one check in this process. What a check yields is saved at once, and outlives it."""
    faulthandler.register(signal.SIGTERM, chain=True)  # The log then says where it hung.
    result, found = {}, check(small, output.parent)
    for part in found if inspect.isgenerator(found) else [found]:
        result |= part
        save(output, result)


def failure_of(process, limit_s):
    """Wait for a check's process, and return why it failed, or None."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = process.wait(limit_s)
        return f"It ended with status {status}." if status else None
    for end in (process.terminate, process.kill):
        end()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S)
    return f"It took over {limit_s:g} s."


def run_apart(suite, check, options, scratch):
    """Run one check in a process of its own, and return its result."""
    name, started = check.__name__, time.monotonic()
    output, log = scratch / f"{name}.json", options.output.with_suffix(".logs") / f"{name}.txt"
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check", name, *["--cpu"] * options.cpu]
    command += ["--here", "--suite", options.suite, "--output", output]
    environment = suite.environment(check, options.cpu, scratch)
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    failure = failure_of(process, options.limit_s)
    result = json.loads(output.read_text()) if output.exists() else {}
    if failure:
        tail = log.read_text(errors="replace")[-LOG_TAIL:]
        result |= {"passed": False, "error": failure, "output": tail}
    return result | {"wall_s": round(time.monotonic() - started, 1)}


def results_of(suite, names, options, scratch):
    """Yield each check's name and result as it ends."""
    for check in suite.ALONE:
        if check.__name__ in names:
            yield check.__name__, run_apart(suite, check, options, scratch)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    pool = ThreadPoolExecutor(min(cores, MOST_SIDE_BY_SIDE))
    try:
        chosen = (check for check in suite.SIDE_BY_SIDE if check.__name__ in names)
        running = {pool.submit(run_apart, suite, x, options, scratch): x.__name__ for x in chosen}
        yield from ((running[done], done.result()) for done in as_completed(running))
    finally:
        pool.shutdown(cancel_futures=True)


def show(name, result):
    texts = ("table", "output")
    print(name, {key: value for key, value in result.items() if key not in texts}, flush=True)
    for text in filter(None, map(result.get, texts)):
        print(f"\n{text}\n", flush=True)


def parsed_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the checks to run; by default, all")
    parser.add_argument("--cpu", action="store_true", help="rehearse at toy sizes")
    parser.add_argument("--limit-s", type=float, default=LIMIT_S, help="seconds for each check")
    parser.add_argument("--resume", action="store_true", help="keep the results that passed")
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--suite", default="benchmarks.gpu_checks", help=argparse.SUPPRESS)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def kept_results(options):
    """Return what an earlier run found, if this one resumes it."""
    heading = {"version": 2, "on_gpu": not options.cpu}
    if not (options.resume and options.output.exists()):
        return heading
    earlier = json.loads(options.output.read_text())
    if not heading.items() <= earlier.items():
        sys.exit(f"{options.output} is of another kind of run. Drop --resume, or change --output.")
    return earlier


def has_failed(result):
    return result.get("passed") is False


def main():
    options = parsed_options()
    suite = importlib.import_module(options.suite)
    checks = {check.__name__: check for check in suite.ALONE + suite.SIDE_BY_SIDE}
    if unknown := set(options.names) - set(checks):
        sys.exit(f"There is no check {min(unknown)}. Choose from {', '.join(checks)}.")
    if options.here:
        return run_here(checks[options.names[0]], options.cpu, options.output)

    content, started = kept_results(options), time.monotonic()
    names = {x for x in options.names or checks if x not in content or has_failed(content[x])}
    options.output.with_suffix(".logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, result in results_of(suite, {"device", *names}, options, Path(scratch)):
            show(name, result)
            if name == "device" and has_failed(result):
                sys.exit(1)
            content[name] = result
            save(options.output, content)
    done = [name for name in checks if name in content]
    failed = [name for name in done if has_failed(content[name])]
    minutes = (time.monotonic() - started) / 60
    print(f"{len(done) - len(failed)} of {len(done)} checks passed, in {minutes:.1f} minutes.")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
