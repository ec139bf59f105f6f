"""Runs that released versions left on disk. Never write them again: they stand for users' runs."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, command, events, lines, losses

import node_train as nt
from node_train.cli import main
from node_train.runs import migrations, snapshots, structure
from node_train.strategies.allowed import pinned_from_json
from node_train.tasks import series

STORED = ROOT / "tests/stored"
# The command that made each run, and what the release predicted with it.
RUNS = {
    f"{release.parent.name}/{name}": run
    for release in sorted(STORED.glob("commands-*/expected.json"))
    for name, run in json.loads(release.read_text()).items()
}
BY_LEAST_SQUARES = [
    f"commands-2/{kind}{end}" for kind in ("black_box", "known") for end in ("", "_interrupted")
]
INTERRUPTED_SEARCH = "commands-3/black_box_interrupted"
BY_GRADIENTS = [run for run in RUNS if run not in (*BY_LEAST_SQUARES, INTERRUPTED_SEARCH)]
IMAGE_FLOWS = ("image_flow", "cifar_flow", "large_potential")


def mostly_for_a_release(runs, *quick):
    """Of the later releases' runs, `make test` has time only for those named in `quick`."""
    slow = [x for x in runs if not x.startswith("commands-1") and Path(x).name not in quick]
    return [pytest.param(x, marks=[pytest.mark.release] * (x in slow)) for x in runs]


@pytest.fixture
def name(run, tmp_path, monkeypatch):
    """Of the run's folder, in a copy of what its release stored."""
    monkeypatch.chdir(shutil.copytree((STORED / run).parent, tmp_path / "stored"))
    return Path(run).name


def prediction(run):
    name, words = Path(run).name, RUNS[run]["command"].split()
    if name == "flow":
        return [nt.load(name).log_prob(jnp.array([0.5, -1.0]))]
    if name == "classifier":
        return nt.load(name)(jnp.arange(64.0).reshape(1, 8, 8) % 16)
    if name == "devices":
        return nt.load(name)(0.5, jnp.ones(2))
    if name == "mnist":
        return nt.load(name)(np.load("images.npz")["x"][0])
    if name == "classify_series":
        return nt.load(name)(np.load("paths.npz")["x"][0])
    if name == "image_flow":
        return [nt.load(name).log_prob(np.load("images.npz")["x"][0] + 0.5, 1, probes=0)]
    if name in IMAGE_FLOWS:
        return [nt.load(name).log_prob(20 * np.arange(12.0).reshape(3, 2, 2) + 0.5, probes=0)]
    data = next(word for word in words if word.startswith("data.path="))
    main(["predict", f"run_dir={name}", data, "output=out.csv"])
    return pd.read_csv("out.csv")["a"][:12]


@pytest.mark.wide_cases(
    "commands-1/inferred",
    "commands-1/learned",
    "commands-1/known",
    "commands-1/flow",
    "commands-1/kvaerno3",
    "commands-1/krylov",
    "commands-3/mnist",
    "commands-3/image_flow",
)
@pytest.mark.parametrize(
    "run",
    mostly_for_a_release(RUNS, "black_box", "devices", "classify_series", "mnist", "image_flow"),
)
def test_a_released_run_predicts_and_reports(run, name):
    np.testing.assert_allclose(prediction(run), RUNS[run]["prediction"], rtol=1e-4, atol=1e-5)
    main(["report", f"run_dir={name}"])
    assert "Median step" in Path(name, "report.html").read_text()


@pytest.mark.wide
@pytest.mark.parametrize(
    "run", mostly_for_a_release(BY_GRADIENTS, "devices", "classify_series", "mnist")
)
def test_a_released_run_resumes_with_its_command(run, name):
    # As if the run had been killed before its last snapshot.
    Path(name, "snapshots/step-000000006.safetensors").unlink()
    words = [*RUNS[run]["command"].split(), "resume=true"]
    if name in IMAGE_FLOWS:
        # Their probes follow from a state's last bits, so they need the flags that the release had.
        command(*words, XLA_FLAGS="")
    else:
        main(words)
    assert events(name, "plan")[-1]["step"] == 3
    np.testing.assert_allclose(losses(name), losses(STORED / run), rtol=1e-3)
    np.testing.assert_allclose(prediction(run), RUNS[run]["prediction"], rtol=2e-3, atol=1e-4)
    assert events(name, "changed") == []
    # Simulated data, which only earlier releases' runs have, are rounded otherwise on each CPU.
    if run.startswith("commands-3"):
        assert "The data changed" not in Path(name, "events.jsonl").read_text()


