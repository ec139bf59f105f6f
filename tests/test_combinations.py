"""Every pair of values among these settings is trained from the command line, loaded and used."""

import itertools
import json

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, events, flat, losses

import node_train as nt
from node_train.backend.default_adjoint import with_adjoint
from node_train.cli import main
from node_train.cli.experiment import build_for_training, build_optimizer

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
    missing = set().union(*map(pairs, rows)).difference(*map(pairs, QUICK_ROWS))
    chosen = list(QUICK_ROWS)
    rows = [row for row in rows if not repeats_times_backwards(row)]
    while missing:
        chosen.append(max(rows, key=lambda row: len(pairs(row) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


def command(row):
    keys = [f"{key}={row[key]}" for key in ("strategy", "devices", "splits")]
    words = f"{TASKS[row['task']]} {SOLVERS[row['solver']]} batch_size=4 run_dir=run".split()
    words.append("optimizer=sgd")
    return ["train", *words, *keys, "solver.max_steps=64", "solver.rtol=1e-3", "solver.atol=1e-3"]


def use(task, model):
    if task == "series":
        return model.predict({"path": ROOT / "tests/stored/commands-1/series.csv"})["a"]
    if task == "flow":
        return model.log_prob(jnp.ones(2))
    return model(jnp.ones((1, 8, 8))) if task == "classifier" else model(0.0, jnp.ones(2))


# `make test` takes the default on several devices, and `make test-wide` the fallback in a resumed
# and split run.
QUICK_ROWS = [
    dict(zip(VALUES, values, strict=True))
    for values in [
        ("auto", "flow", "fixed", 2, 1, False),
        ("checkpoint", "simulated", "fixed", 1, 2, True),
    ]
]


def parameter(row):
    marks = (
        [(), pytest.mark.wide][QUICK_ROWS.index(row)] if row in QUICK_ROWS else pytest.mark.release
    )
    return pytest.param(row, id="-".join(map(str, row.values())), marks=marks)


@pytest.mark.parametrize("row", list(map(parameter, covering_rows())))
def test_a_combination_trains_loads_and_is_used(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if row["resume"]:
        main([*command(row), "steps=1"])
    main([*command(row), "steps=2", f"resume={row['resume']}"])
    assert events("run", "plan")[-1]["step"] == row["resume"]

    config, model = json.loads((tmp_path / "run/config.json").read_text()), nt.load("run")
    task, optimizer = build_for_training(config), build_optimizer(config)

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def stock(model, batch):
        output = with_adjoint(task.loss, diffrax.RecursiveCheckpointAdjoint(64))(model, batch)
        return (output.value if isinstance(output, nt.Output) else output[0]).mean()

    expected, state = task.model, optimizer.init(eqx.filter(task.model, eqx.is_inexact_array))
    # The continuous adjoint's gradient is another one, by the solver's error.
    tolerance = 0.3 if row["strategy"] == "continuous" else 0.02
    for step, loss in enumerate(losses("run"), start=1):
        value, gradient = stock(expected, task.batches(step))
        assert loss == pytest.approx(float(value), rel=tolerance / 10)
        change, state = optimizer.update(gradient, state)
        expected = eqx.apply_updates(expected, change)
    moved = np.linalg.norm(flat(expected) - flat(task.model))
    assert np.linalg.norm(flat(model) - flat(expected)) < tolerance * moved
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
