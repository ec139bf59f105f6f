"""What a finished series run shows: its fit, and the constants of known equations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from node_train.runs.folder import write_json
from node_train.tasks.series import plot
from node_train.tasks.series.model import SeriesModel
from node_train.tasks.series.parts import read_parts
from node_train.tasks.series.prediction import simulate
from node_train.zoo.known import KnownField

PLOTTED_SERIES = 2
PLOTTED_ROWS = 5000


def present(model: SeriesModel, run_dir: Path, *, data: Mapping[str, Any]) -> None:
    """Writes `fit.png`, and for known equations prints their constants and saves them."""
    constants = {}
    if isinstance(model.field, KnownField):
        constants = {name: float(value) for name, value in model.field.constants.items()}
        write_json(Path(run_dir, "constants.json"), {"constants": constants})
        print("Constants:", *(f"{k} = {v:.4g}" for k, v in constants.items()), sep="\n  ")
    panels = []
    for part, records in read_parts(data, model.validation, model.test, model.hold).items():
        rows = np.arange(len(records.times))
        for index, name in enumerate(records.ids[:PLOTTED_SERIES]):
            first = records.bounds[index]
            one = records.select((records.series == index) & (rows < first + PLOTTED_ROWS))
            times = one.times if one.dates is None else one.dates
            title = f"{part}: {name}" if name else part
            panels.append(plot.Panel(title, times, one.observed, simulate(model, one)))
    time_name = model.data["time"] or "time"
    plot.draw_fit(panels, model.observed, time_name, constants, Path(run_dir, "fit.png"))
