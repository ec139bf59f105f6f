"""Kills a run 20 times with SIGKILL, and compares it bit for bit with one left alone."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from node_train.runs import snapshots
from node_train.runs.folder import read_lines

KILLS, STEPS = 20, 1500
KEYS = ["experiment=oscillator", "solver=midpoint", "model.width=16", f"steps={STEPS}"]
KEYS += ["snapshot_every=5", "resume=true", "progress=false"]


def start(folder):
    command = [sys.executable, "scripts/train.py", *KEYS, f"run_dir={folder}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def wait_until(condition, process):
    while not condition():
        if process.poll() is not None:
            sys.exit("The run ended before it could be killed.")


def outcome(folder):
    assert start(folder).wait() == 0
    tensors, _ = snapshots.read(folder / f"snapshots/step-{STEPS:09d}.safetensors")
    losses = [(record["step"], record["loss"]) for record in read_lines(folder / "steps.jsonl")]
    return losses, {name: x.tobytes() for name, x in tensors.items()}


def main(scratch):
    rng, folder, mid_save = random.Random(0), scratch / "killed", 0
    alone = outcome(scratch / "alone")

    def progress():
        return max(folder.glob("snapshots/*.safetensors"), default=folder)

    def saving():
        return any(folder.glob("**/*.safetensors.partial"))

    for kill in range(KILLS):
        before, process = progress(), start(folder)
        if kill % 5 == 0:
            time.sleep(rng.uniform(0, 8))  # While it starts up.
        else:
            wait_until(lambda before=before: progress() != before, process)
            time.sleep(rng.uniform(0, 0.08))
            if kill % 2:
                wait_until(saving, process)
        process.kill()
        process.wait()
        mid_save += kill % 5 != 0 and saving()
    same = outcome(folder) == alone
    print(f"{KILLS} kills, {mid_save} during a save. Same losses, weights and optimiser: {same}")
    sys.exit(not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
