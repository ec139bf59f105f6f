"""Builds the series task from a file and a few settings."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import diffrax
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ...data import SeriesData
from ...integrator import Integrator
from ...runs.migrations import REVISION
from ...zoo.known import KnownField
from ...zoo.structured import CorrectedLinearField, corrected_linear_field
from ..sizes import require_room
from ..task import Fitter, Task
from .gradient.task import gradient_task
from .least_squares.fit import LeastSquares
from .least_squares.simulator import weights_of
from .parts import names_part, usable_parts, whole_parts
from .prediction import starts_at_first_row
from .problem import SeriesProblem
from .scaling import Scaling, state_scales

# The work of a least-squares iteration grows with the square of this, and then with its cube.
FEW_WEIGHTS = 1000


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
    hold = interpolation in (None, "hold")
    whole = whole_parts(data, validation, test, hold, is_strict=revision > 1)
    training = usable_parts(whole, data, from_first_row=True)["training"]
    field_key = jax.random.split(jax.random.key(seed))[0]
    observed, inputs = len(training.observed_names), len(training.input_names)
    size = _keyword(field, "states") or observed + (hidden or 0)
    made = _field(field, size, inputs, field_key)
    parts = usable_parts(whole, data, starts_at_first_row(made, training))
    training = parts["training"]
    scaling = Scaling.fit(training, log)
    made = _on_scale(made, size, scaling)
    _check_equations(made, size, training)

    both = None
    if refit and "validation" in parts and not names_part(data, "validation"):
        joined = whole_parts(data, 0, test, hold, is_strict=False)
        both = usable_parts(joined, data, starts_at_first_row(made, training))["training"]

    is_black_box = getattr(field, "func", field) is corrected_linear_field
    problem = SeriesProblem(
        parts=parts,
        both=both,
        data=data,
        scaling=scaling,
        builder=field,
        field=None if is_black_box else made,
        size=size,
        hidden=hidden,
        window=window,
        warmup=warmup,
        interpolation=interpolation,
        step=integrator.dt,
        seed=seed,
    )
    is_stiff = isinstance(integrator.solver, diffrax.AbstractImplicitSolver)
    suits_squares = len(weights_of(made)) <= FEW_WEIGHTS and not is_stiff
    by_squares = method == "least_squares" or (method == "auto" and suits_squares)
    # Gradient descent starts a black box from a linear model, which least squares fits.
    unknowns = len(weights_of(made)) if by_squares else is_black_box * size * (size + inputs + 1)
    sizes = {"task.hidden": hidden, "model.width": _keyword(field, "width") if by_squares else None}
    require_room("The normal equations of least squares", 32 * unknowns**2, sizes)
    if by_squares:
        return LeastSquares(problem)
    return gradient_task(
        dataclasses.replace(problem, both=None),
        made,
        integrator,
        batch_size=batch_size,
        initial=initial,
        grow_steps=grow_steps,
        shares=(validation, test),
    )


def _keyword(builder: Callable[..., Any], name: str) -> Any:
    """What the config has bound to that argument of the builder, if anything."""
    return getattr(builder, "keywords", {}).get(name)


def _field(builder: Callable[..., Any], size: int, inputs: int, key: PRNGKeyArray) -> Any:
    parameters = inspect.signature(builder).parameters
    open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    if inputs and "inputs" not in parameters and not open_ended:
        raise ValueError(
            "This model takes no measured inputs. Use model=driven, or drop data.inputs."
        )
    return builder(size, key=key, inputs=inputs) if inputs else builder(size, key=key)


def _on_scale(field: Any, size: int, scaling: Scaling) -> Any:
    if not isinstance(field, KnownField):
        return field
    centre, spread = (np.array(x[:size]) for x in state_scales(scaling, size))
    if scaling.log:
        centre, spread = np.exp(centre), np.exp(centre) * spread
    return dataclasses.replace(
        field,
        centre=(*centre.tolist(), *scaling.input_centre),
        spread=(*spread.tolist(), *scaling.input_spread),
        time_unit=scaling.time_unit,
    )


def _check_equations(field: Any, size: int, training: SeriesData) -> None:
    columns = 0 if training.doses is None else training.doses.shape[2]
    is_known = isinstance(field, KnownField)
    if (
        not isinstance(field, CorrectedLinearField)
        and len(field.dosed if is_known else ()) != columns
    ):
        raise ValueError(
            f"data.doses names {columns} column(s). For each, model.dosed of known equations must "
            "give the index of the state that it is added to, such as '+model.dosed=[0]'."
        )
    if size < len(training.observed_names) and not (is_known and field.output):
        raise ValueError(
            f"model.states={size} is fewer than the observed columns. Give model.output."
        )


def _check_choice(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"task.{key} is {value!r}. It must be {' or '.join(choices)}.")


def _check_count(key: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"task.{key} is {value!r}. It must be a whole number of {least} or more.")
