"""Fits the systems of docs/fitting.md, and scores `predict` on files with blanked outputs.

python -m benchmarks.fitting DATA_FOLDER [--cases silverbox tanks] [--seeds 0 1 2]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import simulated_systems


class Case(NamedTuple):
    # In the data folder, or else a function that simulates the table from a seed.
    file: str | Callable
    keys: str
    observed: str
    # How many observations of each test the protocol lets the model see.
    opening_rows: int
    # Each test's rows, from the file's table, under the column names of training.
    tests: dict


def tanks_test(table):
    return pd.DataFrame({"uEst": table.uVal, "yEst": table.yVal})


CASES = {
    "silverbox": Case(
        "silverbox.csv",
        "experiment=series data.dt=0.0016384 data.inputs=[V1] data.observed=[V2] "
        "data.training.rows=[40650,105712] data.test.rows=[105712,127400]",
        "V2",
        50,
        {
            "multisine": lambda table: table[105712:127400],
            "arrow": lambda table: table[100:40575],
            "arrow without extrapolation": lambda table: table[100:32100],
        },
    ),
    "tanks": Case(
        "cascaded_tanks.csv",
        "experiment=series data.dt=4 data.inputs=[uEst] data.observed=[yEst] "
        "data.test.inputs=[uVal] data.test.observed=[yVal]",
        "yEst",
        50,
        {"test": tanks_test},
    ),
    "grey_box": Case("cascaded_tanks.csv", "experiment=tanks", "yEst", 50, {"test": tanks_test}),
    "theophylline": Case(
        "theophylline.csv",
        "experiment=series model=oral_dose data.id=Subject data.time=Time data.inputs=[Dose] "
        "data.observed=[conc] data.test.series=[3,6,9,12]",
        "conc",
        0,
        {"test": lambda table: table[table.Subject.isin([3, 6, 9, 12])]},
    ),
    "pendulum": Case(
        simulated_systems.pendulum,
        "experiment=series data.time=time data.observed=[angle]",
        "angle",
        40,
        {"test": lambda table: table[680:]},
    ),
    "stage": Case(
        simulated_systems.stage,
        "experiment=series data.dt=0.001 data.inputs=[force] data.observed=[position] "
        "data.training.rows=[0,24000] data.test.rows=[24000,48000]",
        "position",
        50,
        {"test": lambda table: table[24_000:]},
    ),
}


def command(*words):
    code = "from node_train.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure(case, data, seed, folder):
    if callable(case.file):
        case.file(seed).to_csv(path := folder / "simulated.csv", index=False)
    else:
        path = data / case.file
    started, run_dir = time.perf_counter(), f"run_dir={folder / 'run'}"
    print(command("train", *case.keys.split(), f"data.path={path}", f"seed={seed}", run_dir))
    figures = [f"trained in {time.perf_counter() - started:.0f} s"]
    for name, rows_of in case.tests.items():
        rows = rows_of(pd.read_csv(path, index_col=False)).dropna(axis=1).reset_index(drop=True)
        measured = rows[case.observed]
        blanked = rows.assign(**{case.observed: measured[: case.opening_rows]})
        blanked.to_csv(folder / "blank.csv", index=False)
        files = f"data.path={folder / 'blank.csv'}", f"output={folder / 'out.csv'}"
        command("predict", run_dir, *files)
        errors = (pd.read_csv(folder / "out.csv")[case.observed] - measured).to_numpy()
        figures.append(f"{name} RMSE {np.sqrt(np.mean(errors[case.opening_rows :] ** 2)):.4g}")
    return ", ".join(figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for name in arguments.cases:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                found = measure(CASES[name], arguments.data, seed, Path(folder))
            print(f"{name}, seed {seed}: {found}", flush=True)


if __name__ == "__main__":
    main()
