"""Names as people type them, keys that nothing reads, and what a later command changes."""

import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, events, flat

import node_train as nt
from node_train.cli import experiment, main
from node_train.cli.overrides import quoted
from node_train.training.dry_run import DryRun

RUN = ["train", *QUICK, "strategy=stages", "steps=2"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("word", "is_multirun", "expected"),
    [
        ("data.path=données.csv", False, "data.path='données.csv'"),
        ("data.path=my data (1), l'été.csv", False, r"data.path='my data (1), l\'été.csv'"),
        (
            "data.observed=[Temp (°C), b, Flow (l)]",
            False,
            "data.observed=['Temp (°C)',b,'Flow (l)']",
        ),
        ("data.path=é.csv,b.csv", True, "data.path='é.csv',b.csv"),
        ("seed=range(3)", True, "seed=range(3)"),
        ("budgets=[1GiB,2GiB]", False, "budgets=[1GiB,2GiB]"),
    ],
)
def test_names_are_quoted_only_where_hydra_needs_it(word, is_multirun, expected):
    assert quoted(word, is_multirun) == expected


def test_a_key_that_nothing_reads_is_warned_of(capsys):
    with pytest.raises(SystemExit, match="steps must be"):
        main([*RUN, "+budgt=2GiB", "+hosts.cuont=2", "+n=3", "batch_size=${n}", "steps=0"])
    assert capsys.readouterr().err.splitlines() == [
        f"Warning: nothing reads the key {key}, so it has no effect. Did you mean {meant}?"
        for key, meant in [("hosts.cuont", "hosts.count"), ("budgt", "budget")]
    ]


@pytest.mark.release
def test_awkward_names_work_and_a_resume_says_what_changed(tmp_path, capsys):
    def save(last):
        levels = np.append(np.cos(np.arange(39) / 4), last)
        pd.DataFrame({"Temp (°C)": levels}).to_csv("données (1).csv", index=False)

    keys = [
        "experiment=series",
        "data.path=données (1).csv",
        "data.observed=[Temp (°C)]",
        "data.dt=1",
    ]
    keys += ["solver=euler", "solver.dt=1", "task.window=4", "model.width=4", "run_dir=run"]
    run = ["train", *keys, "strategy=stages", "resume=true", "task.validation=0"]
    save(0.0)
    main([*run, "steps=2"])
    # Two steps make a poor fit, which is warned of. Nothing else is.
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    of_fit = json.loads((tmp_path / "run/scores.json").read_text())["warnings"]
    assert warnings == [f"Warning: {text}" for text in of_fit]
    save(0.5)
    main([*run, "steps=3", "optimizer.learning_rate=0.1", "batch_size=8"])
    (changed,) = events("run", "changed")
    assert "optimizer.learning_rate was 0.005 and is now 0.1" in changed["message"]
    assert "batch_size was 32 and is now 8" in changed["message"]
    assert events("run", "warning")[0]["message"].startswith("The data changed")

    pd.DataFrame({"Temp (°C)": np.arange(40.0)}).to_csv("données (1).csv", index=False)
    with pytest.raises(SystemExit, match="The data changed"):
        main([*run, "steps=4"])


@pytest.mark.wide
def test_a_run_starts_from_earlier_weights_with_parts_frozen_by_name():
    main([*RUN, "run_dir=first"])
    later = [*RUN, "init_from=first", "freeze=[net.layers.0,*.bias]", "seed=1", "run_dir=later"]
    main(later)
    before = nt.load("first").net.layers
    shutil.rmtree("first")
    main([*later, "steps=3", "resume=true"])
    after = nt.load("later").net.layers
    np.testing.assert_array_equal(
        flat((after[0], after[1].bias)), flat((before[0], before[1].bias))
    )
    assert 0 < np.abs(after[1].weight - before[1].weight).max() < 0.02


