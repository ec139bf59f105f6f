"""Builds what a config describes: the task, the optimiser and the options."""

import dataclasses
import functools
import hashlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import optax
from hydra.utils import instantiate
from jaxtyping import PyTree

from ..checks import require_count
from ..planning.budget import parse_budget
from ..runs.changes import FILE_CHECKSUMS, flattened
from ..runs.migrations import REVISION
from ..sizes import built
from ..strategies.allowed import pinned_from_json
from ..tasks import Task
from ..tasks.samples import takes
from ..tasks.task import Choice, Fitter
from ..training import FitOptions
from ..training.optimiser import with_rate_in_state
from ..waiting import say, waiting
from . import weights

Config = dict[str, Any]

_PRECISIONS = (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32")
# Decay stops here, so that a run which is extended past `decay_steps` still learns.
_FINAL_SHARE = 0.02
# Beyond this, the count of a layer's weights can overflow before its size is known.
_LARGEST_SIZE = 10**7
# The keys that only `nt.fit` reads, with their defaults. Those that only say where a run computes
# are not among them, as they must not change its result.
_OF_FIT = {"strategy": "auto"} | dict.fromkeys(
    [
        "checkpoints",
        "splits",
        "updates_per_call",
        "init_from",
        "freeze",
        "patience",
        "ema",
        "profile_steps",
    ]
)


def checked_options(config: Config) -> FitOptions:
    """Also checks the other plain keys, so that a slip is caught before any data is read."""
    parse_budget(config["budget"], lambda: 2**40)
    for name in ("steps", "batch_size", *["decay_steps"] * (config["decay_steps"] is not None)):
        require_count(name, config[name])
    require_count("warmup_steps", config["warmup_steps"] or 0, least=0)
    if config["clip"] is not None and not (
        type(config["clip"]) in (int, float) and config["clip"] > 0
    ):
        raise ValueError(f"clip must be a positive number or null, not {config['clip']!r}.")
    if not isinstance(config["float64"], bool):
        raise ValueError(f"float64 must be true or false, not {config['float64']!r}.")
    if config["matmul_precision"] not in _PRECISIONS:
        raise ValueError(f"matmul_precision must be null or one of {_PRECISIONS[1:]}.")
    names = [field.name for field in dataclasses.fields(FitOptions) if field.name != "config"]
    given = {name: config[name] for name in names}
    given["cores"] = usable_cores(config)
    # Each of our own losses is a plain mean over samples, and draws nothing from a key.
    if given["splits"] is None and _is_built_in(config):
        given["splits"] = "auto"
    if isinstance(given["strategy"], dict):
        given["strategy"] = pinned_from_json(given["strategy"])
    return FitOptions(**given, config=config)


def _is_built_in(config: Config) -> bool:
    return str((config.get("task") or {}).get("_target_")).startswith("node_train.")


def usable_cores(config: Config) -> int:
    """How many may share a batch."""
    if config["cores"] is not None:
        require_count("cores", config["cores"])
        return config["cores"]
    if not _is_built_in(config) or config["devices"] is not None:
        return 1
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _builder(config: Config, group: str) -> Any:
    """The group's `_target_` with its keys bound, which must all be arguments of it."""
    if "_target_" not in (config.get(group) or {}):
        raise ValueError(f"The config needs {group}._target_. Choose an experiment and a {group}.")
    # Text from the user has been resolved once already.
    bound = instantiate(_escaped(config[group]), _partial_=True, _convert_="all")
    try:
        inspect.signature(bound.func).bind_partial(**bound.keywords)
    except TypeError as error:
        target = config[group]["_target_"]
        raise ValueError(f"{target} {error}. Check the keys under `{group}`.") from None
    return bound


def _escaped(node: Any) -> Any:
    return jax.tree.map(lambda x: x.replace("${", r"\${") if isinstance(x, str) else x, node)


def task_function(config: Config) -> Any:
    return instantiate({"_target_": config["task"]["_target_"]}, _partial_=True).func


def builders_choice(config: Config, *, needs_task: bool) -> Choice:
    """Ask the task's builder what it will return. This may be called before JAX has started."""
    # Importing a user's module could make an array, and so start JAX.
    if not _is_built_in(config):
        return Choice()
    builder = task_function(config)
    if not hasattr(builder, "choose"):
        return Choice()
    given = flattened(config)
    fit_keys = [key for key, default in _OF_FIT.items() if given.get(key) != default]
    return builder.choose(config["task"], fit_keys, needs_task)


def build_task(config: Config) -> Task:
    """Build the task for planning and timing its gradient, even if `train` would use a `Fitter`."""
    return _on_host(config, _built(_as_chosen(config, builders_choice(config, needs_task=True))))


def build_for_training(config: Config) -> Task | Fitter:
    """Build what `node-train train` runs."""
    choice = builders_choice(config, needs_task=False)
    config = _as_chosen(config, choice)
    if not choice.may_be_fitter:
        return _on_host(config, _built(config))
    # JAX takes its pool from a GPU at the first operation there, and a `Fitter` needs none.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        task = _built(config)
    return _on_host(config, task) if isinstance(task, Task) else task


def _as_chosen(config: Config, choice: Choice) -> Config:
    if choice.note:
        say(f"Note: {choice.note}")
    return config | {"task": config["task"] | choice.keys} if choice.keys else config


class _SizedBuilder(functools.partial):
    """Works out the size of the weights before it makes them."""

    sizes: dict[str, Any]
    budget_bytes: int

    def __call__(self, *args: Any, **keys: Any) -> Any:
        build = functools.partial(self.func, *self.args, *args, **(self.keywords | keys))
        return built("The model's weights", build, self.sizes, self.budget_bytes)


def _field_builder(config: Config) -> Any:
    bound = _builder(config, "model")
    # A user's builder may not be one that can be traced, or be called twice.
    if not config["model"]["_target_"].startswith("node_train."):
        return bound
    sized = _SizedBuilder(bound.func, *bound.args, **bound.keywords)
    sized.sizes = _sizes(config)
    for key, size in sized.sizes.items():
        if size > _LARGEST_SIZE:
            raise ValueError(f"{key}={size} is over the limit of {_LARGEST_SIZE:,}. Lower it.")
    sized.budget_bytes = parse_budget(config["budget"], lambda: 2**62)
    return sized


def _sizes(config: Config) -> dict[str, int]:
    """The keys that may set the size of a built-in model."""
    sizes = {f"task.{key}": config["task"].get(key) for key in ("hidden", "channels", "kernel")}
    sizes |= {f"model.{key}": value for key, value in config["model"].items()}
    return {key: value for key, value in sizes.items() if type(value) is int}


def build_integrator(config: Config) -> Any:
    solver = {"solver": {"_target_": "node_train.tasks.Integrator", **config["solver"]}}
    return _builder(solver, "solver")()


def _built(config: Config) -> Any:
    with waiting("reading the data and building the model", is_shown=config["progress"]):
        builder = _builder(config, "task")
        if _is_built_in(config) and takes(builder, "revision"):
            builder = functools.partial(builder, revision=config.get("revision", REVISION))
        return builder(
            field=_field_builder(config),
            integrator=build_integrator(config),
            batch_size=config["batch_size"],
            seed=config["seed"],
        )


def _on_host(config: Config, task: Any) -> Task:
    if not isinstance(task, Task):
        raise ValueError(f"{config['task']['_target_']} must return a node_train.tasks.Task.")
    # Training makes its own copy of the weights, and this one need not stay on the GPU.
    arrays, rest = eqx.partition(task.model, eqx.is_inexact_array)
    task = dataclasses.replace(task, model=eqx.combine(jax.device_get(arrays), rest))
    if jax.process_count() > 1:
        return task.share(jax.process_index(), jax.process_count())
    return task


def trainable(config: Config, model: PyTree) -> PyTree:
    patterns = config["freeze"]
    if not patterns:
        return None
    return weights.all_but(
        model, list(map(str, patterns if isinstance(patterns, list) else [patterns]))
    )


def with_file_checksums(config: Config) -> Config:
    """So that a resumed run can tell whether its data changed."""
    checksums = {}
    for key, value in flattened(config["task"]).items():
        if key.endswith(".path") and value and (path := Path(str(value)).expanduser()).is_file():
            with open(path, "rb") as file:
                checksums[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return config | {FILE_CHECKSUMS: checksums} if checksums else config


def _share_of_rate(warmup_steps: int | None, decay_steps: int | None) -> optax.Schedule:
    """Return the factor on the learning rate, by the number of updates that have been made."""
    decay = optax.constant_schedule(1.0)
    if decay_steps:
        decay = optax.cosine_decay_schedule(1.0, decay_steps, _FINAL_SHARE)
    if not warmup_steps:
        return decay
    rise = optax.linear_schedule(1 / warmup_steps, 1.0, warmup_steps - 1 or 1)
    return lambda count: rise(count) * decay(count)


def build_optimizer(config: Config) -> optax.GradientTransformation:
    rate: Any = config["optimizer"].get("learning_rate", 0)
    if not (isinstance(rate, dict) or (type(rate) in (int, float) and rate >= 0)):
        raise ValueError(f"optimizer.learning_rate must be a number from 0, not {rate!r}.")
    clip = optax.clip_by_global_norm(config["clip"]) if config["clip"] else optax.identity()
    decay = _share_of_rate(config["warmup_steps"], config["decay_steps"])
    builder = _builder(config, "optimizer")

    def build(**keys: Any) -> optax.GradientTransformation:
        return optax.chain(clip, builder(**keys), optax.scale_by_schedule(decay))

    # Only optax's own are known to take a rate that is an array.
    if not (config["optimizer"]["_target_"].startswith("optax.") and rate):
        return build()
    schedule = builder.keywords["learning_rate"] if isinstance(rate, dict) else None

    def effective(base: Any, state: tuple) -> Any:
        return (schedule(state[-1].count) if schedule else base) * decay(state[-1].count)

    first = 1.0 if isinstance(rate, dict) else rate
    return with_rate_in_state(lambda base: build(learning_rate=schedule or base), first, effective)
