"""Fits 21 simulated systems with the default search and with a linear model.

python -m benchmarks.search [--part development] [--output results.json]

Each system is sampled coarsely, ten times as often, and a hundred times as often. The held-out
third did not serve to develop the search.
"""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
# Each system's fastest swing takes about 6 units of time. These are the spacing and the row count.
RATES = {"coarse": (1.0, 400), "medium": (0.1, 1500), "fine": (0.01, 9000)}
ALLOWED_RATIO = 1.25
# Of the test record: the share that may set the state, and is not scored.
OPENING = 0.1


class System(NamedTuple):
    rate: Callable  # (state, input) -> rates
    output: Callable
    start: tuple
    # For how long each level of the input is held, or 0 for a system that swings freely.
    hold: float = 0
    noise: float = 0.01  # relative to the output's spread
    missing: float = 0  # the share of the outputs that is lost, in gaps
    # What an operator does with the drawn level, given the state.
    control: Callable = lambda x, level: level


SYSTEMS = {
    "tank": System(
        lambda x, u: (0.25 * (u + 1.2) - 0.3 * np.sqrt(max(x[0], 0)),), lambda x: x[:1], (1.0,), 4
    ),
    "hard_spring": System(
        lambda x, u: (x[1], u - 0.3 * x[1] - 0.5 * x[0] - 0.4 * x[0] ** 3),
        lambda x: x[:1],
        (0.0, 0.0),
        2,
    ),
    "rectified_drive": System(
        lambda x, u: (x[1], 0.3 * (u - x[0]) - 0.7 * x[1]), lambda x: abs(x[:1]), (0.0, 0.0), 3
    ),
    "friction_stage": System(
        lambda x, u: (x[1], u - 0.5 * x[1] - 0.2 * np.tanh(20 * x[1]) + 0.02),
        lambda x: x[:1],
        (0.0, 0.0),
        3,
        noise=0.002,
        control=lambda x, level: level - 0.15 * x[0],
    ),
    "free_pendulum": System(
        lambda x, u: (x[1], -np.sin(x[0]) - 0.01 * x[1]), lambda x: x[:1], (2.0, 0.0)
    ),
    "coupled_oscillators": System(
        lambda x, u: (
            x[2],
            x[3],
            -0.5 * x[0] + 0.3 * (x[1] - x[0]) - 0.05 * x[0] ** 3 - 0.01 * x[2],
            -0.3 * x[1] + 0.3 * (x[0] - x[1]) - 0.01 * x[3],
        ),
        lambda x: x[:2],
        (1.5, 0.0, 0.0, 0.0),
    ),
    "heater_with_gaps": System(
        lambda x, u: (0.15 * (x[1] - x[0]), 0.6 * ((u + 1) ** 2 / 2 - x[1])),
        lambda x: x[:1],
        (0.5, 0.5),
        5,
        noise=0.03,
        missing=0.3,
    ),
}
CASES = [f"{name}/{rate}" for name in SYSTEMS for rate in RATES]
HELD_OUT = [f"{name}/{list(RATES)[i % 3]}" for i, name in enumerate(SYSTEMS)]


def simulate(system, spacing, rows, rng, scale=1.0):
    """The table as it is logged, and the outputs without noise."""
    parts = round(spacing / min(spacing, 0.05))
    h, x = spacing / parts, scale * np.array(system.start)
    levels, held = rng.uniform(-1, 1, rows), max(round(system.hold / spacing), 1)
    inputs, outputs = [], []
    for row in range(rows):
        inputs.append(u := system.control(x, levels[row // held]) if system.hold else 0)
        outputs.append(system.output(x))
        for _ in range(parts):
            k1 = np.array(system.rate(x, u))
            k2 = np.array(system.rate(x + h / 2 * k1, u))
            k3 = np.array(system.rate(x + h / 2 * k2, u))
            k4 = np.array(system.rate(x + h * k3, u))
            x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    true = np.array(outputs)
    seen = true + system.noise * true.std(0) * rng.normal(size=true.shape)
    is_lost = np.repeat(rng.random(40) < system.missing, -(-rows // 40))[:rows]
    seen[is_lost & (np.arange(rows) > OPENING * rows)] = np.nan
    columns = {f"y{i}": column for i, column in enumerate(seen.T)}
    return pd.DataFrame({"t": np.arange(rows) * spacing, "u": inputs, **columns}), true


def command(folder, *words):
    code = "from node_train.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-P", "-c", code, *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )


def measure(case, keys, folder):
    """The error on a new record, relative to the output's spread, and the seconds of training."""
    name, rate = case.split("/")
    system, (spacing, rows) = SYSTEMS[name], RATES[rate]
    rng = np.random.default_rng(CASES.index(case))
    simulate(system, spacing, rows, rng)[0].to_csv(folder / "log.csv", index=False)
    test, true = simulate(system, spacing, rows // 3, rng, scale=0.85)
    observed, opening = list(test.columns[2:]), int(OPENING * rows)
    measured = test[observed].to_numpy().copy()
    test.loc[opening:, observed] = np.nan
    test.to_csv(folder / "new.csv", index=False)
    keys = [*keys, "data.path=log.csv", "data.time=t", f"data.observed=[{','.join(observed)}]"]
    keys += ["data.inputs=[u]"] * bool(system.hold)
    started = time.perf_counter()
    command(folder, "train", "experiment=series", "run_dir=run", *keys).check_returncode()
    seconds = time.perf_counter() - started
    done = command(folder, "predict", "run_dir=run", "data.path=new.csv", "output=out.csv")
    if done.returncode:
        return float("inf"), seconds
    errors = (pd.read_csv(folder / "out.csv")[observed].to_numpy() - measured) / true.std(0)
    return float(np.sqrt(np.nanmean(errors[opening:] ** 2))), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["development", "held-out", "all"], default="all")
    parser.add_argument("--output", type=Path, help="Keeps the fits, and skips those that it has.")
    arguments = parser.parse_args()
    wanted = {"development": [False], "held-out": [True], "all": [False, True]}[arguments.part]
    cases = [case for case in CASES if (case in HELD_OUT) in wanted]
    fits = {"linear": ["model.width=0"], "ours": []}
    output = arguments.output
    found = json.loads(output.read_text()) if output and output.exists() else {}

    def fit(key):
        case, kind = key.split()
        with tempfile.TemporaryDirectory() as folder:
            return measure(case, fits[kind], Path(folder))

    keys = [key for case in cases for kind in fits if (key := f"{case} {kind}") not in found]
    # A fit takes one core.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for key, result in zip(keys, pool.map(fit, keys), strict=True):
            found[key] = result
            if output:
                output.write_text(json.dumps(found, indent=1))
    ratios = []
    for case in cases:
        (linear, _), (ours, now) = (found[f"{case} {kind}"] for kind in fits)
        ratios.append(ours / linear)
        note = "  (held out)" * (case in HELD_OUT)
        print(
            f"{case:28} linear {linear:.4f}  ours {ours:.4f} in {now:3.0f} s  "
            f"ratio {ratios[-1]:.2f}{note}"
        )
    print(f"Worst ratio {max(ratios):.2f}, geometric mean {np.exp(np.log(ratios).mean()):.2f}")
    sys.exit(int(max(ratios) > ALLOWED_RATIO))


if __name__ == "__main__":
    main()
