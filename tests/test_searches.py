"""What a search over settings needs of a run: scores, trackers, shared programs and averages."""

import importlib.util
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import command, lines, train

import node_train as nt
from node_train.cli import jobs, main
from node_train.cli.experiment import build_optimizer


def linear(run_dir=None, steps=6, **keys):
    """Each update takes 1 off the weight."""
    problem = {"model": jnp.array(0.0), "loss": lambda w, x: w * x, "batches": [np.ones(1)]}
    return train(run_dir, steps, **{"optimizer": optax.sgd(1.0)} | problem | keys)


WEIGHT = nt.Evaluation(lambda w, x: {"loss": w * x}, np.ones(3))


def test_averaged_weights_are_validated_saved_and_resumed(tmp_path):
    averages, seen = [0.0], []
    for step in range(1, 7):
        averages.append(0.75 * averages[-1] - 0.25 * step)
    keys = {"ema": 0.75, "validation": WEIGHT, "validate_every": 2}
    linear(tmp_path, 3, **keys)
    result = linear(tmp_path, resume=True, on_step=lambda *x: seen.append(x), **keys)
    assert result.model == nt.load(tmp_path) == pytest.approx(averages[6])
    assert result.plan.parts["averaged weights"] == 4
    assert [float(model) for _, model in seen] == [-4, -5, -6]
    scores = [row.get("validation", {}).get("loss") for row, _ in seen]
    assert scores == [pytest.approx(averages[4]), None, pytest.approx(averages[6])]
    assert [row for row, _ in seen] == lines(tmp_path / "steps.jsonl")[3:]


def test_averaging_can_be_turned_on_and_off_in_a_resume(tmp_path):
    linear(tmp_path, 2)
    assert linear(tmp_path, 3, resume=True, ema=0.5).model == -2.5
    assert linear(tmp_path, 4, resume=True).model == -4


def test_a_random_score_does_not_depend_on_the_size_of_the_pieces():
    def measure(w, x, *, key):
        return {"loss": jax.random.uniform(key, x.shape)}

    def rows(batch_size):
        seen = []
        test = nt.Evaluation(measure, np.ones(7), lambda rows: seen.append(rows["loss"]) or {})
        linear(steps=1, batches=[np.ones(batch_size)], test=test)
        return seen[0].tolist()

    assert rows(2) == rows(7) and len(set(rows(2))) == 7


def optimiser(rate, **keys):
    config = {"optimizer": {"_target_": "optax.sgd", "learning_rate": rate}}
    return build_optimizer(dict.fromkeys(["clip", "warmup_steps", "decay_steps"]) | config | keys)


def test_runs_with_other_rates_compile_the_same_update_and_a_resume_takes_the_new_rate(tmp_path):
    first = linear(tmp_path, 2, optimizer=optimiser(0.5))
    second = linear(tmp_path, 3, optimizer=optimiser(0.125), resume=True)
    texts = [x.plan.step.compiled.as_text().partition("StackFrames")[2] for x in (first, second)]
    assert second.model == -1.125 and not any("0.125" in text for text in texts)
    assert [row["learning_rate"] for row in lines(tmp_path / "steps.jsonl")] == [0.5, 0.5, 0.125]


@pytest.mark.parametrize("rate", [0.5, {"_target_": "optax.constant_schedule", "value": 0.5}])
def test_the_logged_rate_is_the_one_that_was_applied(rate, tmp_path):
    result = linear(
        tmp_path, optimizer=optimiser(rate, decay_steps=4), tensorboard=True, test=WEIGHT
    )
    rates = [row["learning_rate"] for row in lines(tmp_path / "steps.jsonl")]
    assert result.model == pytest.approx(-sum(rates)) and rates[0] == 0.5 > 40 * rates[-1]
    (board,) = tmp_path.glob("tensorboard/*")
    for tag in b"learning_rate", b"gradient_norm", b"final/test_loss":
        assert tag in board.read_bytes()


TASK = """
import jax.numpy as jnp, numpy as np, node_train as nt
from node_train.tasks import Task

def build(**_):
    validation = nt.Evaluation(lambda w, x: {"loss": (w - x) ** 2}, np.ones(2))
    test = nt.Evaluation(lambda w, x: {"loss": 99 * x}, np.ones(2))
    stop = lambda row, model: row["step"] == 2
    loss = lambda w, x: (w - x) ** 2
    return Task(jnp.array(0.0), loss, [np.ones(1)], validation, test, on_step=stop)
"""
OWN_TASK = ["experiment=oscillator", "task._target_=own_task.build", "optimizer=sgd", "steps=9"]


def test_a_job_returns_its_validation_loss_and_a_task_can_stop_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_task.py").write_text(TASK)
    scores, run = [], jobs.run
    monkeypatch.setattr(jobs, "run", lambda *args: scores.append(run(*args)))
    main(["train", *OWN_TASK, "run_dir=run"])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("stopped_early", 2)
    assert scores == [pytest.approx((1 - float(nt.load("run"))) ** 2)]


@pytest.mark.release
@pytest.mark.skipif(not importlib.util.find_spec("optuna"), reason="needs the optuna extra")
def test_optuna_finds_the_best_of_four_trials(tmp_path):
    (tmp_path / "own_task.py").write_text(TASK)
    keys = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1"]
    rate = "optimizer.learning_rate=interval(0.01,0.3)"
    command("train", "--multirun", *OWN_TASK, *keys, rate, "run_dir=trials", cwd=tmp_path)
    summaries = [json.loads(x.read_text()) for x in tmp_path.glob("trials/*/summary.json")]
    losses = [summary["metrics"]["validation_loss"] for summary in summaries]
    (results,) = tmp_path.glob("runs/*/optimization_results.yaml")
    assert len(set(losses)) == 4 and f"best_value: {min(losses)}" in results.read_text()
