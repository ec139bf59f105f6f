"""`experiment=trajectories` learns a travelling wave, and what can be done with it afterwards."""

import dataclasses
import functools
import json
import re

import diffrax
import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import lines

import node_train as nt
from node_train.cli import main
from node_train.runs import snapshots
from node_train.tasks import trajectories
from node_train.training.scoring import score

EULER = nt.Integrator(diffrax.Euler(), dt=1.0)
SMALL = functools.partial(nt.zoo.residual_field, width=4, depth=1)


def waves(runs, frames, seed):
    """Waves that move by a third of a cell in each frame, around a level of 10."""
    phase, height = np.random.default_rng(seed).random((2, runs, 1, 1, 1))
    places = np.arange(16) - np.arange(frames)[:, None, None] / 3
    return 10 + (1 + height) * np.sin(2 * np.pi * (places / 16 + phase))


def nrmse(predicted, truth):
    """By its definition, for arrays of [runs, lead times, channels, places]."""
    shares = np.linalg.norm(predicted - truth, axis=(2, 3)) / np.linalg.norm(truth, axis=(2, 3))
    return np.exp(np.log(shares.mean(0)).mean())


def rolled_out(model, x):
    return np.stack([model.rollout(run[0], len(run) - 1) for run in x])


def checksums(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    np.savez(folder / "waves.npz", x=waves(10, 8, 0), x_test=waves(3, 13, 1))
    keys = "model.width=4 model.depth=1 task.horizon=2 steps=120 decay_steps=120 warmup_steps=10"
    keys += " batch_size=4 snapshot_every=40 validate_every=40 optimizer.learning_rate=0.02"
    keys += " strategy=stages budget=64MiB cores=1"
    where = [f"data.path={folder}/waves.npz", f"run_dir={folder}/run"]
    main(["train", "experiment=trajectories", *keys.split(), *where])
    return folder / "run"


def evaluated(capsys, run, *keys):
    capsys.readouterr()
    main(["evaluate", f"run_dir={run}", *keys])
    return {k: float(x) for k, x in re.findall(r"^(\w+): (\S+)$", capsys.readouterr().out, re.M)}


def test_it_learns_and_can_be_loaded_scored_exported_and_reported(run, capsys, tmp_path):
    metrics, truth = json.loads((run / "summary.json").read_text())["metrics"], waves(3, 13, 1)
    model, before = nt.load(run), checksums(run)
    held = nrmse(truth[:, :1], truth[:, 1:])
    assert metrics["test_persistence_nrmse"] == pytest.approx(held, rel=1e-4)
    found = nrmse(rolled_out(model, truth), truth[:, 1:])
    assert metrics["test_nrmse"] == pytest.approx(found, rel=1e-2) and found < held / 10
    assert list(pd.read_csv(run / "errors.csv").lead) == list(range(1, 13))

    rates = [row["learning_rate"] for row in lines(run / "steps.jsonl")]
    assert rates[0] == pytest.approx(0.002) and np.argmax(rates) == 9

    first = truth[0, 0].astype(np.float32)
    exported = jax.export.export(jax.jit(lambda x: model.rollout(x, 5000)))(first)
    assert exported.out_avals[0].shape == (5000, 1, 16)
    np.testing.assert_allclose(exported.call(first)[:12], rolled_out(model, truth[:1])[0], 1e-5)

    # A snapshot, on a file whose mean is not that of training.
    np.savez(tmp_path / "new.npz", x=(other := waves(2, 13, 2) + 0.3))
    early = nt.load(run / "snapshots/step-000000040.safetensors")
    scores = evaluated(capsys, run, "snapshot=40", f"data.path={tmp_path}/new.npz")
    assert scores["test_nrmse"] == pytest.approx(
        nrmse(rolled_out(early, other), other[:, 1:]), 1e-2
    )
    assert checksums(run) == before

    main(["report", f"run_dir={run}"])
    times = re.findall(r"A step takes .* targets: float32\[4, (\d)", capsys.readouterr().out)
    assert times == ["1", "2"] and "A test rollout" in (run / "report.html").read_text()
    assert not any("left alone" in x for x in json.loads((run / "plan.json").read_text())["notes"])


@pytest.mark.wide
def test_evaluate_repeats_the_runs_scores_and_takes_another_solver(run, capsys, tmp_path):
    metrics, truth = json.loads((run / "summary.json").read_text())["metrics"], waves(3, 13, 1)
    assert evaluated(capsys, run, f"output={tmp_path}/out") == pytest.approx(metrics, rel=1e-2)
    assert (tmp_path / "out/rollout.png").exists()
    for key, integrator in [
        ("solver=tsit5", nt.Integrator()),
        ("solver.dt=0.25", nt.Integrator(diffrax.Euler(), dt=0.25)),
    ]:
        model = dataclasses.replace(nt.load(run), integrator=integrator)
        expected = nrmse(rolled_out(model, truth), truth[:, 1:])
        assert evaluated(capsys, run, key)["test_nrmse"] == pytest.approx(expected, rel=1e-2)
        assert expected != pytest.approx(metrics["test_nrmse"], rel=0.05)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": 1000 * waves(2, 4, 0)}, "on another scale"),
        ({"x": waves(2, 4, 0).repeat(2, 2)}, "has the channels"),
        ({"x": waves(2, 4, 0).repeat(2, 3)}, r"one state of shape \(1, 16\)"),
    ],
)
def test_evaluate_refuses_data_of_another_kind(arrays, message, run, tmp_path):
    np.savez(tmp_path / "new.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", f"run_dir={run}", f"data.path={tmp_path}/new.npz"])


