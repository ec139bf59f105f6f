import errno
import json
import os
import shutil
import signal
import threading
import time

import jax
import numpy as np
import optax
import pytest
from helpers import (
    QUICK,
    ROOT,
    decay_batch,
    decay_loss,
    decay_model,
    disk,
    events,
    flat,
    handling,
    losses,
    requeue,
    train,
)

import node_train as nt
from node_train.cli import main
from node_train.report import write_report
from node_train.runs import snapshots, structure
from node_train.runs.folder import claimed
from node_train.tasks import Integrator


def noisy_loss(model, y0, *, adjoint, key):
    return decay_loss(model, y0 + 0.1 * jax.random.normal(key, y0.shape), adjoint=adjoint)


# A list of three, so that resuming has to find its place in an epoch.
RUN = {"loss": noisy_loss, "batches": [decay_batch(n) for n in range(3)], "snapshot_every": 2}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(folder, 10, **RUN)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def assert_same(run, whole):
    assert losses(run) == losses(whole)
    np.testing.assert_array_equal(flat(nt.load(run)), flat(nt.load(whole)))


def test_damaged_snapshots_fall_back_and_the_run_ends_the_same(whole, copy):
    names = sorted((copy / "snapshots").iterdir())
    assert [name.stem for name in names] == [f"step-{step:09d}" for step in (6, 8, 10)]
    names[2].write_bytes(names[2].read_bytes()[:-9])
    names[1].write_bytes(names[1].read_bytes()[:-1] + b"\x7f")
    with open(copy / "steps.jsonl", "a") as log:
        log.write('{"version": 1, "st')
    train(copy, 10, resume=True, **RUN)
    assert_same(copy, whole)
    assert events(copy, "changed") == []
    assert sum("damaged" in event["message"] for event in events(copy, "warning")) == 2


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_the_run_continues_exactly(whole, tmp_path, number, raised):
    def batches(step):
        if step == 6:
            os.kill(os.getpid(), number)
        return decay_batch((step - 1) % 3)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        train(tmp_path, 10, **RUN | {"batches": map(batches, range(1, 11)), "snapshot_every": 99})
    signal.signal(signal.SIGINT, previous)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "interrupted" and summary["steps"] < 10
    assert (tmp_path / f"snapshots/step-{summary['steps']:09d}.safetensors").exists()
    train(tmp_path, 10, resume=True, **RUN)
    assert_same(tmp_path, whole)


