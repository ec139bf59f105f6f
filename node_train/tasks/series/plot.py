"""The plot of a series model's simulations against the measurements."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

MAX_COLUMNS = 6


class Panel(NamedTuple):
    title: str
    times: np.ndarray
    measured: Float[np.ndarray, "rows observed"]
    simulated: Float[np.ndarray, "rows observed"]


def draw_fit(
    panels: Sequence[Panel],
    names: Sequence[str],
    time_name: str,
    constants: Mapping[str, float],
    path: Path,
) -> None:
    """One row of plots for each observed column, and one column for each panel."""
    from matplotlib.figure import Figure  # Slow to import, and only a finished run needs it.

    names = names[:MAX_COLUMNS]
    size = (max(4 * len(panels), 8), 1 + 2.4 * len(names))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(names), len(panels), sharex="col", sharey="row", squeeze=False)
    for column, panel in enumerate(panels):
        for row, axes in enumerate(grid[:, column]):
            axes.plot(panel.times, panel.measured[:, row], ".", c="0.45", ms=4, label="measured")
            axes.plot(panel.times, panel.simulated[:, row], c="C3", label="simulated")
        failed = "" if np.isfinite(panel.simulated).all() else " (the solve failed)"
        # Names are the user's, and a pair of dollar signs in one is not mathematics.
        grid[0, column].set_title(panel.title + failed, parse_math=False)
        grid[-1, column].set_xlabel(time_name, parse_math=False)
        if panel.times.dtype.kind == "M":
            grid[-1, column].tick_params(axis="x", labelrotation=45)
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name, parse_math=False)
    grid[0, 0].legend()
    if constants:
        caption = ",  ".join(f"{name} = {value:.3g}" for name, value in constants.items())
        figure.suptitle(caption, fontsize="medium", wrap=True)
    figure.savefig(path, dpi=110)
