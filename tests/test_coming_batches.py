"""A run is planned for the largest batch that will come, and says if it cannot know that."""

import json
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import events, lines, train

import node_train as nt
from node_train.cli import main
from node_train.training.coming_batches import coming_batches


def shapes(found):
    return [(step, batch.shape) for step, batch in found.largest]


@pytest.mark.parametrize("largest", [1, 2, 37, 99, 100])
@pytest.mark.parametrize("is_list", [False, True])
def test_the_largest_batch_is_found_wherever_it_is(largest, is_list):
    def batch(step):
        return np.ones((4, 9 if step == largest else 1 + step % 3))

    batches = [batch(step) for step in range(1, 101)] if is_list else batch
    assert shapes(coming_batches(batches, batch(1), 0, 100)) == [(largest, (4, 9))]


def test_a_batch_with_fewer_but_longer_samples_is_kept_too():
    def batch(step):
        return np.ones((8, 2) if step < 5 else (2, 7))

    assert shapes(coming_batches(batch, batch(1), 0, 9)) == [(1, (8, 2)), (9, (2, 7))]


def test_a_loader_is_not_read_ahead_and_a_function_with_a_state_hardly():
    loader = (np.full(2, n) for n in range(100))

    class Source:
        def batch(self, step):
            return next(loader)

    first = next(loader)
    for batches in (loader, lambda _: next(loader), Source().batch):
        assert "Only the first batch" in coming_batches(batches, first, 0, 50).note
    assert next(loader)[0] == 1
    found = coming_batches(lambda step: np.tile(next(loader), step), first, 0, 50)
    assert shapes(found) == [(50, (100,))] and next(loader)[0] == 4


def test_a_function_that_waits_for_its_data_does_not_hold_up_the_start(monkeypatch):
    monkeypatch.setattr(sys.modules[coming_batches.__module__], "_LONGEST_CALL_S", 0.1)
    is_made = threading.Event()
    found = coming_batches(lambda step: is_made.wait(60) * np.ones(step), np.ones(1), 0, 50)
    is_made.set()
    assert shapes(found) == [(1, (1,))] and "Only the first batch" in found.note


def square(weight, batch):
    return jnp.mean((weight * batch) ** 2)


def growing(step):
    return np.ones((4, 2 if step < 5 else 2**18), np.float32)


def test_a_run_that_cannot_fit_is_refused_before_its_first_update(tmp_path):
    settings = {"model": jnp.ones(()), "loss": square, "batches": growing}
    with pytest.raises(nt.BudgetError, match=r"step 6 will hold float32\[4, 262144\]") as refusal:
        train(tmp_path / "refused", budget="8MiB", **settings)
    assert not (tmp_path / "refused/steps.jsonl").exists()

    result = train(tmp_path / "run", budget=refusal.value.minimum_bytes, **settings)
    assert [event["step"] for event in events(tmp_path / "run", "plan")] == [0, 0]
    named = [(x["step"], x["batch"]) for x in lines(tmp_path / "run/steps.jsonl") if "batch" in x]
    assert named == [(1, "float32[4, 2]"), (5, "float32[4, 262144]")]
    assert result.summary["predicted_bytes"] == result.plan.predicted_bytes > 2**24


TASK = """
import jax.numpy as jnp, numpy as np
from node_train.tasks import Task

def build(*, field, integrator, batch_size, seed):
    batches = lambda step: np.ones((4, 2 if step < 500 else 2**18), "f4")
    return Task(jnp.ones(()), lambda weight, x: jnp.mean((weight * x) ** 2), batches)
"""


@pytest.mark.wide
def test_a_dry_run_and_a_sweep_go_by_the_largest_batch_of_the_whole_experiment(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "growing_task.py").write_text(TASK)
    (tmp_path / "mine/experiment").mkdir(parents=True)
    config = "# @package _global_\ntask:\n  _target_: growing_task.build\nsteps: 600\n"
    (tmp_path / "mine/experiment/growing.yaml").write_text(config)
    own = ["--config-dir", "mine", "experiment=growing"]
    with pytest.raises(SystemExit, match="step 600 will hold"):
        main(["plan", *own, "largest_batch=false", "budget=8MiB"])
    main(["sweep", *own, "budgets=[8MiB,64MiB]", "baseline=false", "run_dir=sweep"])
    tight, ample = json.loads((tmp_path / "sweep/sweep.json").read_text())["rows"]
    assert tight["fits"] is False and ample["fits"]
    assert lines(tmp_path / "sweep" / ample["run"] / "steps.jsonl")[0]["batch"].endswith("262144]")
