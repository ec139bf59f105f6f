"""Fits measured series from a file. The package `identification` does the work."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ..identification.gradient.descent import gradient_descent
from ..identification.least_squares.fit import LeastSquares
from ..identification.parts import SELECTORS
from ..identification.prediction import free_run_errors
from ..identification.preparation import read_problem, uses_least_squares
from ..identification.problem import SeriesProblem
from ..identification.readers import Source
from ..integrator import Integrator
from ..runs.migrations import REVISION, task_settings
from ..training import FitOptions
from ..waiting import say
from .task import Choice, Finished, Fitter, NewData, Task


def build(
    *,
    field: Callable[..., Any],
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: Mapping[str, Any],
    hidden: int | None = None,
    initial: str = "inferred",
    warmup: int | None = None,
    window: int | None = None,
    grow_steps: int = 300,
    interpolation: str | None = None,
    log: bool = False,
    validation: float = 0.15,
    test: float = 0.15,
    method: str = "auto",
    refit: bool | None = True,
    revision: int = REVISION,
) -> Task | Fitter:
    """The task of fitting the series that `data` names. docs/fitting.md explains each setting."""
    _check_choice("method", method, "auto", "least_squares", "gradient")
    _check_choice("initial", initial, "inferred", "learned")
    _check_choice("interpolation", interpolation or "hold", "hold", "linear", "cubic")
    _check_count("grow_steps", grow_steps, 0)
    for key, value, least in ("hidden", hidden, 0), ("warmup", warmup, 1), ("window", window, 2):
        if value is not None:
            _check_count(key, value, least)
    if window and warmup:
        _check_count("window", window, warmup + 1)
    problem, made = read_problem(
        field=field,
        data=data,
        hidden=hidden,
        warmup=warmup,
        window=window,
        interpolation=interpolation,
        log=log,
        validation=validation,
        test=test,
        refit=refit,
        step=integrator.dt,
        seed=seed,
        settings=task_settings(revision),
    )
    if uses_least_squares(problem, made, integrator.solver, method):
        if jax.process_count() > 1:
            raise ValueError(
                "This series is fitted by least squares, which runs on one host. Leave hosts "
                "unset, or set task.method=gradient."
            )
        return functools.partial(_fit_by_least_squares, problem)
    descent = gradient_descent(
        dataclasses.replace(problem, both=None),
        made,
        integrator,
        batch_size=batch_size,
        initial=initial,
        grow_steps=grow_steps,
        shares=(validation, test),
    )
    return Task(*descent, stored_prefixes=("members.0.system.",))


def _choose(keys: Mapping[str, Any], fit_keys: Sequence[str], needs_task: bool) -> Choice:
    """Settle `task.method` as far as the config does. With "auto", the model decides."""
    method, by_gradients = keys.get("method", "auto"), {"method": "gradient"}
    if method not in ("auto", "least_squares"):
        return Choice()
    if needs_task:
        note = (
            "this is of task.method=gradient. Where `train` uses least squares instead, it sizes "
            "that to the budget itself."
        )
        return Choice(keys=by_gradients, note=note)
    if not fit_keys:
        return Choice(may_be_task=method == "auto", may_be_fitter=True)
    if method == "least_squares":
        raise ValueError(
            f"{fit_keys[0]} applies only to task.method=gradient. Drop one of the two."
        )
    note = f"{fit_keys[0]} is set, so this uses task.method=gradient."
    return Choice(keys=by_gradients, note=note)


def _on_new_data(model: Any, keys: Mapping[str, Any]) -> NewData:
    # The other keys of training chose its parts of another file.
    names = {field.name for field in dataclasses.fields(Source)} | {*SELECTORS}
    data = {key: value for key, value in keys["data"].items() if key in names and value is not None}
    return NewData(free_run_errors(model, data))


build.choose = _choose  # pyright: ignore[reportFunctionMemberAccess]
build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]


def _fit_by_least_squares(problem: SeriesProblem, *, options: FitOptions, **run: Any) -> Finished:
    if options.progress:
        say(
            "Fitting by least squares, with fixed Runge-Kutta steps. The optimizer, batch_size, "
            "devices and the solver's tolerances apply only to task.method=gradient."
        )
    return Finished(*LeastSquares(problem)(options=options, **run))


def _check_choice(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"task.{key} is {value!r}. It must be {' or '.join(choices)}.")


def _check_count(key: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"task.{key} is {value!r}. It must be a whole number of {least} or more.")
