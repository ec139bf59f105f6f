"""`node-train plan`: a dry run."""

import contextlib
import dataclasses
from pathlib import Path

import jax

from ..backend.cpu.memory import process_peak_bytes
from ..backend.footprint import may_run_out
from ..backend.gpu import targets as gpu_targets
from ..cautions import caution
from ..planning import BudgetError
from ..runs.folder import claimed, write_json
from ..training.dry_run import DryRun, dry_run
from ..units import format_seconds
from ..waiting import say
from .experiment import Config, build_optimizer, build_task, checked_options, trainable
from .start import start_jax


def run(config: Config) -> None:
    options, target = checked_options(config), config["target"] and str(config["target"])
    if target and config["time"]:
        raise ValueError("A plan for a target cannot be run here, so drop time=true or target.")
    budget = start_jax(config)
    if target:
        gpu_targets.load(target)
    folder = Path(config["run_dir"]) if config["run_dir"] else None
    remedy = "Choose another run_dir, or leave it out to only print the plan."
    with claimed(folder, continues=None, remedy=remedy) if folder else contextlib.nullcontext():
        task = build_task(config)
        problem = (task.model, task.loss, build_optimizer(config), task.batches)
        settings: Config = {
            "budget": budget,
            "steps": config.get("tuned_steps", config["steps"]),
            "last_step": config.get("last_step", config["steps"]),
        }
        settings["trainable"] = trainable(config, task.model)
        scored: Config = {"validation": task.validation, "test": task.test}
        dry = dry_run(*problem, **settings, **scored, options=options, target=target)
        for warning in dry.setup.warnings:
            caution(warning)
        try:
            print(dry.run_plan.plan, flush=True)
        except BudgetError:
            # It helps most where the batch does not fit.
            _largest_batches(config, dry)
            raise
        record = dataclasses.replace(
            dry.run_plan.record(),
            host_peak_bytes=process_peak_bytes(),
            batch_step=dry.coming.largest[0].step,
        )
        content, device = record.to_json(), jax.local_devices()[0]
        # What follows asks far more of the device than the plan did, and may fail.
        if folder:
            write_json(folder / "plan.json", content)
            if device.platform == "gpu":
                (folder / "target.txt").write_text(gpu_targets.capture(device))
        content |= _largest_batches(config, dry)
        if config["time"]:
            content["step_s"] = {device.device_kind: dry.step_s()}
            if device.platform != "cpu":
                alone = dataclasses.replace(options, devices=None)
                with jax.default_device(jax.devices("cpu")[0]):
                    content["step_s"]["cpu"] = dry_run(*problem, **settings, options=alone).step_s()
            for name, seconds in content["step_s"].items():
                print(f"A step takes {format_seconds(seconds)} on {name}.")
        if folder:
            write_json(folder / "plan.json", content)


def _largest_batches(config: Config, dry: DryRun) -> dict[str, int]:
    # Several devices would take only multiples of their count.
    if not config.get("largest_batch") or (config["devices"] or 1) > 1 or not dry.inputs.samples:
        return {}
    with contextlib.suppress(BudgetError), may_run_out() as attempt:
        whole = dry.largest_batch(split=False)
        most = max(whole, dry.largest_batch(split=True))
        unsplit = f"{whole:,} without microbatches"
        print(f"The largest batch_size that fits is {most:,}, or {unsplit}.")
        return {"largest_batch": most, "largest_unsplit_batch": whole}
    if attempt.ran_out:
        say("The device ran out of memory in the search for the largest batch.")
    return {}
