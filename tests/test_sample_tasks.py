"""Image flows and classifiers of series: their densities, their invariances and their files."""

import functools
import tracemalloc

import diffrax
import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import KEY

import node_train as nt
from node_train.tasks import classification, image_flow, series_classification
from node_train.tasks.pixels import PixelMap

FIELD = functools.partial(nt.zoo.conv_field, width=4)
IMAGES = np.random.default_rng(0).integers(256, size=(40, 4, 6))
SERIES, LABELS = np.random.default_rng(0).normal(size=(40, 10, 2)), np.arange(40) % 2


def built(task, folder, arrays, field=FIELD, data=None, **keys):
    np.savez(folder / "data.npz", **arrays)
    keys |= {"integrator": nt.Integrator(diffrax.Midpoint(), dt=1.0), "batch_size": 4, "seed": 0}
    field = nt.zoo.neural_cde if task is series_classification else field
    return task.build(field=field, data={"path": folder / "data.npz", **(data or {})}, **keys)


def with_cell(x, index, value):
    x = x.astype(float)
    x[index] = value
    return x


@pytest.mark.wide
@pytest.mark.parametrize("builder", [nt.zoo.conv_field, nt.zoo.conv_potential])
def test_the_density_of_a_tiny_image_integrates_to_one(builder, tmp_path):
    x = np.random.default_rng(0).choice(8, (400, 1, 2), p=[0.65, *[0.05] * 7])
    field = functools.partial(builder, width=4)
    model = built(image_flow, tmp_path, {"x": x}, field, {"levels": 8}).model
    stronger = jax.tree.map(lambda x: 1.5 * x if eqx.is_array(x) else x, model.flow)
    model = eqx.tree_at(lambda model: model.flow, model, stronger)
    # The density jumps at each of the pixel map's knots, so the cells end there.
    edges = np.asarray(model.pixels.inverse(jax.numpy.arange(-8, 15, 0.1)), float)
    middles, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    grid = np.stack(np.meshgrid(middles, middles), -1)[:, :, None]
    assert widths @ np.exp(model.log_prob(grid)) @ widths == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shares", [[0.65, *[0.05] * 7], np.eye(8)[3], np.full(256, 1 / 256)])
def test_the_pixel_map_has_the_slope_and_the_inverse_that_it_claims(shares, float64):
    rng, levels = np.random.default_rng(0), len(shares)
    pixels = PixelMap.fitted(rng.choice(levels, 5000, p=shares), levels)
    x = rng.uniform(0, levels, 100)
    values, log_slopes = pixels(x)
    np.testing.assert_allclose((pixels(x + 1e-9)[0] - values) / 1e-9, np.exp(log_slopes), 1e-3)
    np.testing.assert_allclose(pixels.inverse(values), x, atol=1e-8)


@pytest.mark.parametrize("shape", [(4, 6), (3, 5, 6), (6, 8, 3)])
def test_images_come_and_go_in_the_shape_of_the_file(shape, tmp_path):
    arrays = {"x": np.random.default_rng(0).integers(256, size=(40, *shape)), "y": 7 * LABELS}
    model = built(image_flow, tmp_path, arrays, conditional=True).model
    assert jax.eval_shape(lambda: model.sample(5, key=KEY, label=7)).shape == (5, *shape)
    assert jax.eval_shape(lambda: model.log_prob(arrays["x"][:5], arrays["y"][:5])).shape == (5,)
    with pytest.raises(ValueError, match=r"Give label=, from \[0, 7\]"):
        model.log_prob(arrays["x"][0], 1)


def test_padding_and_points_on_a_straight_line_change_no_logit(tmp_path):
    model = built(series_classification, tmp_path, {"x": SERIES, "y": LABELS}).model
    x = with_cell(SERIES[0], 4, SERIES[0, [3, 5]].mean(0))
    forms = [
        np.pad(each, (edges, (0, 0)), constant_values=np.nan)
        for each, edges in [(x, (0, 5)), (x, (3, 2)), (with_cell(x, 4, np.nan), (0, 5))]
    ]
    *same, other, empty = jax.vmap(model)(np.stack([*forms, forms[0][::-1], np.nan * forms[0]]))
    np.testing.assert_allclose(same, [model(x)] * 3, atol=1e-5)
    assert np.abs(other - same[0]).max() > 1e-3 and np.isnan(empty).all()


def test_drop_removes_its_share_of_the_rows_that_were_seen():
    x = with_cell(SERIES, (0, slice(1, None)), np.nan).mT
    left = ~np.isnan(series_classification.dropped(x, 0.3, np.random.default_rng(0)))
    assert left.all(1).sum(1).tolist() == left.any(1).sum(1).tolist() == [1] + [7] * 39


@pytest.mark.parametrize(
    ("task", "arrays", "words"),
    [
        (image_flow, {"x": IMAGES / 255}, "'x': pixels must be whole numbers from 0 to 255"),
        (image_flow, {"x": IMAGES, "x_test": IMAGES + 256}, "'x_test'.*data.levels"),
        (image_flow, {"x": IMAGES[:, 0]}, r"axes of x, of shape \(40, 6\)"),
        (image_flow, {"x": IMAGES, "x_test": IMAGES[:, :2]}, "x and x_test differ"),
        (image_flow, {"x": with_cell(IMAGES, (3, 1, 1), np.nan)}, r"'x', index \[3, 1, 1\]"),
        (series_classification, {"x": with_cell(SERIES, 5, np.nan), "y": LABELS}, "5 is all NaN"),
        (series_classification, {"x": with_cell(SERIES, 5, np.inf), "y": LABELS}, "'x', index"),
        (series_classification, {"x": SERIES, "y": LABELS[1:]}, "y must hold one whole number"),
        (series_classification, {"x": SERIES}, "no array 'y'"),
    ],
)
def test_a_bad_file_is_refused_with_its_array_and_the_cause(task, arrays, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        built(task, tmp_path, arrays)


@pytest.mark.wide
@pytest.mark.parametrize("task", [classification, image_flow])
def test_a_data_set_of_bytes_is_never_held_as_floats(task, tmp_path):
    arrays = {"x": np.zeros((200_000, 28, 28), np.uint8), "y": np.arange(200_000) % 2}
    tracemalloc.start()
    built(task, tmp_path, arrays)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * arrays["x"].nbytes
