"""Files under other names, with their axes in another order, or with a part in other units."""

import numpy as np
import pytest

from node_train.data import labelled
from node_train.identification.parts import whole_parts
from node_train.identification.scaling import Scaling
from node_train.tasks.samples import three_parts

RNG, LABELS = np.random.default_rng(0), np.arange(60) % 2
NOISE, WALKS = RNG.normal(size=(60, 30, 3)), RNG.normal(size=(60, 30, 3)).cumsum(1)
# These have more channels than rows.
WIDE = RNG.normal(size=(60, 16, 40)).cumsum(1)
PADDED = np.where(
    np.arange(6)[:, None] <= LABELS[:, None, None] + 3, NOISE.reshape(60, 6, 15), np.nan
)
PADDED[::4, 3:] = np.nan


@pytest.fixture
def read(tmp_path):
    def read(arrays, **keys):
        np.savez(tmp_path / "data.npz", **arrays)
        how = {"layouts": labelled.SERIES, "has_gaps": True}
        return labelled.read_labelled(tmp_path / "data.npz", **how | keys)

    return read


@pytest.fixture
def parts(tmp_path):
    def parts(arrays, **keys):
        np.savez(tmp_path / "data.npz", **arrays)
        data = {"path": tmp_path / "data.npz", "observed": "y", "dt": 1}
        return whole_parts(data | keys, 0, 0, True)

    return parts


@pytest.mark.parametrize(
    "x", [NOISE, WALKS, WIDE, PADDED], ids=["noise", "walks", "wide", "padded"]
)
def test_series_are_read_with_their_times_first_and_refused_with_them_last(x, read, parts):
    np.testing.assert_array_equal(read({"x": x, "y": LABELS}).train.x, x.mT)
    with pytest.raises(ValueError, match=r"data\.axes=ncl"):
        read({"x": x.mT, "y": LABELS})
    np.testing.assert_array_equal(read({"x": x.mT, "y": LABELS}, axes="ncl").train.x, x.mT)
    assert len(parts({"y": x})["training"].observed_names) == x.shape[2]
    with pytest.raises(ValueError, match=r"y\.transpose\(0, 2, 1\)"):
        parts({"y": x.mT})


@pytest.mark.parametrize("name", ["x_test", "x_val"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x / 255,
        lambda x: 2.54 * x,
        lambda x: 1.8 * x + 32,
        lambda x: x + np.array([0, 273, 0]),
    ],
)
def test_a_held_out_part_in_other_units_is_refused(convert, name, read):
    x = 20 + NOISE
    arrays = {"x": x[:40], "y": LABELS[:40], name: convert(x[40:]), f"y{name[1:]}": LABELS[40:]}
    with pytest.raises(ValueError, match=f"{name} is on another scale than x"):
        read(arrays)
    assert len(read(arrays, any_scale=True).by_name[name].x) == 20


@pytest.mark.parametrize("count", [1, 3, 20])
def test_a_small_part_in_the_same_units_is_read(count, read):
    x = WALKS * np.random.default_rng(1).lognormal(size=(60, 1, 1))
    arrays = {"x": x[count:], "y": LABELS[count:], "x_test": x[:count], "y_test": LABELS[:count]}
    assert len(read(arrays).test.x) == count


@pytest.mark.parametrize("convert", [lambda x: 10 * x, lambda x: x / 1000, lambda x: x + 273])
def test_a_separate_record_in_other_units_is_refused(convert, parts):
    y, test = np.sin(np.arange(80) / 3), {"observed": "later"}
    assert "test" in parts({"y": y[:50], "later": 2 * y[50:]}, test=test)
    arrays = {"y": y[:50], "later": convert(y[50:])}
    with pytest.raises(ValueError, match=r"'later' of data\.test is on another scale"):
        parts(arrays, test=test)
    assert "test" in parts(arrays, test=test, any_scale=True)


def test_a_long_constant_input_is_not_divided_by_the_rounding_of_its_mean(parts):
    arrays = {"y": np.sin(np.arange(400_000)), "u": np.full((400_000, 2), 0.1)}
    scaling = Scaling.fit(parts(arrays, inputs="u")["training"], False)
    assert scaling.input_spread == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize("letter", "xX")
@pytest.mark.parametrize("suffix", ["val", "valid", "validation"])
def test_the_names_of_keras_are_read_and_the_files_validation_part_is_used(letter, suffix, read):
    rows = {"train": slice(30), suffix: slice(30, 45), "test": slice(45, None)}
    arrays = {f"{letter}_{name}": NOISE[own] for name, own in rows.items()}
    samples = read(arrays | {f"y_{name}": LABELS[own] for name, own in rows.items()})
    for part, own in zip(three_parts(samples, 0.1, 0.2), rows.values(), strict=True):
        np.testing.assert_array_equal(part.x, NOISE[own].mT)
        np.testing.assert_array_equal(part.y, LABELS[own])


@pytest.mark.parametrize(
    ("extra", "words"),
    [("x_train", "both x and x_train"), ("x_val", "only one of x_val and y_val")],
)
def test_names_that_leave_doubt_are_refused(extra, words, read):
    with pytest.raises(ValueError, match=words):
        read({"x": NOISE, "y": LABELS, extra: NOISE})