@pytest.mark.wide
def test_a_raised_max_steps_reaches_the_scores_and_the_saved_model(tmp_path):
    keys = ["experiment=flow", "solver=bosh3", "solver.max_steps=1", "max_steps_ceiling=64"]
    keys += [
        "model.width=4",
        "model.depth=1",
        "batch_size=8",
        "task.test=0.001",
        "task.validation=0",
    ]
    main(["train", *keys, "strategy=stages", "steps=2", "run_dir=run"])
    assert json.loads((tmp_path / "run/summary.json").read_text())["metrics"]["test_nll"] > 0
    assert np.isfinite(nt.load("run").log_prob(jnp.ones(2)))


@pytest.mark.wide
def test_plan_refuses_a_budget_that_only_evaluation_exceeds():
    keys = [*QUICK, "strategy=stages", "batch_size=1", "task.test_duration=50000"]
    keys += ["solver.max_steps=600000", "task.duration=0.2", "budget=7MiB"]
    messages = []
    for verb in ("plan largest_batch=false", "train"):
        with pytest.raises(SystemExit, match="needs at least") as stopped:
            main([*verb.split(), *keys])
        messages.append(str(stopped.value))
    assert messages[0] == messages[1] and "Scoring the test data" in messages[0]
    main(["train", *keys, "+scored=false", "steps=1"])


@pytest.mark.parametrize("method", ["auto", "least_squares", "gradient"])
def test_plans_and_sweeps_of_a_series_build_what_gradients_would_train(method, monkeypatch):
    built = []
    monkeypatch.setattr(experiment, "_built", built.append)
    monkeypatch.setattr(experiment, "_on_host", lambda config, task: task)
    config = {
        "strategy": "auto",
        "task": {"_target_": "node_train.tasks.series.build", "method": "gradient"},
    }
    experiment.build_for_training(config)
    experiment.build_task(config | {"task": config["task"] | {"method": method}})
    assert built[0] == built[1]


@pytest.mark.parametrize("method", ["auto", "least_squares"])
def test_devices_do_not_change_how_a_series_is_fitted(method):
    config = {
        "strategy": "auto",
        "task": {"_target_": "node_train.tasks.series.build", "method": method},
    }
    choose = functools.partial(experiment.builders_choice, needs_task=False)
    assert choose(config | {"devices": 2, "state_axis": -1}) == choose(config)
    assert choose(config).may_be_fitter and choose(config).may_be_task == (method == "auto")
    averaged = choose(config | {"task": config["task"] | {"method": "auto"}, "ema": 0.9})
    assert averaged.keys == {"method": "gradient"} and not averaged.may_be_fitter


@pytest.mark.wide
def test_a_plan_is_written_although_the_search_for_the_largest_batch_fails(monkeypatch, capsys):
    errors = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), KeyError("other")]

    def fail(self, *, split):
        raise errors.pop(0)

    monkeypatch.setattr(DryRun, "largest_batch", fail)
    main(["plan", *QUICK, "strategy=stages", "run_dir=full"])
    assert "ran out of memory in the search" in capsys.readouterr().err
    with pytest.raises(KeyError):
        main(["plan", *QUICK, "strategy=stages", "run_dir=broken"])
    for folder in ("full", "broken"):
        assert json.loads(Path(folder, "plan.json").read_text())["strategy"] == "stages"


SERIES = f"experiment=series data.path={Path(__file__).parent}/stored/commands-1/series.csv"


@pytest.mark.parametrize(
    "keys",
    [
        "model.width=1000000000",
        "model.width=20000",
        "model.depth=1000000",
        "batch_size=1000000000000",
        "task.points=1000000000",
        "experiment=grid task.side=1000000",
        "experiment=flow model.width=1000000",
        "experiment=digits task.kernel=1000001",
        "experiment=digits model=conv_field task.channels=1000000",
        "experiment=digits model=unet_field model.depth=100",
        f"{SERIES} data.time=t data.observed=[a] task.hidden=100000",
        f"{SERIES} data.time=t data.observed=[a] task.hidden=2000",
    ],
    ids=lambda keys: keys.split()[-1],
)
def test_a_size_that_cannot_fit_is_refused_by_name_before_it_is_made(keys):
    with pytest.raises(SystemExit, match=keys.split()[-1].partition("=")[0]):
        main(["train", "budget=256MiB", "run_dir=run", *keys.split()])
