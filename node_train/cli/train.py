"""`node-train train`."""

import dataclasses
import math
from pathlib import Path

import jax

from ..runs.display import print_summary
from ..runs.recorder import require_free_run_dir
from ..runs.records import Summary
from ..tasks import Task
from ..training import fit
from . import experiment, weights
from .experiment import Config
from .start import start_jax


def run(config: Config) -> float | None:
    """Returns the validation loss of the resulting model, for a sweeper to minimise."""
    options, run_dir = experiment.checked_options(config), Path(config["run_dir"])
    is_scored = config.get("scored", True)
    choice = experiment.builders_choice(config, needs_task=not is_scored)
    no_room = None
    try:
        budget = start_jax(config, cpu_only=not choice.may_be_task)
    except MemoryError as error:
        if not (choice.may_be_task and choice.may_be_fitter):
            raise
        # A full GPU matters only if the model turns out to need gradients.
        budget, no_room = start_jax(config, cpu_only=True), error
    is_writer = jax.process_index() == 0
    if is_writer:
        require_free_run_dir(run_dir, options.resume)
    task = experiment.build_for_training(config) if is_scored else experiment.build_task(config)
    options = dataclasses.replace(options, config=experiment.with_file_checksums(config))
    if not isinstance(task, Task):
        # It runs in the host's memory, so a share is of that, and not of a GPU.
        budget = config["budget"]
        finished = task(steps=config["steps"], budget=budget, run_dir=run_dir, options=options)
        print_summary(finished.summary)
        finished.present(run_dir)
        _require_saved(finished.summary, run_dir)
        print(f"Saved in {run_dir}")
        return _score(finished.summary)
    if no_room:
        raise no_room
    if step := config.get("batch_step"):
        # A sweep times the batch that it has planned for, which its few steps might not reach.
        batch = task.batches(step) if callable(task.batches) else task.batches[step - 1]  # pyright: ignore[reportIndexIssue]
        task = dataclasses.replace(task, batches=[batch])
    model = task.model
    # A snapshot holds every weight, and the earlier run may be gone by then.
    if config["init_from"] and not (
        options.resume and any(run_dir.glob("snapshots/*.safetensors"))
    ):
        earlier = Path(str(config["init_from"])).expanduser()
        model = weights.started_from(model, earlier, task.stored_prefixes)
    result = fit(
        model,
        task.loss,
        experiment.build_optimizer(config),
        task.batches,
        steps=config["steps"],
        budget=budget,
        run_dir=run_dir,
        validation=task.validation if is_scored else None,
        test=task.test if is_scored else None,
        trainable=experiment.trainable(config, model),
        on_step=task.on_step if is_scored else None,
        options=options,
    )
    summary = Summary.from_json(result.summary)
    if is_writer and is_scored:
        print_summary(summary)
        if task.present:
            task.present(result.model, run_dir)
    _require_saved(summary, run_dir)
    if is_writer and is_scored:
        print(f"Saved in {run_dir}")
    return _score(summary)


def _score(summary: Summary) -> float | None:
    loss = summary.metrics.get("validation_loss")
    return math.inf if loss is not None and math.isnan(loss) else loss


def _require_saved(summary: Summary, run_dir: Path) -> None:
    if unsaved := [f"{name} ({reason})" for name, reason in summary.unsaved.items()]:
        raise OSError(
            f"Training has ended, but these in {run_dir} were not written: {', '.join(unsaved)}. "
            "If the disk is full, make room and run the command again with resume=true."
        )
