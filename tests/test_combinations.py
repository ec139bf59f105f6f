"""Every pair of values among these settings is trained from the command line, loaded and used."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, events, flat, losses

import node_train as nt
from node_train.cli import main
from node_train.cli.experiment import build_for_training

SERIES = f"experiment=series data.path={ROOT}/tests/stored/commands-1/series.csv data.time=t"
SMALL = "model.width=4 model.depth=1"
TASKS = {
    "simulated": f"experiment=oscillator {SMALL} task.points=3 task.duration=1",
    "series": f"{SERIES} data.observed=[a] {SMALL} task.window=4 task.validation=0",
    "flow": f"experiment=flow {SMALL} task.validation=0 task.test=0.001",
    "classifier": f"experiment=digits {SMALL} task.channels=1 task.stride=2 task.validation=0",
}
SOLVERS = {
    "fixed": "solver=midpoint solver.dt=0.5",
    "adaptive": "solver=bosh3",
    "implicit": "solver=kvaerno3",
    "krylov": "solver=krylov",
    "reversible": "solver=reversible solver.dt=0.25",
}
VALUES = {
    "strategy": [
        "auto",
        "checkpoint",
        "stages",
        "activations",
        "diffrax",
        "continuous",
        "reversible",
    ],
    "task": list(TASKS),
    "solver": list(SOLVERS),
    "devices": [1, 2],
    "splits": [1, 2],
    "resume": [False, True],
}
# The solvers that a strategy takes, where that is not all of them.
TAKES = {
    "stages": ["fixed", "adaptive"],
    "activations": ["fixed", "adaptive"],
    "continuous": ["fixed", "adaptive", "implicit", "reversible"],
    "reversible": ["reversible"],
}


def pairs(row):
    return set(itertools.combinations(row.items(), 2))


def repeats_times_backwards(row):
    """diffrax's continuous adjoint gives NaN on fixed steps if a save time repeats."""
    is_fixed = row["solver"] in ("fixed", "reversible")
    return is_fixed and (row["strategy"], row["task"]) == ("continuous", "series")


def covering_rows():
    rows = [
        dict(zip(VALUES, values, strict=True)) for values in itertools.product(*VALUES.values())
    ]
    rows = [row for row in rows if row["solver"] in TAKES.get(row["strategy"], SOLVERS)]
    missing, chosen = set().union(*map(pairs, rows)), []
    rows = [row for row in rows if not repeats_times_backwards(row)]
    while missing:
        chosen.append(max(rows, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


def command(row):
    keys = [f"{key}={row[key]}" for key in ("strategy", "devices", "splits")]
    words = f"{TASKS[row['task']]} {SOLVERS[row['solver']]} batch_size=4 run_dir=run".split()
    return ["train", *words, *keys, "solver.max_steps=64", "solver.rtol=1e-3", "solver.atol=1e-3"]


def use(task, model):
    if task == "series":
        return model.predict({"path": ROOT / "tests/stored/commands-1/series.csv"})["a"]
    if task == "flow":
        return model.log_prob(jnp.ones(2))
    return model(jnp.ones((1, 8, 8))) if task == "classifier" else model(0.0, jnp.ones(2))


def parameter(row):
    # The quick target takes the fallback on several devices, which once could not be traced.
    is_quick = row["strategy"] == "checkpoint" and row["devices"] == 2 and row["solver"] != "krylov"
    name = "-".join(map(str, row.values()))
    return pytest.param(row, id=name, marks=() if is_quick else pytest.mark.wide)


@pytest.mark.parametrize("row", list(map(parameter, covering_rows())))
def test_a_combination_trains_loads_and_is_used(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if row["resume"]:
        main([*command(row), "steps=1"])
    main([*command(row), "steps=2", f"resume={row['resume']}"])
    assert events("run", "plan")[-1]["step"] == row["resume"]

    task = build_for_training(json.loads((tmp_path / "run/config.json").read_text()))
    first = jax.jit(lambda: task.loss(task.model, task.batches(1), adjoint=None)[0].mean())()
    assert losses("run")[0] == pytest.approx(float(first), rel=2e-3) and None not in losses("run")
    model = nt.load("run")
    assert (flat(model) != flat(task.model)).mean() > 0.5
    assert np.isfinite(use(row["task"], model)).all()


@pytest.mark.parametrize(
    ("strategy", "solver"),
    [(name, kind) for name, kinds in TAKES.items() for kind in SOLVERS if kind not in kinds],
)
def test_the_other_pairs_are_refused_with_the_remedy(strategy, solver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"strategy": strategy, "solver": solver, "task": "simulated", "devices": 1, "splits": 1}
    with pytest.raises(SystemExit, match=r'Use strategy="checkpoint"|needs solver='):
        main(command(row))
