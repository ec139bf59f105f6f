"""Metrics, callbacks, frozen and complex weights, and optimisers that need the loss."""

import json
import math

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import decay_batch, decay_loss, decay_model, flat, lines, losses, train

import node_train as nt
from node_train.report import write_report

BATCH = decay_batch(0)


def linear_loss(model, y0, *, adjoint):
    return decay_loss(lambda t, y, _: model["w"] @ y, y0, adjoint=adjoint)


@pytest.mark.wide
def test_metrics_and_validation_reach_the_log_the_terminal_the_board_and_the_report(
    tmp_path, capsys
):
    def loss(model, y0, *, adjoint):
        metrics = {"first": y0[:, 0], "../$<b>": 2, "nan": jnp.nan}
        return nt.Output(*decay_loss(model, y0, adjoint=adjoint), metrics=metrics)

    check = nt.Evaluation(lambda model, y: {"loss": jnp.full(len(y), 0.125)}, BATCH)
    train(tmp_path, 2, loss=loss, splits=2, validation=check, progress=True, tensorboard=True)
    expected = {"first": pytest.approx(decay_batch(2)[:, 0].mean()), "../$<b>": 2, "nan": None}
    assert lines(tmp_path / "steps.jsonl")[1]["metrics"] == expected
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "../$<b> 2, first" in last_line and "validation loss 0.125" in last_line
    board = next(tmp_path.glob("tensorboard/*")).read_bytes()
    assert b"metrics/first" in board and b"validation/loss" in board
    page = write_report(tmp_path)[0].read_text()
    assert "Metric: first" in page and "Validation loss" in page and "<b>" not in page


def test_the_report_describes_the_plan_as_the_terminal_does(tmp_path):
    plan = train(tmp_path, 1).plan
    page = write_report(tmp_path)[0].read_text()
    assert str(plan) in page


def test_on_step_sees_each_line_and_model_and_can_end_the_run(tmp_path):
    rows, models = [], []

    def watch(row, model):
        rows.append(row), models.append(model)
        return row["step"] == 3 or "a tracker's reply"

    result = train(tmp_path, 9, on_step=watch)
    assert rows == lines(tmp_path / "steps.jsonl") and len(rows) == 3
    assert (result.summary["status"], result.summary["steps"]) == ("stopped_early", 3)
    np.testing.assert_array_equal(flat(models[2]), flat(nt.load(tmp_path)))
    assert not np.array_equal(flat(models[1]), flat(models[2]))


def test_frozen_arrays_get_no_update_no_decay_and_no_optimiser_state(tmp_path):
    model = decay_model()
    spec = eqx.tree_at(lambda m: m.net.layers[0], jax.tree.map(lambda _: True, model), False)
    result = train(tmp_path, 3, trainable=spec, optimizer=optax.adamw(0.1, weight_decay=0.5))
    (first, last), before = nt.load(tmp_path).net.layers, model.net.layers
    np.testing.assert_array_equal(flat(first), flat(before[0]))
    assert (flat(last) != flat(before[1])).all()
    assert flat(result.optimizer_state).size == 2 * flat(last).size
    assert result.plan.parts["frozen arrays"] == flat(first).nbytes


@pytest.mark.wide
@pytest.mark.parametrize("trainable", [None, {"w": True, "upper": False}], ids=["default", "spec"])
def test_a_buffer_may_hold_inf(trainable):
    def loss(model, y0, *, adjoint):
        value, solution = linear_loss(model, y0, adjoint=adjoint)
        return jnp.minimum(value, model["upper"]), solution

    model = {"w": jnp.zeros((2, 2)), "upper": jnp.array(jnp.inf)}
    result = train(steps=3, model=model, loss=loss, trainable=trainable)
    assert result.summary["skipped_steps"] == 0 and result.model["upper"] == jnp.inf


