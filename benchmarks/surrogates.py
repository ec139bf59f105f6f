"""Trains a surrogate of a 256x256 field on rollouts of 200 frames, beside `strategy=diffrax`.

Each row is a `node-train train` of its own. Keys that you pass, such as solver=bosh3, go to both.
With --bfloat16 it compiles short windows for an H100 instead, with that setting and without.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from .measure import MIB, print_table

SIDE, FRAMES, SHARE = 256, 200, 5
# Two cores would take minutes for an update of the default model.
SMALL_MODEL = ["model.width=8", "model.depth=2"]
COMMAND = [sys.executable, "-c", "import node_train_command; node_train_command.main()"]


def rollout_keys(folder, side=SIDE, frames=FRAMES):
    """Save two waves that cross a periodic square, and return the keys that train on them."""
    t = np.arange(frames + 1)[:, None, None] / 50
    x, y = np.meshgrid(*[2 * np.pi * np.arange(side) / side] * 2, indexing="ij")
    run = (np.sin(3 * x + y - t) + np.cos(2 * x - 5 * y + 2 * t)).astype(np.float32)[None, :, None]
    np.savez(folder / "waves.npz", x=run, x_test=run[:, :2])
    keys = "experiment=trajectories task.grow_steps=0 task.validation=0 batch_size=1"
    return [*keys.split(), f"task.horizon={frames}", f"data.path={folder}/waves.npz"]


def result_of(verb, run_dir, *keys):
    """Run a command, and return its plan and, after training, its summary and last step."""
    subprocess.run([*COMMAND, verb, *keys, f"run_dir={run_dir}"], check=True, stdout=sys.stderr)
    found = json.loads((run_dir / "plan.json").read_text())
    if verb == "train":
        found |= json.loads((run_dir / "summary.json").read_text())
        last = json.loads((run_dir / "steps.jsonl").read_text().splitlines()[-1])
        found |= {key: last[key] for key in ("loss", "step_s")}
    return found


def least_bytes(*keys):
    """Return the budget that a refusal names."""
    command = [*COMMAND, "plan", *keys, "budget=1MiB", "largest_batch=false"]
    refusal = subprocess.run(command, capture_output=True, text=True).stderr
    return int(re.search(r"\((\d+) bytes", refusal)[1])


def against_diffrax(folder, keys):
    """Train under stock diffrax, and then in a fifth of its memory or else in the least budget."""
    stock = result_of("train", folder / "diffrax", *keys, "strategy=diffrax", "budget=90%")
    yield "strategy=diffrax", stock
    tight = max(stock["predicted_bytes"] // SHARE, least_bytes(*keys))
    yield "node_train", result_of("train", folder / "tight", *keys, f"budget={tight}")


def rows(folder, keys):
    for name, run in against_diffrax(folder, [*SMALL_MODEL, "steps=5", *keys]):
        sizes = (run[f"{key}_bytes"] / MIB for key in ("budget", "predicted", "peak"))
        parts = ", ".join(
            f"{part} {size / MIB:.0f}" for part, size in run["parts"].items() if size > MIB
        )
        yield name, *map(round, sizes), f"{run['step_s']:.1f}", f"{run['loss']:.6f}", parts


def bfloat16_rows(folder, keys):
    keys = [*keys, "target=h100", "largest_batch=false", "task.horizon=4", "batch_size=16"]
    for strategy in ("activations", "stages"):
        sizes = [
            result_of(
                "plan", folder / f"{strategy}{x}", *keys, f"{strategy=!s}", f"solver.bfloat16={x}"
            )["predicted_bytes"]
            for x in ("false", "true")
        ]
        yield strategy, *(f"{size / MIB:.0f}" for size in sizes), f"{sizes[1] / sizes[0]:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--bfloat16", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        keys = [*rollout_keys(Path(name)), *options.keys]
        if options.bfloat16:
            header = ["Strategy", "float32, MiB", "bfloat16, MiB", "Ratio"]
            print_table(header, list(bfloat16_rows(Path(name), keys)))
        else:
            header = ["", "Budget, MiB", "Predicted", "Real peak", "Step, s", "Last loss", "Parts"]
            print_table(header, list(rows(Path(name), keys)))
