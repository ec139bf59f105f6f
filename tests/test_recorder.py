"""The writer of a run's folder, with made-up records."""

import json
import signal

import numpy as np
import pytest
from helpers import SOME_PLAN, disk, events, handling, lines, losses, requeue

import node_train as nt
from node_train.backend.cpu.memory import CpuMemory
from node_train.report.run import Run
from node_train.runs.recorder import Recorder
from node_train.runs.records import StepRecord
from node_train.runs.signals import StopSignals


def record(recorder, step, **figures):
    recorder.step(StepRecord(**{"step": step, "loss": step, "step_s": step} | figures))


def finish(recorder, steps):
    return recorder.finish(steps, CpuMemory(1))


def test_medians_leave_out_warm_ups_and_skips_and_the_report_reads_the_same_records(tmp_path):
    with Recorder(tmp_path, 9) as recorder:
        recorder.plan(0, SOME_PLAN)
        recorder.recording(0)
        for step in range(1, 10):
            record(recorder, step, warmup=step < 4, skipped=step == 9, loss=np.inf)
        summary = finish(recorder, 9)
    assert (summary.step_s_p25, summary.median_step_s, summary.step_s_p75) == (5, 6, 7)
    assert (summary.status, summary.median_data_s, summary.budget_bytes) == ("failed", None, 900)
    assert losses(tmp_path) == [None] * 9 and "stage" not in lines(tmp_path / "steps.jsonl")[0]
    run = Run.read(tmp_path)
    assert run.summary == summary and run.plan.parts == SOME_PLAN.parts


def test_a_resume_drops_what_was_logged_past_its_snapshot_and_keeps_the_later_model(tmp_path):
    with Recorder(tmp_path, 5) as recorder:
        recorder.plan(0, SOME_PLAN)
        recorder.recording(0)
        for step in range(1, 6):
            record(recorder, step)
            recorder.warn(step, "seen")
        recorder.save_snapshot({"weights": np.ones(2)}, {"step": 3})
        recorder.save_model(np.float32([5]), 5, 5)
    with Recorder(tmp_path, 5, resume=True) as recorder:
        recorder.recording(recorder.stored.step)
        recorder.save_model(np.float32([4]), 4, 4)
        summary = finish(recorder, 3)
    assert losses(tmp_path) == [1, 2, 3] and summary.median_step_s == 2
    assert [e["step"] for e in events(tmp_path, "warning") if e["message"] == "seen"] == [1, 2, 3]
    assert nt.load(tmp_path) == 5 and list(summary.unsaved) == ["model.safetensors"]


def test_the_logs_are_whole_once_there_is_room_again(tmp_path, capsys):
    with disk() as limit, Recorder(tmp_path, 9) as recorder:
        recorder.recording(0)
        for step in range(1, 10):
            limit(600 if step < 7 else None)  # Cuts the second line short.
            record(recorder, step)
            recorder.plan(step, SOME_PLAN)
            recorder.flush()
        assert finish(recorder, 9).unsaved == {}
    assert losses(tmp_path) == [event["step"] for event in events(tmp_path, "plan")]
    assert losses(tmp_path) == list(range(1, 10))
    assert "Could not write steps.jsonl" in capsys.readouterr().err


def test_a_signal_saves_before_it_takes_its_course(tmp_path):
    saved = []
    with Recorder(tmp_path, 9) as recorder, recorder.recording(0) as signals:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            recorder.interrupt(4, signals.received, lambda: saved.append(True))
        finish(recorder, 4)
    assert saved and json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"


def test_a_host_that_is_not_the_writer_leaves_nothing(tmp_path):
    with Recorder(tmp_path / "run", 1, resume=True, is_writer=False) as recorder:
        recorder.plan(0, SOME_PLAN)
        recorder.recording(0)
        record(recorder, 1)
        recorder.save_model(np.ones(1), 1, 1)
        assert finish(recorder, 1).median_step_s == 1
    assert not list(tmp_path.iterdir())


def test_both_signals_of_a_preemption_wait_and_only_a_repeated_one_acts_at_once():
    with handling(signal.SIGUSR2, requeue), StopSignals() as signals:
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.raise_signal(number)
        assert signals.received == signal.SIGTERM
        with pytest.raises(SystemExit, match="requeued"):
            signal.raise_signal(signal.SIGUSR2)


def test_a_user_signal_without_a_handler_is_held_only_under_slurm(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with handling(signal.SIGUSR1, signal.SIG_DFL):
        with StopSignals():
            assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        monkeypatch.setenv("SLURM_JOB_ID", "1")
        with StopSignals():
            assert callable(signal.getsignal(signal.SIGUSR1))
