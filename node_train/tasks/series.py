"""Fits measured series from a file. The package `identification` does the work."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..identification.gradient.descent import gradient_descent
from ..identification.least_squares.fit import LeastSquares
from ..identification.preparation import read_problem, uses_least_squares
from ..identification.problem import SeriesProblem
from ..integrator import Integrator
from ..runs.migrations import REVISION
from .task import Finished, Fitter, Task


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
        revision=revision,
    )
    if uses_least_squares(problem, made, integrator.solver, method):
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
    return Task(*descent)


def _fit_by_least_squares(problem: SeriesProblem, **run: Any) -> Finished:
    return Finished(*LeastSquares(problem)(**run))


def _check_choice(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"task.{key} is {value!r}. It must be {' or '.join(choices)}.")


def _check_count(key: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"task.{key} is {value!r}. It must be a whole number of {least} or more.")
