"""`node-train evaluate`: scores a run's model or a snapshot, and writes nothing into the run."""

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from ..cautions import caution
from ..checks import require_count
from ..integrator import with_integrators
from ..runs import load, migrations
from ..runs.changes import FILE_CHECKSUMS, flattened
from ..runs.folder import claimed, read_json
from ..runs.records import LEAST_SQUARES
from ..runs.snapshots import snapshot_path
from ..tasks.task import NewData
from ..training import Evaluation
from ..training.scoring import score
from . import experiment
from .experiment import Config
from .start import start_jax


def run(given: Config) -> None:
    """`given` holds the command's own keys, and under "training" the run's with those typed."""
    run_dir, config = Path(str(given["run_dir"])).expanduser(), given["training"]
    require_count("batch_size", config["batch_size"])
    output = given["output"] and Path(str(given["output"])).expanduser()
    if output and output.resolve().is_relative_to(run_dir.resolve()):
        raise ValueError(
            f"output={output} lies in the run, which is left as it is. Choose another."
        )
    source = run_dir if given["snapshot"] is None else snapshot_path(run_dir, given["snapshot"])
    # One device is enough to score on, whatever training had.
    alone = {"devices": None, "cores": 1, "hosts": {"coordinator": None}}
    budget = start_jax(config | alone | {"budget": given["budget"]})
    config |= {"budget": given["budget"]}
    model = load(source, trust=given["trust"] or ())
    if given["changes_solver"]:
        integrator = experiment.build_integrator(config)
        model = with_integrators(model, lambda _: integrator)

    remedy = "Choose another output."
    with claimed(output, continues=None, remedy=remedy) if output else contextlib.nullcontext():
        parts, present = _scored_parts(config, model, run_dir, given["changes_data"])
        for part, scored in parts.items():
            if isinstance(scored, Evaluation):
                scored = score(model, scored, budget, config["batch_size"], config["seed"])
            for name, value in scored.items():
                print(f"{part}_{name}: {value:.4g}")
                if not math.isfinite(value):
                    caution(
                        f"the {part} {name} is not finite. Its solves may have failed, or run into "
                        "solver.max_steps."
                    )
        if output and present:
            present(model, output)


def _scored_parts(
    config: Config, model: PyTree, run_dir: Path, is_new: bool
) -> tuple[Mapping[str, Evaluation | Mapping[str, float]], Any]:
    """Return what to score by its name, and the function that presents the test, if any."""
    on_new_data = getattr(experiment.task_function(config), "on_new_data", None)
    # A task that is built from other data would scale them otherwise than the model has learned.
    if on_new_data and is_new:
        found: NewData = on_new_data(model, config["task"])
        return {"test": found.test}, found.present
    if on_new_data:
        _require_same_files(config)
    if migrations.plan(read_json(run_dir / "plan.json"))["strategy"] == LEAST_SQUARES:
        raise ValueError(
            f"{run_dir} was fitted by least squares, and scores.json has its scores. To score it "
            "on a file, give data.path=FILE."
        )
    task = experiment.build_task(config)
    parts = {"validation": task.validation, "test": task.test}
    if not any(parts.values()):
        raise ValueError(f"The task of {run_dir} has no validation or test data to score.")
    return {name: part for name, part in parts.items() if part}, task.present


def _require_same_files(config: Config) -> None:
    now = experiment.with_file_checksums(config | {FILE_CHECKSUMS: {}})[FILE_CHECKSUMS]
    for key, checksum in config.get(FILE_CHECKSUMS, {}).items():
        if now.get(key, checksum) != checksum:
            path = flattened(config["task"])[key]
            raise ValueError(
                f"{path} has changed since training, so its held-out parts are not the run's. To "
                f"score it as new data, give data.path={path}."
            )
