"""Runs that released versions left on disk. Never write them again: they stand for users' runs."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, events, losses

import node_train as nt
from node_train.cli import main
from node_train.runs import structure

STORED = ROOT / "tests/stored/commands-1"
# The command that made each run, and what the release predicted with it.
RUNS = json.loads((STORED / "expected.json").read_text())


def prediction(name):
    if name == "flow":
        return [nt.load(name).log_prob(jnp.array([0.5, -1.0]))]
    if name == "classifier":
        return nt.load(name)(jnp.arange(64.0).reshape(1, 8, 8) % 16)
    main(["predict", f"run_dir={name}", "data.path=series.csv", "output=out.csv"])
    return pd.read_csv("out.csv")["a"][:12]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_predicts_reports_and_resumes_with_its_command(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    np.testing.assert_allclose(prediction(name), RUNS[name]["prediction"], rtol=1e-4, atol=1e-5)
    main(["report", f"run_dir={name}"])
    assert "Median step" in Path(name, "report.html").read_text()

    # As if the run had been killed before its last snapshot.
    Path(name, "snapshots/step-000000006.safetensors").unlink()
    main([*RUNS[name]["command"].split(), "resume=true"])
    assert events(name, "plan")[-1]["step"] == 3
    np.testing.assert_allclose(losses(name), losses(STORED / name), rtol=1e-3)
    np.testing.assert_allclose(prediction(name), RUNS[name]["prediction"], rtol=2e-3, atol=1e-4)
    assert events(name, "changed") == []


def test_a_mean_that_another_cpu_rounds_otherwise_is_no_change_of_the_model():
    stored = {"centre": [19.283444785786376]}
    assert not list(structure.differences(stored, {"centre": [19.283444785786372]}))
    assert list(structure.differences(stored, {"centre": [19.2834448]}))
