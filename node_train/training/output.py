"""What a loss returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """The result of a loss that has more to tell than `(value, solution)`.

    Attributes:
        value: A scalar, or a value for each sample.
        solution: The `diffrax.Solution`, or a pytree of several.
        metrics: Scalars, or a value for each sample. Their means are logged with each update.
        model: The model as the forward pass left it. Its arrays that are not trained, such as
            running statistics, carry over to the next update unless this one is skipped.
    """

    value: ArrayLike
    solution: Any
    metrics: Mapping[str, ArrayLike] | None = None
    model: PyTree = None


def is_solution(node: Any) -> bool:
    return isinstance(node, diffrax.Solution)


def solutions_in(output: Output) -> list[diffrax.Solution]:
    return list(filter(is_solution, jax.tree.leaves(output.solution, is_leaf=is_solution)))


def as_output(returned: Any) -> Output:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    output = Output(*returned) if is_pair else returned
    if not (isinstance(output, Output) and solutions_in(output) and jnp.ndim(output.value) <= 1):
        raise ValueError(
            "The loss must return (value, solution) or an nt.Output: a scalar or one number for "
            "each sample, and the diffrax.Solution (or several), from which training learns "
            "whether the solve succeeded."
        )
    return output


def metric_means(output: Output) -> dict[str, Float[Array, ""]]:
    metrics = {} if output.metrics is None else output.metrics
    if not isinstance(metrics, Mapping):
        raise ValueError(f"Output.metrics must be a dict, not {type(metrics).__name__}.")
    for name, value in metrics.items():
        is_real = eqx.is_array_like(value) and not jnp.iscomplexobj(value)
        if not (isinstance(name, str) and is_real):
            raise ValueError(
                f"Output.metrics[{name!r}] must be a real scalar or a value for each sample, "
                "under a name that is a string."
            )
    return {name: jnp.mean(jnp.asarray(metrics[name], float)) for name in sorted(metrics)}
