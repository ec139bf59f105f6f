"""Picks the verb, lets Hydra compose its config, and finds each job a process and a folder."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ..cautions import caution, plain_cautions
from ..runs import migrations
from ..waiting import say
from . import jobs, overrides
from .errors import short_errors
from .experiment import Config
from .stored_config import for_evaluation, named_code, with_stored_keys

_USAGE = """\
Usage: node-train VERB [key=value ...]

  train    experiment=NAME budget=2GiB steps=N seed=S run_dir=DIR
  plan     experiment=NAME budget=2GiB run_dir=DIR [target=h100]
  sweep    experiment=NAME 'budgets=[64MiB,1GiB]' run_dir=DIR
  report   run_dir=DIR
  evaluate run_dir=DIR [snapshot=STEP] [data.path=FILE] [solver=NAME]
  predict  run_dir=DIR data.path=FILE output=FILE

`node-train VERB --help` lists the experiments and every key."""
_CONFIGS = {"train": "config"} | {
    verb: verb for verb in ("plan", "sweep", "report", "evaluate", "predict")
}
_PLANNING_VERBS = ("train", "plan", "sweep")
_GROUPS = ("experiment", "model", "solver", "optimizer")


def main(argv: Sequence[str] | None = None) -> None:
    verb, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in ("-h", "--help"):
        print(_USAGE)
        return
    if verb not in _CONFIGS:
        sys.exit(f"Error: there is no verb {verb!r}.\n\n{_USAGE}")
    # argparse takes overrides only in one unbroken run.
    rest.sort(key=lambda word: not word.startswith("-") and ("=" in word or word.startswith("~")))
    is_multirun = bool({"-m", "--multirun"} & set(rest))
    rest = [overrides.quoted(word, is_multirun) for word in rest]
    compose_and_run = hydra.main(str(_config_folder()), _CONFIGS[verb], version_base="1.3")

    def run(config: DictConfig) -> float | None:
        return _dispatch(verb, config)

    with short_errors(), _as_command(verb, rest):
        try:
            compose_and_run(run)()
        except ConfigCompositionException as error:
            if unknown := re.match(
                r"Could not override '([^']+)'\.\s+(To append|No match)", str(error)
            ):
                raise ValueError(_no_such_key(verb, unknown[1], rest)) from None
            raise


def _config_folder() -> Path:
    packaged = Path(__file__).with_name("conf")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "conf"


@contextlib.contextmanager
def _as_command(verb: str, words: list[str]) -> Iterator[None]:
    """Hydra reads `sys.argv`, and raises its errors instead of printing them only if asked to."""
    argv, was_set = sys.argv, bool(os.environ.get("HYDRA_FULL_ERROR"))
    sys.argv = [f"node-train {verb}", *words]
    os.environ["HYDRA_FULL_ERROR"] = os.environ["HYDRA_FULL_ERROR"] if was_set else "1"
    try:
        yield
    finally:
        sys.argv = argv
        if not was_set:
            del os.environ["HYDRA_FULL_ERROR"]


def _declared(verb: str) -> Config:
    """The keys that the verb itself reads."""
    names = {"config", verb} - {"train"} if verb in _PLANNING_VERBS else {verb}
    files = [OmegaConf.load(_config_folder() / f"{name}.yaml") for name in sorted(names)]
    keys: Any = OmegaConf.to_container(OmegaConf.merge(*files))
    del keys["defaults"]
    return keys


def _built_in_code() -> set[str]:
    files = (path for group in _GROUPS for path in (_config_folder() / group).glob("*.yaml"))
    return {name for path in files for name, _ in named_code(_unresolved(OmegaConf.load(path)))}


def _no_such_key(verb: str, key: str, words: list[str]) -> str:
    known = _declared(verb)
    if verb in _PLANNING_VERBS:
        chosen = [word for word in words if word.partition("=")[0] in _GROUPS]
        # A user's own experiment is not found here, and then the verb's keys have to do.
        with (
            contextlib.suppress(HydraException),
            hydra.initialize_config_dir(str(_config_folder()), version_base="1.3"),
        ):
            known = _unresolved(hydra.compose(_CONFIGS[verb], chosen)) | {"experiment": None}
    advice = overrides.suggestion(key, overrides.with_groups(known))
    if key.split(".")[0] in ("task", *_GROUPS[1:]) and "." in key:
        advice += f" To pass a new argument to the {key.split('.')[0]}, write +{key}=VALUE."
    return f"There is no key {key}.{advice} `node-train {verb} --help` lists the keys."


def _warn_of_unread_keys(verb: str, composed: DictConfig) -> None:
    unresolved = _unresolved(composed)
    unread = list(overrides.unread_keys(unresolved, _declared(verb)))
    known = [key for key in overrides.with_groups(unresolved) if key not in unread]
    for key in unread:
        advice = overrides.suggestion(key, known)
        caution(f"nothing reads the key {key}, so it has no effect.{advice}")


def _unresolved(config: Any) -> Any:
    return OmegaConf.to_container(config)


def _plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


# A launcher may call this in another process.
@plain_cautions()
def _dispatch(verb: str, composed: DictConfig) -> float | None:
    state = HydraConfig.get()
    is_one_of_many = state.mode == RunMode.MULTIRUN
    _warn_of_unread_keys(verb, composed)
    settled: Config = {}
    if verb in _PLANNING_VERBS:
        settled["run_dir"] = _run_dir(composed, is_one_of_many, needed=verb != "plan")
        settled["revision"] = migrations.REVISION
    if verb == "train" and os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        settled["resume"] = True
    if verb == "train":
        settled["experiment"] = state.runtime.choices.get("experiment")
    config = _plain(composed) | settled
    if verb in _PLANNING_VERBS:
        # It may have been copied from the plan of an earlier release.
        config["strategy"] = migrations.candidate(config["strategy"])
    typed = [word.partition("=")[0].lstrip("+~") for word in state.overrides.task]
    if verb == "evaluate":
        jobs.find_users_code(verb, config)
        config |= for_evaluation(config, typed, _built_in_code())
    if verb == "sweep" or (verb == "train" and config["resume"]):
        stored = Path(str(config["run_dir"]), "sweep.json" if verb == "sweep" else "config.json")
        config = with_stored_keys(config, _unresolved(composed), stored, typed, _built_in_code())
    is_submitted = is_one_of_many and "submitit" in state.launcher._target_
    if verb == "train" and is_submitted and int(os.environ.get("SLURM_NTASKS", "1")) > 1:
        # Each GPU has a process, and together they make one run.
        config["hosts"]["coordinator"] = config["hosts"]["coordinator"] or "auto"
    if verb == "sweep":
        config["variants"] = _variants(config, functools.partial(_recompose, state))
        config["last_step"] = max(_steps_of_experiment(state), _whole_or_zero(config["steps"]))

    # Submitit gives each job a process, and signals that very process before a requeue.
    if is_one_of_many and not is_submitted:
        say(" ".join([f"Job {state.job.num}:", *state.overrides.task]))
        outcome = jobs.in_fresh_process(verb, config)
        if outcome.failure:
            raise ChildProcessError(f"Job {state.job.num} failed. {outcome.failure}")
        score = outcome.score
    else:
        with short_errors():
            score = jobs.run(verb, config)
    if score is None and is_one_of_many and "BasicSweeper" not in state.sweeper._target_:
        raise ValueError(
            "The sweeper needs a validation loss, but this job has no validation data."
        )
    return score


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


def _steps_of_experiment(state: Any) -> int:
    """Return the steps of the run that a sweep stands in for."""
    chosen = [text for text in state.overrides.task if text.lstrip("+").startswith("experiment=")]
    return _whole_or_zero(hydra.compose("config", chosen).steps)


def _whole_or_zero(steps: Any) -> int:
    return steps if type(steps) is int else 0


def _variants(config: Config, recompose: Any) -> dict[str, Config]:
    """The model config that goes by each name in a sweep's rows."""
    if config["models"] is None:
        return {HydraConfig.get().runtime.choices.get("model") or "model": config["model"]}
    names = config["models"] if isinstance(config["models"], list) else [config["models"]]
    return {str(name): recompose(name) for name in names}
