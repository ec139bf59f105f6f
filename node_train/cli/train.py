"""`node-train train`."""

from pathlib import Path

import jax

from ..planning.budget import format_bytes, format_seconds
from ..training import fit
from ..training.fit import require_free_run_dir
from .experiment import Config, build_optimizer, build_task, checked_options, start_jax


def run(config: Config) -> None:
    options, run_dir = checked_options(config), Path(config["run_dir"])
    start_jax(config)
    is_writer = jax.process_index() == 0
    if is_writer:
        require_free_run_dir(run_dir, options.resume)
    task, is_scored = build_task(config), config.get("scored", True)
    result = fit(
        task.model,
        task.loss,
        build_optimizer(config),
        task.batches,
        steps=config["steps"],
        budget=config["budget"],
        run_dir=run_dir,
        validation=task.validation if is_scored else None,
        test=task.test if is_scored else None,
        options=options,
    )
    if not (is_writer and is_scored):
        return
    summary = result.summary
    for name, value in summary["metrics"].items():
        print(f"{name}: {value:.4g}")
    if summary["median_step_s"]:
        ratio = summary["gradient_to_forward"]
        cost = f", {ratio:.1f} forward solves" if ratio else ""
        print(f"median step: {format_seconds(summary['median_step_s'])}{cost}")
    if summary["peak_bytes"]:
        peak, budget = (format_bytes(summary[key]) for key in ("peak_bytes", "budget_bytes"))
        print(f"peak: {peak} of {budget}")
    if config["task"]["_target_"] == "node_train.tasks.series.build":
        from .predict import plot_fit

        plot_fit(result.model, config["task"]["data"], run_dir)
    print(f"Saved in {run_dir}")
