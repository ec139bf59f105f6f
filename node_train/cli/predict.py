"""`node-train predict`: has a trained model fill a table, and writes that as CSV."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from ..report.cells import as_text
from ..runs import load
from ..runs.snapshots import needs_float64, read_model
from ..tasks.task import Predictor


def run(config: dict[str, Any]) -> None:
    if config["run_dir"] is None or config["output"] is None:
        raise ValueError("Name the trained run and the file to write: run_dir=DIR output=FILE.")
    run_dir = Path(str(config["run_dir"])).expanduser()
    jax.config.update("jax_enable_x64", needs_float64(read_model(run_dir)[0]))
    # Predicting takes little, so it should not claim most of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    data = {key: value for key, value in config["data"].items() if value is not None}
    predict(run_dir, data, Path(str(config["output"])), config["trust"] or ())


def predict(run_dir: Path, data: dict[str, Any], output: Path, trust: Sequence[str] = ()) -> None:
    """Writes the run's prediction for the file `data["path"]` as CSV."""
    if data.get("path") is None:
        raise ValueError("Name the file to simulate: data.path=FILE.")
    output, given = Path(output).expanduser(), Path(str(data["path"])).expanduser()
    if output.is_dir():
        raise ValueError(f"output={output} is a folder. Name a CSV file.")
    if output.exists() and given.exists() and output.samefile(given):
        raise ValueError(f"output={output} is the data file itself. Choose another name.")
    model = load(run_dir, trust=trust)
    if not isinstance(model, Predictor):
        raise ValueError(
            f"{run_dir} holds no model with a `predict` method. Use nt.load to call it in Python."
        )
    table = _as_cells(model.predict(data))
    output.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(output, index=False)
    print(f"Wrote {len(table):,} rows to {output}")


def _as_cells(predicted: Any) -> pd.DataFrame:
    """Return a table with any index of its own as columns, and no text that would be run."""
    if not isinstance(predicted, pd.DataFrame | pd.Series):
        raise ValueError(f"predict must return a pandas table, not {type(predicted).__name__}.")

    def safe(cell: Any) -> Any:
        return as_text(cell) if isinstance(cell, str) else cell

    table = pd.DataFrame(predicted)
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(allow_duplicates=True)
    for number in range(table.shape[1]):
        if (column := table.iloc[:, number]).dtype.kind == "O":
            table.isetitem(number, column.astype(object).map(safe).to_numpy())
    return table.rename(columns=safe)
