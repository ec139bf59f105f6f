"""Runs on a grid read alike from every kind of file, and a bad file names its fault."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr

from node_train.data.grids import files, read_grid_file, runs
from node_train.tasks.trajectories.parts import Part, three_parts
from node_train.tasks.trajectories.statistics import statistics_of

# netCDF4's wheels are built against an earlier NumPy, and say so when they are imported.
pytestmark = pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")

X = np.random.default_rng(0).normal(size=(4, 6, 2, 5, 7)).astype(np.float32)
HOURS = np.datetime64("2020-01-01T18") + np.arange(6) * np.timedelta64(3, "h")


def whole(found):
    return np.stack([found.frames(run, 0, found.length) for run in range(found.count)])


def dataset(times=HOURS, dims=("member", "time", "lat", "lon")):
    return xr.Dataset({"u": (dims, X[:, :, 0]), "v": (dims, X[:, :, 1])}, {dims[1]: times})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("x", "axes"),
    [
        (X, None),
        (np.asfortranarray(X), None),
        (X.astype(">f8"), None),
        (np.moveaxis(X, 2, -1), "ntxyc"),
        (X.swapaxes(0, 1), "tncyx"),
    ],
)
def test_an_npz_file_reads_alike_however_it_was_saved(x, axes, save, tmp_path):
    save(tmp_path / "a.npz", other=np.ones(3), x=x, t=np.arange(6) * np.float32(0.1))
    found = read_grid_file(tmp_path / "a.npz", axes=axes).runs
    np.testing.assert_array_equal(whole(found), X)
    assert found.clock.step == pytest.approx(0.1) and found.channels == ("x[0]", "x[1]")


@pytest.mark.parametrize("held_bytes", [0, 2**20])
@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_variables_become_channels_whatever_the_order_of_their_dimensions(
    name, held_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_MOST_HELD_BYTES", held_bytes)
    data, path = dataset().expand_dims("expver"), tmp_path / name
    data["v"] = data.v.transpose("lon", "time", "expver", "lat", "member")
    data.to_netcdf(path) if name == "a.nc" else data.to_zarr(path, consolidated=False)
    found = read_grid_file(path, ["u", "v"]).runs
    np.testing.assert_array_equal(whole(found), X)
    assert found.clock == (3 * 3600, 1 / 8, 0.75)


def test_a_climate_calendar_has_times_of_day_too(tmp_path):
    times = xr.date_range(
        "2001-02-29T18", periods=6, freq="3h", calendar="360_day", use_cftime=True
    )
    dataset(times).to_netcdf(tmp_path / "a.nc")
    assert read_grid_file(tmp_path / "a.nc", "u").runs.clock == (3 * 3600, 1 / 8, 0.75)


def test_dimensions_without_telling_names_need_their_axes(tmp_path):
    dataset(np.arange(6), dims=[f"phony_dim_{n}" for n in range(4)]).to_netcdf(tmp_path / "a.h5")
    with pytest.raises(ValueError, match=r"array 'u': the axes are ambiguous.*data\.axes"):
        read_grid_file(tmp_path / "a.h5", ["u", "v"])
    np.testing.assert_array_equal(
        whole(read_grid_file(tmp_path / "a.h5", ["u", "v"], "ntxy")[0]), X
    )


def with_value(value):
    x = X.copy()
    x[2, 3, 1, 0, 4] = value
    return x


SMOOTH = X[:, :1] + 0.01 * X
BAD_NPZ = {
    "'x': a value is missing. Run 2 has nan in frame 3": {"x": with_value(np.nan)},
    "'x_test': a value is missing": {"x": X, "x_test": with_value(np.inf)},
    "Run 2 has -9999": {"x": with_value(-9999)},
    r"Run 2 has 9.97e\+36": {"x": with_value(9.97e36)},
    "'t': the times are uneven.*Frame 2": {"x": X, "t": [0, 1, 2, 4, 5, 6]},
    "'time': the times are uneven or do not rise": {"x": X, "time": -np.arange(6)},
    "'t': its shape.*does not suit": {"x": X, "t": np.arange(4)},
    r"'x': the axes are ambiguous, as its shape \(4, 6, 5, 7, 2\)": {"x": np.moveaxis(X, 2, -1)},
    r"ambiguous, as its shape \(4, 6, 7\)": {"x": X[:, :, 0, 0]},
    "ambiguous, as its frames change more smoothly": {"x": SMOOTH.swapaxes(0, 1)},
    "'x_test': its frames have the shape": {"x": X, "x_test": X[..., :6]},
    "'x': it holds complex64": {"x": X.astype(np.complex64)},
    "at least two frames": {"x": X[:, :1]},
    "has no array 'x'. It has: u": {"u": X},
    "both x and x_train": {"x": X, "x_train": X},
}


@pytest.mark.parametrize("message", BAD_NPZ)
def test_a_bad_npz_file_is_refused_with_the_array_and_the_cause(message, tmp_path):
    np.savez(tmp_path / "a.npz", **BAD_NPZ[message])
    with pytest.raises(ValueError, match=message):
        read_grid_file(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.nc"])
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = tmp_path / name
    np.savez(path, x=X) if name == "a.npz" else dataset().to_netcdf(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="not a complete"):
        read_grid_file(path, None if name == "a.npz" else ["u"])


BAD_DATASETS = {
    "'time': the times are uneven": (dataset().drop_isel(time=3), ["u"]),
    "'v': a value is missing": (dataset().assign(v=lambda x: x.v.where(x.v < 2)), ["u", "v"]),
    "'v': it has the dimensions": (
        dataset().assign(v=lambda x: x.v[:, 0].drop_vars("time")),
        ["u", "v"],
    ),
    r"has no array 'w'.*\[u,v\]": (dataset(), ["w"]),
    r"exactly one field.*\[u,v\]": (dataset(), None),
}


@pytest.mark.parametrize("message", BAD_DATASETS)
def test_a_bad_netcdf_file_is_refused_with_the_array_and_the_cause(message, tmp_path):
    data, variables = BAD_DATASETS[message]
    packed = {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -32767}
    data.to_netcdf(tmp_path / "a.nc", encoding={"v": packed})
    with pytest.raises(ValueError, match=message):
        read_grid_file(tmp_path / "a.nc", variables)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_is_never_held_whole(save, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "_BLOCK_SIZE", 2**16)
    x = np.resize(np.arange(1001, dtype=np.float32), (1, 2**12, 1, 2**12))
    save(tmp_path / "a.npz", x=x)
    tracemalloc.start()
    try:
        found = statistics_of(Part.whole(read_grid_file(tmp_path / "a.npz").runs))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < x.nbytes / 3 and found.mean == pytest.approx(500, rel=1e-3)


@pytest.mark.parametrize("count", [1, 3, 10])
def test_no_frame_is_in_two_parts(count, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(count, 50, 1, 4)))
    parts = three_parts(read_grid_file(tmp_path / "a.npz"), 0.1, 0.2)
    used = [{(run, t + n) for run, t in x.starts(3).tolist() for n in range(4)} for x in parts]
    assert [len(each) for each in used] == [35 * count, 5 * count, 10 * count]
    assert len(set().union(*used)) == 50 * count


def test_statistics_keep_their_digits_far_from_zero_and_find_the_periodic_axes(tmp_path):
    rng, places = np.random.default_rng(0), (np.arange(24) + 0.5) / 24
    phase, height = rng.random((2, 4, 9, 1, 1, 1, 1))
    x, y, z = np.meshgrid(places, places, places, indexing="ij")
    # Periodic along x, zero at both ends of y, and rising along z.
    values = 1e9 + np.sin(2 * np.pi * (x + phase)) * np.sin(np.pi * y) * (1 + height * z)
    np.savez(tmp_path / "a.npz", x=values)
    found = statistics_of(Part.whole(read_grid_file(tmp_path / "a.npz").runs))
    assert found.is_periodic == (True, False, False)
    assert found.std == pytest.approx(values[:, 1:].std(), rel=1e-6)
    assert found.change == pytest.approx(np.diff(values, axis=1).std(), rel=1e-3)
