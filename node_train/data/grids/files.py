"""Opens the runs in an NPZ file, or in a file that xarray reads."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import npz
from . import axes as axes_of
from .clock import Clock, clock_of, is_dated, is_same_step
from .runs import Runs, Variable

# A smaller array is read at once, since a compressed one may be a single chunk.
_MOST_HELD_BYTES = 2**28
_NPZ_NAMES = {
    "training": ("x", "x_train"),
    "validation": ("x_val", "x_valid", "x_validation"),
    "test": ("x_test",),
    "times": ("t", "ts", "time", "times"),
    "test times": ("t_test", "ts_test", "time_test", "times_test"),
}
# Neighbours along the runs would have to be so much more alike than along the times.
_SWAPPED_SHARE = 0.1


class GridFile(NamedTuple):
    """The runs of a file, and those that it sets aside itself."""

    runs: Runs
    validation: Runs | None = None
    test: Runs | None = None


def read_grid_file(
    path: str | Path | None,
    variables: Sequence[str] | str | None = None,
    axes: str | None = None,
    group: str | None = None,
) -> GridFile:
    """Open a file, and check all of its values. The arguments are the `data` keys."""
    if path is None:
        raise ValueError(
            "Name the file: data.path=FILE.npz, with an array x of shape [runs, times, channels, "
            "*space], or a NetCDF, HDF5 or Zarr file with 'data.variables=[A,B]'."
        )
    path = Path(str(path)).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path} (looked for {path.absolute()}).")
    names = list(map(str, variables if isinstance(variables, list | tuple) else [variables]))
    names = [] if variables is None else names
    if len(set(names)) < len(names):
        raise ValueError(f"data.variables={names} names an array twice.")
    if path.suffix.lower() in (".npz", ".npy"):
        found = _from_npz(path, names, axes)
    else:
        found = GridFile(_from_xarray(path, names, axes, group))
    for runs in filter(None, found):
        _require_one_grid(runs, found.runs)
        runs.require_complete()
    return found


def _require_one_grid(runs: Runs, first: Runs) -> None:
    def sizes(each: Variable) -> tuple:
        return each.length("n"), each.length("t"), each.space

    if len(set(map(sizes, runs.variables))) > 1:
        shapes = [each.shape for each in runs.variables]
        raise ValueError(f"{runs.name}: the shapes {shapes} differ. Put them on one grid.")
    if runs.length < 2:
        raise ValueError(f"{runs.name}: a run needs at least two frames, but has {runs.length}.")
    frame, wanted = ((len(each.channels), *each.space) for each in (runs, first))
    if frame != wanted:
        raise ValueError(
            f"{runs.name}: its frames have the shape {frame}, and those for training {wanted}. "
            "Make them alike."
        )
    steps = runs.clock.step, first.clock.step
    if steps[0] and steps[1] and not is_same_step(steps[0], steps[1]):
        raise ValueError(
            f"{runs.name}: its frames are {steps[0]:g} apart, and those for training {steps[1]:g}. "
            "Save both at one step."
        )


def _require_real(dtype: np.dtype, where: str) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"{where}: it holds {dtype} values. Save real numbers instead.")


def _from_npz(path: Path, variables: list[str], axes: str | None) -> GridFile:
    stored = npz.stored_names(path, limit_bytes=None)

    def named(part: str) -> list[str]:
        found = [name for name in stored if name.lower() in _NPZ_NAMES[part]]
        if len(found) > 1:
            raise ValueError(f"{path} has both {found[0]} and {found[1]}. Keep one of them.")
        return found

    def variable(name: str) -> Variable:
        array, where = npz.OnDisk.of(path, name), f"{path}, array {name!r}"
        _require_real(array.dtype, where)
        if axes is not None:
            return Variable(
                name, array.shape, array.read, axes_of.given_axes(axes, array.shape, where)
            )
        found = Variable(name, array.shape, array.read, axes_of.usual_axes(array.shape, where))
        if _seems_swapped(found):
            raise axes_of.ambiguous(where, "its frames change more smoothly along the first axis")
        return found

    def runs(names: list[str], times: list[str]) -> Runs:
        found, clock = tuple(map(variable, names)), Clock()
        for name in times:
            values, where = npz.OnDisk.of(path, name).read(()), f"{path}, array {name!r}"
            if values.shape[-1:] != (found[0].length("t"),):
                raise ValueError(
                    f"{where}: its shape {values.shape} does not suit the {found[0].length('t')} "
                    f"frames of {names[0]!r}. Save a time for each frame, or set data.axes."
                )
            clock = _shared_clock(values.reshape(-1, values.shape[-1]), where)
        return Runs(str(path), found, clock)

    if variables:
        parts = [[f"{name}_{suffix}" for name in variables] for suffix in ("val", "test")]
        held_out = [names if set(names) & set(stored) else [] for names in parts]
    else:
        variables, held_out = named("training") or ["x"], [named("validation"), named("test")]
    validation, test = held_out
    return GridFile(
        runs(variables, named("times")),
        runs(validation, []) if validation else None,
        runs(test, named("test times")) if test else None,
    )


def _shared_clock(times: np.ndarray, where: str) -> Clock:
    """Return the one clock of times that have a row for each run, or a single row."""
    first, *others = (clock_of(row, where) for row in times)
    if any(not is_same_step(each.step or 0, first.step or 0) for each in others):
        raise ValueError(f"{where}: the times are uneven between runs. Save all at one step.")
    # The runs may begin at different times of day.
    return first if all(each == first for each in others) else Clock(first.step)


def _seems_swapped(variable: Variable) -> bool:
    """Return whether the axis that is taken for the runs behaves more like one of time."""
    if min(variable.length("n"), variable.length("t")) < 2:
        return False
    run, frame = (variable.length(letter) // 2 - 1 for letter in "nt")
    here, later = variable.frames(run, frame, frame + 2)
    beside = variable.frames(run + 1, frame, frame + 1)[0]
    with np.errstate(all="ignore"):
        return 0 < np.sum((beside - here) ** 2) < _SWAPPED_SHARE**2 * np.sum((later - here) ** 2)


def _dataset(path: Path, group: str | None) -> Any:
    is_zarr = path.is_dir()
    try:
        import xarray

        __import__("zarr" if is_zarr else "netCDF4")
    except ImportError:
        raise ValueError(
            f'Reading {path} needs the xarray extra: pip install ".[xarray]"'
        ) from None
    options = {"engine": "zarr", "consolidated": False} if is_zarr else {"engine": "netcdf4"}
    try:
        return xarray.open_dataset(
            path,
            group=group,
            cache=False,
            decode_timedelta=True,
            **options,  # pyright: ignore[reportArgumentType]
        )
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a complete NetCDF, HDF5 or Zarr file that xarray can open ({error}). "
            "An NPZ file has to end in .npz."
        ) from None


def _from_xarray(path: Path, variables: list[str], axes: str | None, group: str | None) -> Runs:
    dataset = _dataset(path, group)
    fields = [str(name) for name, array in dataset.data_vars.items() if array.ndim > 1]
    fields = [name for name in fields if not name.endswith(("_bnds", "_bounds"))]
    variables = variables or (fields if len(fields) == 1 else [])
    if not variables or not set(variables) <= set(dataset.variables):
        absent = [name for name in variables if name not in dataset.variables]
        cause = f"has no array {absent[0]!r}" if absent else "does not hold exactly one field"
        raise ValueError(
            f"{path} {cause}. Set data.variables to some of [{','.join(fields)}], or data.group to "
            "the group that holds them."
        )
    first, where = dataset[variables[0]], f"{path}, array {variables[0]!r}"
    if axes is None:
        dated = [name for name in first.dims if name in dataset and is_dated(dataset[name].values)]
        letters = axes_of.named_axes(dict(first.sizes), dated, where)
    else:
        letters = axes_of.given_axes(axes, first.shape, where)
    roles = dict(zip(first.dims, letters, strict=True))

    def variable(name: str) -> Variable:
        array, where = dataset.variables[name], f"{path}, array {name!r}"
        _require_real(array.dtype, where)
        own = "".join(
            roles.get(dim, "1" if size == 1 else "c") for dim, size in array.sizes.items()
        )
        if own.count("c") > 1 or set(own) - set("c1") != set(letters) - set("c1"):
            raise ValueError(
                f"{where}: it has the dimensions {array.dims}, but {variables[0]!r} has "
                f"{first.dims}. Choose variables on one grid, or broadcast it in the file."
            )
        read = functools.partial(_read, array, where)
        if array.nbytes <= _MOST_HELD_BYTES:
            read = read(()).__getitem__
        return Variable(name, array.shape, read, own)

    return Runs(str(path), tuple(map(variable, variables)), _clock(dataset, first, letters, path))


def _read(array: Any, where: str, index: tuple) -> np.ndarray:
    try:
        return array[index].values
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{where}: it is damaged ({error}). Save or fetch it again.") from None


def _clock(dataset: Any, field: Any, letters: str, path: Path) -> Clock:
    """Return the clock of the coordinate of the time axis, or of an array that stands for one."""
    dim = field.dims[letters.index("t")]
    length = field.sizes[dim]
    names = [dim, "valid_time", *_NPZ_NAMES["times"], "t-coordinate"]
    for name in (name for name in names if name in dataset.variables):
        times = dataset.variables[name]
        # Plain HDF5 does not say which arrays share an axis.
        if dim in times.dims or times.shape == (length,):
            rows = times.transpose(..., dim, missing_dims="ignore").values.reshape(-1, length)
            return _shared_clock(rows, f"{path}, array {name!r}")
    return Clock()