@pytest.mark.parametrize("run", mostly_for_a_release(BY_LEAST_SQUARES, "known_interrupted"))
def test_a_released_least_squares_fit_resumes_with_its_command(run, name):
    whole, before = run.removesuffix("_interrupted"), lines(f"{name}/steps.jsonl")
    # The whole search takes long, and the next rounds show that it found its place.
    is_cut = name == "black_box_interrupted"
    main([*RUNS[run]["command"].split(), "resume=true", *["steps=50"] * is_cut])
    after, expected = lines(f"{name}/steps.jsonl"), lines(STORED / whole / "steps.jsonl")
    stored_step = int(max((STORED / run).glob("snapshots/*")).stem.removeprefix("step-"))
    assert after[:stored_step] == before[:stored_step]
    if is_cut:
        assert after[stored_step]["stage"] == expected[stored_step]["stage"]
        assert after[stored_step]["loss"] == pytest.approx(expected[stored_step]["loss"], rel=1e-3)
    else:
        np.testing.assert_allclose(prediction(run), RUNS[whole]["prediction"], rtol=2e-3, atol=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize("run", [INTERRUPTED_SEARCH])
def test_an_interrupted_search_goes_on_as_its_release_did(run, name):
    main([*RUNS[run]["command"].split(), "resume=true", "steps=60"])
    assert lines(f"{name}/steps.jsonl")[:33] == lines(STORED / run / "steps.jsonl")[:33]
    np.testing.assert_allclose(losses(name)[33:48], RUNS[run]["resumed_losses"], rtol=1e-2)


def test_a_mean_that_another_cpu_rounds_otherwise_is_no_change_of_the_model():
    stored = {"centre": [19.283444785786376]}
    assert not list(structure.differences(stored, {"centre": [19.283444785786372]}))
    assert list(structure.differences(stored, {"centre": [19.2834448]}))


def test_a_plan_with_a_step_limit_is_restored_without_it():
    folder = STORED / "commands-3/mnist"
    plan = json.loads((folder / "plan.json").read_text())
    metadata = snapshots.read(folder / "snapshots/step-000000003.safetensors")[1]
    expected = pinned_from_json(plan["adjoint"])

    def every_plan(plan, metadata):
        return [plan, metadata["execution"], *metadata["execution"]["shapes"].values()]

    for each in every_plan(plan, metadata):
        each["adjoint"]["step_limit"] = 9
    migrated = every_plan(migrations.plan(plan), migrations.snapshot_metadata(metadata))
    assert [pinned_from_json(each["adjoint"]) for each in migrated] == [expected] * 3


def test_a_series_of_revision_1_keeps_the_scale_of_a_long_constant_column(tmp_path):
    rows = np.arange(200_000.0)
    path, constant = tmp_path / "long.npz", np.full(len(rows), 0.1)
    np.savez(path, t=rows, y=np.sin(rows), u=np.cos(rows), c=constant)

    def spread(revision):
        fitter = series.build(
            field=nt.zoo.corrected_linear_field,
            integrator=nt.Integrator(),
            batch_size=1,
            seed=0,
            data={"path": path, "time": "t", "observed": ["y"], "inputs": ["u", "c"]},
            revision=revision,
        )
        return fitter.args[0].scaling.input_spread[1]

    # Revision 1 took the rounding error of the column's mean for its spread.
    assert 0 < spread(1) < 1e-9
    assert spread(2) == pytest.approx(0.1)


def test_a_resumed_search_has_the_settings_of_the_release_that_began_it():
    def settings(run):
        path = max((STORED / run).glob("snapshots/*"))
        return migrations.search_settings(migrations.snapshot_metadata(snapshots.read(path)[1]))

    first = settings("commands-2/black_box_interrupted")
    assert not any(first) and all(settings(INTERRUPTED_SEARCH))
    assert migrations.search_settings({"search": first._asdict()}) == first
