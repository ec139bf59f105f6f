"""What a least-squares fit keeps on disk, with stubs for its rounds."""

import contextlib
import errno
import shutil
import signal

import numpy as np
import pytest
from helpers import SOME_PLAN

import node_train as nt
from node_train.identification.least_squares.history import History
from node_train.identification.least_squares.simulator_cache import SimulatorCache
from node_train.runs import snapshots
from node_train.runs.recorder import Recorder


def fit(folder, after_round=lambda index: None, names="abc"):
    """Three rounds, each of which gives a better model, and then a final one."""
    with Recorder(folder, 99, resume=True) as recorder:
        history = History(recorder, SimulatorCache("1GiB", recorder), {})
        recorder.plan(0, SOME_PLAN)

        def compute():
            history.iteration("stub", 1.0, 1)
            return {"weights": np.array(history.step, np.float32)}

        with history.recording():
            for index, name in enumerate(names):
                history.keep(history.round(name, compute)["weights"], index + 1)
                after_round(index)
            history.keep(np.array(10, np.float32), 3)
            history.finish({})
        return history.summary.to_json()


def test_a_stored_round_answers_only_the_question_that_it_was_asked(tmp_path):
    fit(tmp_path)
    assert fit(tmp_path)["steps"] == 3
    assert fit(tmp_path, names="axc")["steps"] == 5


def test_a_resume_that_ends_while_it_retraces_its_rounds_leaves_the_finished_model(tmp_path):
    def refuse(index):
        raise nt.BudgetError("A later candidate does not fit.", 1)

    fit(tmp_path)
    for after_round in refuse, lambda index: signal.raise_signal(signal.SIGTERM):
        with pytest.raises((nt.BudgetError, SystemExit)):
            fit(tmp_path, after_round)
        assert nt.load(tmp_path) == 10


def test_an_interrupted_fit_keeps_its_best_model_so_far_and_goes_on(tmp_path):
    for expected in (1, 2):
        with contextlib.suppress(SystemExit):
            fit(tmp_path, lambda i, n=expected: i == n - 1 and signal.raise_signal(signal.SIGTERM))
        assert nt.load(tmp_path) == expected
    assert fit(tmp_path)["steps"] == 3 and nt.load(tmp_path) == 10


def test_a_model_without_snapshots_is_not_replaced(tmp_path):
    fit(tmp_path)
    shutil.rmtree(tmp_path / "snapshots")
    with pytest.raises(ValueError, match="no snapshot"):
        fit(tmp_path)


def test_a_fit_says_what_it_could_not_write_and_a_resume_writes_it(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "write_model", full)
        assert fit(tmp_path)["unsaved"] == {"model.safetensors": "No space left on device"}
    assert fit(tmp_path)["unsaved"] == {} and nt.load(tmp_path) == 10