def test_a_full_disk_spares_the_last_snapshot_and_training_goes_on(copy, monkeypatch):
    sync, before = os.fsync, {path: path.read_bytes() for path in copy.glob("snapshots/*")}

    def full(descriptor):
        if list(copy.glob("snapshots/*.partial")):
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    result = train(copy, 14, resume=True, **RUN)
    assert result.summary["steps"] == 14 and list(result.summary["unsaved"]) == ["snapshots"]
    assert {path: path.read_bytes() for path in copy.glob("snapshots/*")} == before
    np.testing.assert_array_equal(flat(nt.load(copy)), flat(result.model))
    assert "No space left" in events(copy, "warning")[0]["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": decay_model(5)}, r"layers\.0\.bias was float32\[4\] and is now float32\[5\]"),
        ({"seed": 1}, "seed was 0"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(whole, copy, change, message):
    with pytest.raises(ValueError, match=message):
        train(copy, 12, resume=True, **RUN | change)
    assert_same(copy, whole)


def test_two_writers_cannot_share_a_folder(copy):
    with (
        claimed(copy, continues="plan.json", remedy=""),
        pytest.raises(FileExistsError, match="Another process"),
    ):
        train(copy, 12, resume=True, **RUN)


def test_a_run_stored_in_format_1_still_loads_reports_and_resumes(tmp_path):
    """Never write this run again: it stands for what users have on disk."""
    stored = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    expected = json.loads((ROOT / "tests/stored/format-1.json").read_text())
    np.testing.assert_allclose(nt.load(stored)(0.5, jax.numpy.ones(2)), expected["rate"], rtol=1e-3)
    assert "Median step" in write_report(stored)[0].read_text()
    train(stored, 8, resume=True, strategy="stages")
    np.testing.assert_allclose(losses(stored), expected["losses"], rtol=1e-3)


def test_a_newer_format_is_refused(copy):
    (copy / "plan.json").write_text('{"version": 99}')
    with pytest.raises(ValueError, match="Upgrade node_train"):
        write_report(copy)


def test_resuming_below_the_stored_step_with_another_budget_loses_nothing(whole, copy):
    assert (
        train(copy, 4, resume=True, budget="16MiB", **RUN | {"strategy": "auto"}).summary["steps"]
        == 10
    )
    assert_same(copy, whole)


def test_a_resume_from_python_logs_another_rate_and_other_data(copy):
    keys = RUN | {"optimizer": optax.adam(0.5), "batches": [decay_batch(n) for n in (0, 1, 7)]}
    train(copy, 11, resume=True, **keys)
    assert "learning rate" in events(copy, "changed")[0]["message"]
    assert "The data changed (the batches)" in events(copy, "warning")[0]["message"]


def test_a_field_that_a_class_has_gained_takes_its_default():
    old = structure.describe(Integrator(max_steps=9))
    assert old["module"] == "node_train.tasks.integrator:Integrator"
    del old["fields"]["rtol"]
    assert structure.rebuild(old, {}) == Integrator(max_steps=9)
    assert not list(structure.differences(old, structure.describe(Integrator(max_steps=9))))
    assert list(structure.differences(old, structure.describe(Integrator(rtol=0.1, max_steps=9))))


def test_a_disk_that_stays_full_does_not_cost_the_model(whole, tmp_path, capsys):
    with disk() as limit:
        result = train(tmp_path, 10, on_step=lambda row, _: row["step"] == 5 and limit(0), **RUN)
    np.testing.assert_array_equal(flat(result.model), flat(nt.load(whole)))
    assert {"model.safetensors", "summary.json", "steps.jsonl"} < set(result.summary["unsaved"])
    assert "does not hold the resulting model" in capsys.readouterr().err
    train(tmp_path, 10, resume=True, **RUN)
    assert_same(tmp_path, whole)


def test_a_command_that_cannot_write_its_model_fails(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(snapshots, "write_model", full)
    with pytest.raises(SystemExit, match=r"model\.safetensors \(No space left"):
        main(["train", *QUICK, "strategy=stages", "steps=1", f"run_dir={tmp_path / 'run'}"])
    assert "Saved" not in capsys.readouterr().out


def test_a_model_without_snapshots_is_not_replaced_by_a_fresh_one(whole, copy):
    shutil.rmtree(copy / "snapshots")
    with pytest.raises(ValueError, match=r"no snapshot.*init_from"):
        train(copy, 20, resume=True, **RUN)
    assert_same(copy, whole)


def test_a_model_is_not_replaced_by_one_from_an_earlier_snapshot(whole, copy):
    for step in (8, 10):
        (copy / f"snapshots/step-{step:09d}.safetensors").unlink()
    with pytest.raises(ValueError, match="Set steps to 10 or more"):
        train(copy, 9, resume=True, **RUN)
    stopped = train(copy, 10, resume=True, on_step=lambda row, model: True, **RUN)
    assert list(stopped.summary["unsaved"]) == ["model.safetensors"]
    np.testing.assert_array_equal(flat(nt.load(copy)), flat(nt.load(whole)))


@pytest.mark.wide
def test_the_best_model_is_judged_by_the_validation_of_the_resumed_run(whole, copy):
    def best_step(steps, offset=None, sign=1):
        def measure(model, y0):
            return {"loss": offset + sign * decay_loss(model, y0, adjoint=None)[0]}

        validation = None if offset is None else nt.Evaluation(measure, decay_batch(99))
        result = train(copy, steps, resume=True, validation=validation, **RUN)
        np.testing.assert_array_equal(flat(nt.load(copy)), flat(result.model))
        return result.summary["best_step"]

    # By this measure training does harm, so the model that the run had finished with stays.
    assert best_step(12, offset=0, sign=-1) == 10
    # This one's scores are all higher than the stored one, although they fall.
    assert best_step(14, offset=5) == 14
    assert best_step(16) is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_saves_while_the_loader_is_stalled(tmp_path, number):
    released, seen = threading.Event(), []

    def batches(step):
        if step == 4:
            while len(seen) < 3:
                time.sleep(0.01)
            time.sleep(0.1)
            os.kill(os.getpid(), number)
            assert released.wait(20), "The run went on waiting."
        return decay_batch(step)

    def saved_then_requeue(*arguments):
        released.set()
        assert (tmp_path / "snapshots/step-000000003.safetensors").exists()
        requeue(*arguments)

    with handling(number, saved_then_requeue), pytest.raises(SystemExit, match="requeued"):
        loader = map(batches, range(1, 10))
        train(tmp_path, 9, batches=loader, on_step=lambda row, model: seen.append(row))
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"


def test_a_profile_that_cannot_be_written_does_not_end_the_run(tmp_path, monkeypatch):
    def full():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: No space left on device")

    monkeypatch.setattr(jax.profiler, "start_trace", lambda folder: None)
    monkeypatch.setattr(jax.profiler, "stop_trace", full)
    summary = train(tmp_path, 4, profile_steps=[2, 2], **RUN).summary
    assert summary["steps"] == 4 and list(summary["unsaved"]) == ["profile"]
