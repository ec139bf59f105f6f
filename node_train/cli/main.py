"""Picks the verb, lets Hydra compose its config, and finds each job a process and a folder."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from . import jobs
from .errors import short_errors
from .experiment import Config

_USAGE = """\
Usage: node-train VERB [key=value ...]

  train    experiment=NAME budget=2GiB steps=N seed=S run_dir=DIR
  plan     experiment=NAME budget=2GiB run_dir=DIR [target=h100]
  sweep    experiment=NAME 'budgets=[64MiB,1GiB]' run_dir=DIR
  report   run_dir=DIR
  predict  run_dir=DIR data.path=FILE output=FILE

`node-train VERB --help` lists the experiments and every key."""
_CONFIGS = {"train": "config"} | {verb: verb for verb in ("plan", "sweep", "report", "predict")}


def main(argv: Sequence[str] | None = None) -> None:
    verb, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help"):
        print(_USAGE)
        return
    if verb not in _CONFIGS:
        sys.exit(f"Error: there is no verb {verb!r}.\n\n{_USAGE}")
    # argparse takes overrides only in one unbroken run.
    rest.sort(key=lambda word: not word.startswith("-") and ("=" in word or word.startswith("~")))
    packaged = Path(__file__).with_name("conf")
    folder = packaged if packaged.is_dir() else Path(__file__).parents[2] / "conf"
    compose_and_run = hydra.main(str(folder), _CONFIGS[verb], version_base="1.3")

    def run(config: DictConfig) -> None:
        _dispatch(verb, config)

    with (
        short_errors(),
        mock.patch.object(sys, "argv", [f"node-train {verb}", *rest]),
        # Hydra then raises its errors and does not print them.
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR=os.environ.get("HYDRA_FULL_ERROR") or "1"),
    ):
        compose_and_run(run)()


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _dispatch(verb: str, composed: DictConfig) -> None:
    state, config = HydraConfig.get(), _plain(composed)
    is_one_of_many = state.mode == RunMode.MULTIRUN
    if verb in ("train", "plan", "sweep"):
        config["run_dir"] = _run_dir(composed, is_one_of_many, needed=verb != "plan")
    if verb == "train" and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        config["resume"] = True
    if verb == "sweep":
        config["variants"] = _variants(config, functools.partial(_recompose, state))

    # Submitit gives each job a process, and signals that very process before a requeue.
    if is_one_of_many and "submitit" not in state.launcher._target_:
        print(f"Job {state.job.num}:", *state.overrides.task, file=sys.stderr)
        if failure := jobs.in_fresh_process(verb, config).failure:
            raise ChildProcessError(f"Job {state.job.num} failed. {failure}")
    else:
        with short_errors():
            jobs.run(verb, config)


def _run_dir(composed: DictConfig, is_one_of_many: bool, needed: bool) -> str | None:
    state = HydraConfig.get()
    if composed.run_dir is None:
        if is_one_of_many:
            # Hydra has made the job's folder, and a launcher may keep its own files in it.
            return state.runtime.output_dir
        chosen = Path(state.run.dir) != Path()
        return (state.run.dir if chosen else state.sweep.dir) if needed or chosen else None
    shared = is_one_of_many and not OmegaConf.is_interpolation(composed, "run_dir")
    return str(Path(str(composed.run_dir), str(state.job.num) if shared else "").expanduser())


def _recompose(state: Any, model: str) -> Config:
    kept = [text for text in state.overrides.task if not text.startswith("model=")]
    return _plain(hydra.compose("sweep", [*kept, f"model={model}"]))["model"]


def _variants(config: Config, recompose: Any) -> dict[str, Config]:
    """The model config that goes by each name in a sweep's rows."""
    if config["models"] is None:
        return {HydraConfig.get().runtime.choices.get("model") or "model": config["model"]}
    names = config["models"] if isinstance(config["models"], list) else [config["models"]]
    return {str(name): recompose(name) for name in names}
