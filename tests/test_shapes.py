"""Arguments and batches whose shapes change."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import decay_batch, decay_loss, decay_model, events, flat, losses, train

import node_train as nt


def step(rate, batch, count, *, adjoint):
    def loss(rate):
        options = {"dt": 0.5, "solver": diffrax.Euler(), "adjoint": adjoint}
        return nt.solve(lambda t, y, _: rate * y, batch["x"], [0, 1], **options).ys[-1].sum()

    return jax.grad(loss)(rate)


@pytest.fixture
def plan():
    keys = {"budget": "8MiB", "strategy": "stages", "progress": False}
    return nt.plan(step, jnp.array(0.0), {"x": np.ones(8)}, 0, **keys)


@pytest.mark.wide
def test_each_new_shape_is_planned_once_and_many_are_warned_of(plan, capsys):
    for size in (8, 3, 8, 3, 4, 5):
        assert plan.step(jnp.array(0.0), {"x": np.ones(size)}, 0) == size
    said = capsys.readouterr().err
    assert said.count("`batch['x']` is float32[3] and not float32[8]") == 1
    with pytest.warns(UserWarning, match="Pad the arrays"):
        plan.step(jnp.array(0.0), {"x": np.ones(6)}, 0)
    with pytest.raises(nt.BudgetError):
        plan.step(jnp.array(0.0), {"x": np.ones(2**20)}, 0)


def test_an_argument_that_cannot_be_taken_is_named(plan):
    rate, batch = jnp.array(0.0), {"x": np.ones(8)}
    for args, message in [
        ((rate, batch, 1), "`count` is 1, but was planned as 0"),
        ((0.0, batch, 0), "`rate` is 0.0, but was planned as an array"),
        ((rate, {"y": np.ones(8)}, 0), "`batch` has another tree structure"),
        ((rate, batch), "takes 3 arguments"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.step(*args)


@pytest.mark.wide
def test_each_step_trains_on_its_own_batch_and_a_resume_is_exact(tmp_path):
    def batches(step):
        return decay_batch(step)[: (8, 8, 3)[step % 3]]

    models, keys = [decay_model()], {"batches": batches, "snapshot_every": 4, "splits": 2}
    whole = train(tmp_path, 8, on_step=lambda row, model: models.append(model), **keys)
    loss = jax.jit(lambda *args: decay_loss(*args, adjoint=None)[0].mean())
    expected = [loss(model, batches(step)) for step, model in enumerate(models[:-1], 1)]
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=1e-5)
    assert "float32[3, 2]" in events(tmp_path, "new_shape")[0]["message"]

    (tmp_path / "snapshots/step-000000008.safetensors").unlink()
    np.testing.assert_array_equal(
        flat(train(tmp_path, 8, resume=True, **keys).model), flat(whole.model)
    )


@pytest.mark.release
def test_batches_that_keep_changing_are_warned_of_and_never_share_a_call(tmp_path):
    sizes = [1, 1, 2, 3, 4, 5, 5]
    train(tmp_path, 7, batches=[decay_batch(0)[:n] for n in sizes], updates_per_call=4)
    assert [event["step"] for event in events(tmp_path, "new_shape")] == [2, 3, 4, 5]
    assert "keep changing shape" in events(tmp_path, "warning")[0]["message"]
    assert len(losses(tmp_path)) == 7


@pytest.mark.wide
def test_on_several_devices_a_short_batch_gives_one_devices_update(tmp_path):
    for devices in (1, 2):
        batches = [decay_batch(0), decay_batch(1)[:3]]
        train(tmp_path / str(devices), 4, batches=batches, devices=devices)
    np.testing.assert_allclose(losses(tmp_path / "2"), losses(tmp_path / "1"), rtol=1e-5)
