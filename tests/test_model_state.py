"""Models whose forward pass changes them: running statistics and random counters."""

import os
import signal
import subprocess
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, decay_batch, decay_loss, decay_model, events, flat, losses, train

import node_train as nt

OPTIMIZER = optax.adamw(0.02, weight_decay=0.1)


def normalised_model():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", momentum=0.5, mode="batch")
    return decay_model(), norm, state


def normalised_loss(model, y0, *, adjoint):
    field, norm, state = model
    y0, state = jax.vmap(norm, (0, None), (0, None), axis_name="batch")(y0 + 5, state)
    return nt.Output(*decay_loss(field, y0, adjoint=adjoint), model=(field, norm, state))


def train_normalised(run_dir=None, steps=8, **keys):
    problem = {"model": normalised_model(), "loss": normalised_loss, "optimizer": OPTIMIZER}
    return train(run_dir, steps, **problem | keys)


def arrays(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(eqx.filter(model, eqx.is_array))])


@pytest.mark.wide
def test_batch_norm_equals_a_hand_written_loop_and_loads(tmp_path):
    @eqx.filter_jit
    def step(nets, state, optimiser_state, batch):
        def loss(nets):
            adjoint = diffrax.RecursiveCheckpointAdjoint(11)
            output = normalised_loss((*nets, state), batch, adjoint=adjoint)
            return output.value.mean(), output.model[2]

        grads, state = eqx.filter_grad(loss, has_aux=True)(nets)
        params = eqx.filter(nets, eqx.is_inexact_array)
        changes, optimiser_state = OPTIMIZER.update(grads, optimiser_state, params)
        return eqx.apply_updates(nets, changes), state, optimiser_state

    *nets, state = normalised_model()
    optimiser_state = OPTIMIZER.init(eqx.filter(nets, eqx.is_inexact_array))
    for number in range(1, 9):
        nets, state, optimiser_state = step(nets, state, optimiser_state, decay_batch(number))

    result = train_normalised(tmp_path)
    np.testing.assert_allclose(arrays(result.model), arrays((*nets, state)), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(arrays(result.optimizer_state), arrays(optimiser_state), atol=1e-5)
    _, norm, loaded_state = eqx.nn.inference_mode(nt.load(tmp_path))
    np.testing.assert_array_equal(arrays(loaded_state), arrays(result.model[2]))
    assert np.abs(norm(jnp.full(2, 5.0), loaded_state)[0]).max() < 0.5


def killed_at_step_five(run_dir):
    def kill(row, model):
        if row["step"] == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    train_normalised(run_dir, snapshot_every=3, on_step=kill)


@pytest.mark.release
def test_a_killed_batch_norm_run_resumes_bit_for_bit(tmp_path):
    code = "import conftest, sys, test_model_state as t; t.killed_at_step_five(sys.argv[1])"
    command = [sys.executable, "-c", code, tmp_path / "killed"]
    assert subprocess.run(command, cwd=ROOT / "tests").returncode == -signal.SIGKILL
    whole = train_normalised(tmp_path / "whole")
    resumed = train_normalised(tmp_path / "killed", resume=True)
    assert events(tmp_path / "killed", "plan")[-1]["step"] == 3
    assert losses(tmp_path / "killed") == losses(tmp_path / "whole")
    np.testing.assert_array_equal(arrays(resumed.model), arrays(whole.model))


def averaging_loss(model, y0, *, adjoint):
    after = model | {"mean": 0.5 * (model["mean"] + y0.mean()), "count": model["count"] + 1}
    return nt.Output(*decay_loss(model["field"], y0, adjoint=adjoint), model=after)


@pytest.mark.wide_cases("{'updates_per_call': 3}-1.5-2", "{'splits': 2}-2.1875-4")
@pytest.mark.parametrize(
    ("options", "mean", "count"),
    [
        ({}, 1.5, 2),
        ({"updates_per_call": 3}, 1.5, 2),
        ({"devices": 2}, 1.5, 2),
        # Each half in turn: 0.5, 1.75, 1.375 and 2.1875.
        ({"splits": 2}, 2.1875, 4),
    ],
    ids=str,
)
def test_plain_arrays_carry_over_unless_the_update_is_skipped(options, mean, count):
    good = np.repeat([1.0, 3.0], 8).reshape(8, 2)
    model = {"field": decay_model(), "mean": jnp.zeros(()), "count": jnp.array(0)}
    keys = {"model": model, "loss": averaging_loss, "optimizer": OPTIMIZER}
    result = train(steps=3, batches=[good, good * np.nan, good], **keys, **options)
    assert (result.model["mean"], result.model["count"]) == (mean, count)
    assert ("the model has state" in str(result.plan)) == ("splits" in options)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(2, 2, rngs=rngs)
        self.norm, self.drop = (
            nnx.BatchNorm(2, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )


@pytest.mark.wide
def test_flax_nnx_draws_new_masks_keeps_statistics_and_resumes(tmp_path):
    def loss(net, y0, *, adjoint):
        y0 = net.drop(net.norm(y0 + 5))
        mask = (y0 == 0).ravel() @ 2.0 ** jnp.arange(y0.size)
        value, solution = decay_loss(lambda t, y, _: net.linear(y), y0, adjoint=adjoint)
        return nt.Output(value, solution, {"mask": mask}, net)

    def run(**options):
        masks = []
        keys = {"model": Net(), "loss": loss, "optimizer": OPTIMIZER, "snapshot_every": 4}
        watch = lambda row, _: masks.append(row["metrics"]["mask"])  # noqa: E731
        return train(tmp_path, 8, on_step=watch, **keys, **options).model, masks

    net, masks = run()
    assert len(set(masks)) == 8 and np.abs(net.norm.mean[...] - 5).max() < 0.5
    (tmp_path / "snapshots/step-000000008.safetensors").unlink()
    resumed, later_masks = run(resume=True)
    assert later_masks == masks[4:]
    np.testing.assert_array_equal(flat(resumed), flat(net))
    np.testing.assert_array_equal(flat(nt.load(tmp_path, like=Net())), flat(net))


def test_state_returned_beside_the_solution_is_refused():
    def loss(model, y0, *, adjoint):
        output = normalised_loss(model, y0, adjoint=adjoint)
        return output.value, (output.solution, output.model[2])

    with pytest.raises(ValueError, match=r"nt\.Output"):
        train_normalised(loss=loss)


@pytest.mark.wide
def test_what_would_be_dropped_is_warned_of(capsys):
    def loss(model, y0, *, adjoint):
        output = normalised_loss(model, y0, adjoint=adjoint)
        return output.value, (output.solution, {"mae": output.value})

    train_normalised(steps=1, loss=loss)
    said = capsys.readouterr().err
    assert "state that training never updates" in said and "they are dropped" in said


@pytest.mark.wide
def test_a_weight_that_the_loss_returns_changed_is_still_trained(capsys):
    def loss(model, y0, *, adjoint):
        zeros = jax.tree.map(jnp.zeros_like, model)
        return nt.Output(*decay_loss(model, y0, adjoint=adjoint), model=zeros)

    np.testing.assert_array_equal(flat(train(loss=loss).model), flat(train().model))
    assert "leave them out of `trainable`" in capsys.readouterr().err