def task_of(tmp_path, x, data=(), field=SMALL, **keys):
    np.savez(tmp_path / "a.npz", x=x)
    data = {"path": tmp_path / "a.npz", **dict(data)}
    return trajectories.build(
        field=field, integrator=EULER, batch_size=8, seed=0, data=data, **keys
    )


def test_windows_are_consecutive_training_frames_and_their_horizon_grows(tmp_path):
    record = np.arange(100.0)[None, :, None, None] + np.arange(4) / 10
    task = task_of(tmp_path, record, {"frames_per_day": 8}, horizon=8, grow_steps=40)
    assert [task.batches(step).targets.shape[1] for step in (1, 10, 11, 21, 31, 99)] == [
        1,
        1,
        2,
        4,
        8,
        8,
    ]
    for step in range(31, 60):
        batch = task.batches(step)
        frames = np.column_stack([batch.first[:, 0, 0], batch.targets[:, :, 0, 0]])
        frames = (frames * task.model.std[0] + task.model.mean[0]).round()
        assert (np.diff(frames) == 1).all() and frames.max() < 70
        np.testing.assert_allclose(batch.time.phase, frames[:, 0] % 8 / 8)


class Clockwork(eqx.Module):
    def __call__(self, t, y, args):
        return args[0] + 0 * y


def test_the_time_of_day_advances_through_a_rollout(tmp_path):
    record = np.cumsum(np.cos(2 * np.pi * np.arange(-1, 79) / 8))[None, :, None, None] + np.zeros(4)
    task = task_of(tmp_path, record, {"frames_per_day": 8}, lambda *_, **__: Clockwork())
    model = dataclasses.replace(task.model, change=(1 / task.model.std[0],))
    np.testing.assert_allclose(model.rollout(record[0, 3], 20, hour=9), record[0, 4:24], atol=1e-4)
    scores = score(model, task.test, "64MiB", 8, 0)
    assert scores["rmse_at_8"] < 1e-4 and scores["nrmse"] < 1e-3 * scores["persistence_nrmse"]
    np.testing.assert_allclose(model.rollout(record[0, 3], 2), record[0, [3, 3]], atol=1e-5)


@pytest.mark.wide
def test_the_memory_of_an_update_holds_no_prediction_for_each_frame(tmp_path):
    field = functools.partial(nt.zoo.conv_field, width=1, depth=1)
    task = task_of(tmp_path, waves(1, 400, 0).repeat(256, 3), (), field, horizon=256, grow_steps=0)
    batch = jax.tree.map(jax.numpy.asarray, task.batches(1))
    step = eqx.filter_value_and_grad(lambda model, batch: task.loss(model, batch)[0].mean())
    budget = int(1.5 * batch.targets.nbytes)
    plan = nt.plan(step, task.model, batch, budget=budget, steps=1, strategy="stages")
    assert plan.predicted_bytes < budget and plan.loops[0].blocks


@pytest.mark.wide
@pytest.mark.parametrize(
    ("space", "model"),
    [((6, 4), "fourier_field"), ((4, 6, 4), "residual_field"), ((8,), "conv_potential")],
)
def test_other_models_and_dimensions_train_too(space, model, tmp_path):
    x = np.random.default_rng(0).normal(size=(5, 5, 2, *space)).cumsum(1)
    x[:, :, 1] = x[:, :1, 1]
    np.savez(tmp_path / "a.npz", x=x)
    keys = f"model={model} model.width=2 model.depth=1 task.horizon=1 steps=2 batch_size=2 ema=0.5"
    where = [f"data.path={tmp_path}/a.npz", f"run_dir={tmp_path}/run"]
    main(["train", "experiment=trajectories", "strategy=stages", *keys.split(), *where])
    model = nt.load(tmp_path / "run")
    # A channel that never changes is carried along as it is.
    np.testing.assert_allclose(model.rollout(x[0, 0], 2)[-1, 1], x[0, 0, 1], atol=1e-5)
    last = nt.load(snapshots.snapshot_path(tmp_path / "run", 2))
    assert eqx.tree_equal(last, model)