def rotation_loss(rate, y0, *, adjoint):
    options = {"dt": 0.1, "solver": diffrax.Heun(), "throw": False, "adjoint": adjoint}
    solution = nt.solve(lambda t, y, _: rate * y, jnp.ones((), rate.dtype), [0, 1], **options)
    return jnp.abs(solution.ys[-1] - np.exp(0.5j - 0.2)) ** 2, solution


COMPLEX = pytest.mark.filterwarnings("ignore:Complex dtype support in Diffrax")
CONJUGATE = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))


@pytest.mark.wide
@COMPLEX
@pytest.mark.parametrize("first", [optax.identity(), CONJUGATE], ids=["plain", "conjugated"])
def test_complex_weights_descend_and_load(first, tmp_path):
    optimizer = optax.chain(first, optax.sgd(optax.linear_schedule(0, 0.3, 3)))
    keys = {"loss": rotation_loss, "optimizer": optimizer, "strategy": "auto"}
    train(tmp_path, 40, model=jnp.zeros((), jnp.complex64), **keys)
    assert complex(nt.load(tmp_path)) == pytest.approx(0.5j - 0.2, abs=1e-3)


@COMPLEX
def test_a_dtype_that_cannot_be_saved_is_refused_before_training(tmp_path, float64):
    with pytest.raises(ValueError, match="complex128, which a snapshot cannot hold"):
        train(tmp_path / "run", model=jnp.zeros((), jnp.complex128), loss=rotation_loss)
    assert not (tmp_path / "run").exists()


@pytest.mark.release
def test_lbfgs_with_splits_equals_optax_alone_inside_the_budget():
    optimizer, model = optax.lbfgs(), {"w": jnp.zeros((2, 2))}

    def value(model):
        return linear_loss(model, BATCH, adjoint=diffrax.RecursiveCheckpointAdjoint(11))[0].mean()

    @jax.jit
    def step(model, state):
        loss, grad = jax.value_and_grad(value)(model)
        changes, state = optimizer.update(grad, state, model, value=loss, grad=grad, value_fn=value)
        return optax.apply_updates(model, changes), state

    keys = {"model": model, "loss": linear_loss, "optimizer": optimizer, "batches": [BATCH]}
    result, state = train(steps=6, splits=2, budget="4MiB", **keys), optimizer.init(model)
    for _ in range(6):
        model, state = step(model, state)
    np.testing.assert_allclose(result.model["w"], model["w"], atol=1e-4)
    np.testing.assert_allclose(result.model["w"], -np.eye(2), atol=0.05)


@pytest.mark.wide
def test_reduce_on_plateau_sees_the_loss():
    optimizer = optax.chain(optax.sgd(0.0), optax.contrib.reduce_on_plateau(0.5, patience=2))
    assert train(steps=5, optimizer=optimizer, batches=[BATCH]).optimizer_state[1].scale == 0.25


@pytest.mark.release
def test_a_raised_max_steps_reaches_evaluation(tmp_path):
    def end(model, y0, adjoint=None):
        options = {"max_steps": 2, "throw": False, "solver": diffrax.Bosh3(), "batched": True}
        return nt.solve(lambda t, y, _: model["w"] @ y, y0, [0, 3], adjoint=adjoint, **options)

    def loss(model, y0, *, adjoint):
        solution = end(model, y0, adjoint)
        return jnp.mean(solution.ys**2), solution

    told = nt.Evaluation(lambda m, y, adjoint: {"loss": end(m, y, adjoint).ys[:, -1, 0]}, BATCH)
    untold = nt.Evaluation(lambda m, y: {"end": end(m, y).ys[:, -1, 0]}, BATCH)
    keys = {"model": {"w": -jnp.eye(2)}, "loss": loss, "max_steps_ceiling": 32}
    train(tmp_path, 2, validation=told, test=untold, **keys)
    metrics = json.loads((tmp_path / "summary.json").read_text())["metrics"]
    assert math.isfinite(metrics["test_end"])
    assert metrics["test_end"] == pytest.approx(metrics["validation_loss"])
    assert None not in losses(tmp_path)
