"""What the command line does with a trained series model."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from node_train.report.cells import as_text
from node_train.report.fit_plot import Panel, draw_fit
from node_train.tasks import series
from node_train.tasks.series.parts import read_parts
from node_train.tasks.series.prediction import simulate
from node_train.training import load
from node_train.training.folder import read_json, write_json
from node_train.zoo.known import KnownField

PLOTTED_SERIES = 2
PLOTTED_ROWS = 5000


def run(config: dict[str, Any]) -> None:
    if config["run_dir"] is None or config["output"] is None:
        raise ValueError("Name the trained run and the file to write: run_dir=DIR output=FILE.")
    run_dir = Path(str(config["run_dir"])).expanduser()
    if (stored := run_dir / "config.json").exists():
        jax.config.update("jax_enable_x64", bool(read_json(stored).get("float64")))
    data = {key: value for key, value in config["data"].items() if value is not None}
    predict(run_dir, data, Path(str(config["output"])))


def predict(run_dir: Path, data: dict[str, Any], output: Path) -> None:
    """Writes the run's simulation of the file `data["path"]` as CSV."""
    if data.get("path") is None:
        raise ValueError("Name the file to simulate: data.path=FILE.")
    output, given = Path(output).expanduser(), Path(str(data["path"])).expanduser()
    if output.is_dir():
        raise ValueError(f"output={output} is a folder. Name a CSV file.")
    if output.exists() and given.exists() and output.samefile(given):
        raise ValueError(f"output={output} is the data file itself. Choose another name.")
    model = load(run_dir)
    if not isinstance(model, series.SeriesModel):
        raise ValueError(
            f"{run_dir} does not hold a series model. Use nt.load to call other models in Python."
        )
    table = series.predict(model, data)
    if not pd.api.types.is_numeric_dtype(first := table.iloc[:, 0]) and first.dtype.kind != "M":
        table.isetitem(0, first.map({name: as_text(name) for name in first.unique()}).to_numpy())
    output.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(output, index=False, header=[as_text(name) for name in table.columns])
    print(f"Wrote {len(table):,} rows to {output}")


def plot_fit(model: series.SeriesModel, data: dict[str, Any], run_dir: Path) -> None:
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
            panels.append(Panel(title, times, one.observed, simulate(model, one)))
    time_name = model.data["time"] or "time"
    draw_fit(panels, model.observed, time_name, constants, Path(run_dir, "fit.png"))
