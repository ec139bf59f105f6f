"""The plot of a series model's simulations against the measurements."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_COLUMNS = 6


class Panel(NamedTuple):
    title: str
    times: np.ndarray
    measured: Float[np.ndarray, "rows observed"]
    simulated: Float[np.ndarray, "rows observed"]
    is_opening: Bool[np.ndarray, " rows"]
    series: Int[np.ndarray, " rows"]


def draw_fit(
    panels: Sequence[Panel],
    names: Sequence[str],
    time_name: str,
    constants: Mapping[str, float],
    path: Path,
) -> None:
    """A column for each panel. Each observed column has a row, with its residuals below."""
    from matplotlib.figure import Figure  # Slow to import, and only a finished run needs it.

    names = names[:MAX_COLUMNS]
    size = (max(4 * len(panels), 8), 1 + 3.2 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    shape = 2 * len(names), len(panels)
    grid = figure.subplots(
        *shape, sharex="col", sharey="row", squeeze=False, height_ratios=[2, 1] * len(names)
    )
    for column, panel in enumerate(panels):
        for row in range(len(names)):
            _draw_column(panel, row, *grid[2 * row : 2 * row + 2, column])
        failed = "" if np.isfinite(panel.simulated).all() else " (the solve failed)"
        # Names are the user's, and a pair of dollar signs in one is not mathematics.
        grid[0, column].set_title(panel.title + failed, parse_math=False)
        grid[-1, column].set_xlabel(time_name, parse_math=False)
        if panel.times.dtype.kind == "M":
            grid[-1, column].tick_params(axis="x", labelrotation=45)
    for axes, name in zip(grid[::2, 0], names, strict=True):
        axes.set_ylabel(name, parse_math=False)
    for axes in grid[1::2, 0]:
        axes.set_ylabel("residual")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    if constants:
        caption = ",  ".join(f"{name} = {value:.3g}" for name, value in constants.items())
        figure.suptitle(caption, fontsize="medium", wrap=True)
    figure.savefig(path, dpi=110)


def _draw_column(panel: Panel, index: int, fit: Any, residuals: Any) -> None:
    times, measured, opening = panel.times, panel.measured[:, index], panel.is_opening
    # A run that blows up would flatten everything else, or overflow the axis.
    reach = 10 * np.abs(np.nan_to_num(measured)).max()
    simulated = np.where(
        np.abs(panel.simulated[:, index]) <= reach, panel.simulated[:, index], np.nan
    )
    size = 4 if len(times) < 2000 else 1
    fit.plot(times, measured, ".", c="0.45", ms=size, label="measured")
    breaks = np.flatnonzero(np.diff(panel.series)) + 1
    line = np.insert(times, breaks, times[breaks]), np.insert(simulated, breaks, np.nan)
    fit.plot(*line, c="C3", linewidth=size / 4 + 0.1, label="simulated")
    residuals.axhline(0, c="0.8", linewidth=1)
    residuals.plot(times, measured - simulated, ".", c="0.45", ms=size)
    if opening.any():
        fit.plot(times[opening], measured[opening], ".", c="C0", ms=4, label="opening rows")
        residuals.plot(times[opening], (measured - simulated)[opening], ".", c="C0", ms=4)
