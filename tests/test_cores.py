"""Cores that share a batch. Which is faster is made up here, and measured in benchmarks/."""

import json

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import events, flat, losses, train

import node_train as nt
from node_train.training import cores

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
BUDGET = 64 * 2**20


def batch(step):
    return np.random.default_rng(step).normal(size=(32, 2))


def run(run_dir, steps=4, **keys):
    keys = {"strategy": "auto", "cores": 2, "batches": batch, "budget": BUDGET} | keys
    return train(run_dir, steps, snapshot_every=2, **keys)


def pretend(monkeypatch, shared_s):
    def timer(found, state, batch):
        return lambda: shared_s if found.update.devices.cores > 1 else 1.0

    monkeypatch.setattr(cores, "_timer", timer)
    # As in a long run.
    monkeypatch.setattr(cores, "_HOPED_GAIN", 1000)


def plan_of(run_dir):
    return json.loads((run_dir / "plan.json").read_text())


@pytest.mark.wide
def test_cores_give_one_cores_losses_in_one_budget_and_resume_bit_for_bit(tmp_path, monkeypatch):
    pretend(monkeypatch, 0.95)
    run(tmp_path / "one")
    pretend(monkeypatch, 0.5)
    whole = run(tmp_path / "two")
    one, two = plan_of(tmp_path / "one"), plan_of(tmp_path / "two")
    assert (one["cores"], two["cores"], two["devices"]) == (1, 2, 1)
    np.testing.assert_allclose(losses(tmp_path / "two"), losses(tmp_path / "one"), rtol=1e-4)
    assert two["budget_bytes"] == whole.summary["budget_bytes"] == BUDGET
    assert two["parts"]["parameters"] == 2 * one["parts"]["parameters"]
    assert two["parts"]["batch"] == one["parts"]["batch"]

    pretend(monkeypatch, 9.0)
    (tmp_path / "two/snapshots/step-000000004.safetensors").unlink()
    resumed = run(tmp_path / "two", resume=True)
    assert plan_of(tmp_path / "two")["cores"] == 2
    np.testing.assert_array_equal(flat(resumed.model), flat(whole.model))


@pytest.mark.wide
def test_samples_that_share_a_controller_stay_on_one_core(tmp_path, monkeypatch):
    def together(model, y0, *, adjoint):
        field = eqx.filter_vmap(model, in_axes=(None, 0, None))
        solution = nt.solve(field, y0, [0, 1], adjoint=adjoint, throw=False, max_steps=16)
        return (solution.ys[-1] ** 2).mean(axis=1), solution

    pretend(monkeypatch, 0.1)
    run(tmp_path, 2, loss=together)
    assert plan_of(tmp_path)["cores"] == 1


@pytest.mark.wide
def test_smaller_batches_leave_the_room_for_prefetching_as_it_is(tmp_path, monkeypatch):
    pretend(monkeypatch, 0.5)
    run(tmp_path, 3, batches=[batch(0)[:size] for size in (32, 24, 16)])
    plans = [event["plan"] for event in events(tmp_path, "plan")]
    assert [plan["cores"] for plan in plans] == [2, 2, 2]
    assert len({plan["parts"]["prefetched batches"] for plan in plans}) == 1
