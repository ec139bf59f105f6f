"""How soon `node-train train` makes its first update, and how long a step of the flow takes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from .measure import print_table

ROOT = Path(__file__).parents[1]
TURNS = 3


def start(checkout, cache, run_dir, *keys):
    entry = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
    module, function = entry["node-train"].split(":")
    command = [sys.executable, "-P", "-c", f"import {module}; {module}.{function}()", "train"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "NODE_TRAIN_CACHE": str(cache)}
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, f"run_dir={run_dir}", *keys], env=environment, **output)


def first_update_s(checkout, cache, run_dir):
    """From starting the process to the first line of progress."""
    started = time.perf_counter()
    with start(checkout, cache, run_dir) as process:
        has_updated = any(line.startswith("step 1/") for line in process.stderr)
        seconds = time.perf_counter() - started
        process.kill()
    if not has_updated:
        sys.exit("node-train train made no update. Run it to see why.")
    return seconds


def flow_step_s(checkout, cache, run_dir, *keys):
    with start(checkout, cache, run_dir, "experiment=flow", *keys) as process:
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(errors)
    return json.loads((run_dir / "summary.json").read_text())["median_step_s"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout to compare with")
    against = parser.parse_args().against
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cold = {checkout: [] for checkout in filter(None, (ROOT, against))}
        for turn in range(TURNS):
            for number, (checkout, times) in enumerate(cold.items()):
                place = scratch / f"cold{turn}-{number}"
                times.append(first_update_s(checkout, place / "cache", place / "run"))
        cache = scratch / "cold0-0/cache"
        again = [first_update_s(ROOT, cache, scratch / f"again{turn}") for turn in range(TURNS)]
        rows = {f"{checkout}, from cold": times for checkout, times in cold.items()}
        rows |= {f"{ROOT}, repeated": again}
        medians = [[name, f"{statistics.median(times):.1f}"] for name, times in rows.items()]
        print_table(["", "First update, s"], medians)

        other_keys = () if against else ("cores=1",)
        others, owns = [], []
        for turn in range(TURNS):
            other_dir, own_dir = scratch / f"other{turn}", scratch / f"own{turn}"
            others.append(flow_step_s(against or ROOT, cache, other_dir, *other_keys))
            owns.append(flow_step_s(ROOT, cache, own_dir))
        other_s, own_s = statistics.median(others), statistics.median(owns)
        times = [f"{seconds * 1e3:.1f}" for seconds in (other_s, own_s)]
        header = ["", against or "cores=1", "With no key set", "Times faster"]
        print_table(header, [["A step of the flow, ms", *times, f"{other_s / own_s:.2f}"]])


if __name__ == "__main__":
    main()
