"""Solves that fail or grow, and devices that run out of memory."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    MEASURES_MEMORY,
    decay_batch,
    decay_loss,
    decay_model,
    events,
    flat,
    lines,
    train,
)

import node_train as nt
from node_train.planning.executable import Executable
from node_train.training.batches import Inputs


def test_a_nan_leaves_the_weights_and_the_optimiser_untouched_and_is_named(tmp_path):
    clean = [decay_batch(step) for step in range(3)]
    bad = decay_batch(9)
    bad[5, 0] = np.nan
    result = train(tmp_path, 4, batches=[*clean[:2], bad, clean[2]])
    np.testing.assert_array_equal(flat(result.model), flat(train(steps=3, batches=clean).model))
    record = lines(tmp_path / "steps.jsonl")[2]
    assert (record["skipped"], record["loss"], record["failed_samples"]) == (True, None, [5])
    assert result.summary["skipped_steps"] == 1


def test_a_finite_loss_with_a_nan_gradient_is_no_update(tmp_path):
    def loss(model, y0, *, adjoint):
        value, solution = decay_loss(model, y0, adjoint=adjoint)
        return value + jnp.sqrt(0 * value), solution

    with pytest.raises(nt.TrainingError, match=r"3 updates in a row failed.*learning rate"):
        train(tmp_path, 9, loss=loss, max_failures=3)
    np.testing.assert_array_equal(flat(nt.load(tmp_path)), flat(decay_model()))


def rotation_loss(model, batch, *, adjoint, max_steps=64):
    """Each sample turns at its own rate, which sets how many steps it takes."""

    def one(y0, rate):
        def field(t, y, _):
            return rate * y[::-1] * jnp.array([[1.0], [-1]]) + model["gain"] * jnp.sin(y)

        options = {"solver": diffrax.Bosh3(), "saveat": diffrax.SaveAt(t1=True), "throw": False}
        return nt.solve(
            field, y0, [0, 1], rtol=1e-3, atol=1e-3, max_steps=max_steps, adjoint=adjoint, **options
        )

    solution = jax.vmap(one)(*batch)
    return jnp.mean(solution.ys**2, axis=(1, 2, 3)), solution


ROTATION = {"model": {"gain": jnp.array(0.1)}, "loss": rotation_loss, "optimizer": optax.sgd(1e-3)}


def test_one_unsolvable_sample_is_named_although_its_loss_is_finite(tmp_path):
    def batches(step):
        return np.ones((4, 2, 1)), np.array([1, 1, 500 if step == 2 else 1, 1.0])

    train(tmp_path, 3, batches=batches, **ROTATION)
    records = lines(tmp_path / "steps.jsonl")
    assert [r["skipped"] for r in records] == [False, True, False]
    assert (records[1]["skip_reason"], records[1]["failed_samples"]) == ("solve_failed", [2])
    assert "max_steps=64" in events(tmp_path, "warning")[0]["message"]


@pytest.mark.release
def test_solves_that_grow_tenfold_finish_in_budget_with_few_plans(tmp_path):
    def batches(step):
        return np.ones((1, 2, 4096)), np.array([4 * 1.1**step])

    result = train(
        tmp_path, 32, batches=batches, budget="12MiB", max_steps_ceiling=1024, **ROTATION
    )
    records, plans = lines(tmp_path / "steps.jsonl"), events(tmp_path, "plan")
    assert records[-1]["solver_steps_max"] > 10 * records[0]["solver_steps_max"]
    assert result.summary["skipped_steps"] == 0
    assert 1 <= len(plans) - 1 <= 4
    assert any("Raising max_steps from 64 to 256" in (plan["message"] or "") for plan in plans)
    assert max(r["predicted_bytes"] for r in records) <= 12 * 2**20
    if MEASURES_MEMORY:
        assert 0 < result.summary["peak_bytes"] <= 12 * 2**20


@pytest.mark.wide
def test_running_out_of_memory_falls_back_to_a_smaller_plan(tmp_path, monkeypatch):
    call, limits = Executable.__call__, []

    def crowded(self, *args):
        # Another program takes some of the device after the third step.
        if isinstance(args[-1], Inputs) and int(np.asarray(args[-1].control)[0, 0, 0]) > 3:
            limits.append(0.8 * self.footprint.predicted_bytes)
            if self.footprint.predicted_bytes > limits[0]:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return call(self, *args)

    monkeypatch.setattr(Executable, "__call__", crowded)
    result = train(tmp_path, 6, batches=[(np.ones((1, 2, 2**15)), np.array([9.0]))], **ROTATION)
    assert (result.summary["status"], result.summary["skipped_steps"]) == ("finished", 0)
    assert events(tmp_path, "out_of_memory")[0]["predicted_bytes"] > result.plan.predicted_bytes
    assert "ran out of memory although" in events(tmp_path, "plan")[1]["message"]
