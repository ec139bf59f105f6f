"""What a classifier sees of its file: every row, the levels, and all of the digits."""

import dataclasses
import functools

import diffrax
import jax
import numpy as np
import pytest

import node_train as nt
from node_train.tasks import classification, series_classification
from node_train.tasks.levels import features_of, fitted_levels

SERIES, LABELS = np.random.default_rng(0).normal(size=(40, 8, 2)), np.arange(40) % 2
MIDPOINT = nt.Integrator(diffrax.Midpoint(), dt=1.0)
FIELDS = {
    classification: functools.partial(nt.zoo.conv_field, width=2),
    series_classification: functools.partial(nt.zoo.neural_cde, hidden=3, width=4),
}


@pytest.fixture
def built(tmp_path):
    def built(task, x, integrator=MIDPOINT):
        np.savez(tmp_path / "data.npz", x=x, y=LABELS)
        data = {"path": tmp_path / "data.npz", "axes": "nlc"}
        return task.build(
            field=FIELDS[task], integrator=integrator, batch_size=4, seed=0, data=data
        )

    return built


@pytest.mark.parametrize(
    "integrator",
    [
        nt.Integrator(diffrax.Midpoint(), dt=2.0),
        pytest.param(nt.Integrator(diffrax.Euler(), dt=100.0), marks=pytest.mark.wide),
        pytest.param(nt.Integrator(diffrax.Bosh3(), rtol=0.1, atol=0.1), marks=pytest.mark.wide),
    ],
)
def test_the_cde_itself_reads_every_row(integrator, built):
    model = dataclasses.replace(built(series_classification, SERIES, integrator).model, levels=None)
    # The last series has no spike.
    logits = np.asarray(jax.vmap(model)(3 * np.eye(31, 30)[..., None] * np.ones(2)))
    assert np.abs(logits[:-1] - logits[-1]).max(1).min() > 1e-5


@pytest.mark.parametrize("task", FIELDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_channel_is_not_divided_by_its_rounding_error(task, dtype, built):
    x = SERIES.astype(dtype)
    x[..., 1] = 0.1
    x[::2, :, 1] = np.nextafter(dtype(0.1), dtype(1))
    assert built(task, x).model.std[1] == 1


@pytest.mark.parametrize("task", FIELDS)
def test_data_far_from_zero_keep_their_digits(task, built):
    offset = np.array([4.5e6, -3e9])
    near, far = (built(task, 0.1 * SERIES + shift) for shift in (0, offset))
    assert near.model.origin == ()

    def seen(task, x):
        return x.astype(np.float32) - np.array(task.model.mean)[:, None]

    for x_of in (lambda task: task.batches(1).x, lambda task: task.test.data.x):
        np.testing.assert_allclose(seen(far, x_of(far)), seen(near, x_of(near)), atol=1e-5)
    one, moved = 0.1 * SERIES[0], 0.1 * SERIES[0] + offset
    one, moved = (one.T, moved.T) if task is classification else (one, moved)
    np.testing.assert_allclose(far.model(moved), near.model(one), atol=1e-3)
    with pytest.raises(ValueError, match="already rounded this input"):
        jax.vmap(far.model)(moved[None])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("telling", ["mean", "spread"])
def test_the_linear_model_tells_classes_by_their_means_or_spreads(telling, classes):
    y, x = np.arange(200) % classes, np.random.default_rng(0).normal(size=(200, 60, 2))
    x[..., 0] = x[..., 0] + y[:, None] if telling == "mean" else x[..., 0] * 2.0 ** y[:, None]
    x[::2, 40:] = np.nan
    levels = fitted_levels(np.asarray(jax.vmap(features_of)(x[:100])), y[:100], classes)
    assert np.mean(jax.vmap(levels)(x[100:]).argmax(1) == y[100:]) > 0.95


def test_the_linear_model_starts_even_from_one_series_of_each_class():
    levels = fitted_levels(np.asarray(jax.vmap(features_of)(SERIES[:3])), np.arange(3), 4)
    assert np.isfinite(levels(SERIES[0])).all()
