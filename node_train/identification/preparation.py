"""Makes a problem from a file and a few settings, and chooses the method that fits it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import diffrax
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ..runs.migrations import TaskSettings
from ..sizes import require_room
from ..zoo.known import KnownField
from ..zoo.structured import CorrectedLinearField, corrected_linear_field
from .least_squares.simulator import weights_of
from .parts import names_part, usable_parts, whole_parts
from .prediction import starts_at_first_row
from .problem import SeriesProblem
from .readers import SeriesData
from .scaling import Scaling, state_scales

# The work of a least-squares iteration grows with the square of this, and then with its cube.
FEW_WEIGHTS = 1000


def read_problem(
    *,
    field: Callable[..., Any],
    data: Mapping[str, Any],
    hidden: int | None,
    warmup: int | None,
    window: int | None,
    interpolation: str | None,
    log: bool,
    validation: float,
    test: float,
    refit: bool | None,
    step: float | None,
    seed: int,
    settings: TaskSettings,
) -> tuple[SeriesProblem, Any]:
    """Read the series that `data` names, and return the problem with a field that suits it."""
    hold = interpolation in (None, "hold")
    whole = whole_parts(data, validation, test, hold, is_strict=settings.checks_files)
    training = usable_parts(whole, data, from_first_row=True)["training"]
    field_key = jax.random.split(jax.random.key(seed))[0]
    observed, inputs = len(training.observed_names), len(training.input_names)
    size = _keyword(field, "states") or observed + (hidden or 0)
    made = _field(field, size, inputs, field_key)
    parts = usable_parts(whole, data, starts_at_first_row(made, training))
    training = parts["training"]
    scaling = Scaling.fit(training, log, settings.finds_constants_by_range)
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
        step=step,
        seed=seed,
    )
    return problem, made


def uses_least_squares(
    problem: SeriesProblem, made: Any, solver: diffrax.AbstractSolver, method: str
) -> bool:
    """Return whether least squares fits the field `made`. Refuse a fit that has no room."""
    is_stiff = isinstance(solver, diffrax.AbstractImplicitSolver)
    suits_squares = len(weights_of(made)) <= FEW_WEIGHTS and not is_stiff
    by_squares = method == "least_squares" or (method == "auto" and suits_squares)
    # Gradient descent starts a black box from a linear model, which least squares fits.
    inputs = len(problem.parts["training"].input_names)
    linear_weights = problem.size * (problem.size + inputs + 1) if problem.field is None else 0
    unknowns = len(weights_of(made)) if by_squares else linear_weights
    width = _keyword(problem.builder, "width") if by_squares else None
    sizes = {"task.hidden": problem.hidden, "model.width": width}
    require_room("The normal equations of least squares", 32 * unknowns**2, sizes)
    return by_squares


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
