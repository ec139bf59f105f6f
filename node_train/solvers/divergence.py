"""The exact divergence of a locally connected field, by graph colouring."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..backend.jaxprs import import_asdex
from .stages import State, Vector, flatten

_Indices = Int[np.ndarray, " entries"]


@final
class _SparseDivergence(eqx.Module):
    colours: Int[Array, " size"]
    passes: int = eqx.field(static=True)
    mode: str = eqx.field(static=True)

    def __call__(
        self, field: Callable, t: ArrayLike, y: State, args: Any
    ) -> tuple[State, Float[Array, ""]]:
        flat, unflatten = ravel_pytree(y)
        if flat.shape != self.colours.shape:
            raise ValueError(
                f"This divergence was built for {self.colours.size} states, but got {flat.size}. "
                "Build another for this shape, or use jax.vmap for a batch."
            )

        def flat_field(v: Vector) -> Vector:
            return flatten(field(t, unflatten(v), args))

        linearise = jax.linearize if self.mode == "forward" else jax.vjp
        slope, product = linearise(flat_field, flat)
        # States of one colour do not read each other, so one product gives all their diagonal
        # entries.
        seeds = self.colours[None, :] == jnp.arange(self.passes)[:, None]
        (products,) = jax.tree.leaves(jax.vmap(product)(seeds.astype(flat.dtype)))
        return unflatten(slope), jnp.sum(jnp.where(seeds, products, 0))


def sparse_divergence(
    field: Callable,
    y: PyTree[ArrayLike],
    pattern: tuple[Any, Any] | None = None,
    *,
    args: Any = None,
    mode: Literal["forward", "reverse"] = "forward",
) -> _SparseDivergence:
    """Build `divergence(field, t, y, args) -> (field(t, y, args), trace of its Jacobian)`.

    Call this once, outside `jit`. The result can be jitted, vmapped and differentiated, and holds
    for any values of the field's parameters. Its `passes` counts its Jacobian products.

    Args:
        field: A vector field `(t, y, args)`.
        y: An example of one state, without a batch axis.
        pattern: Rows and columns of the Jacobian's nonzeros, for the flattened state. By default
            `field.sparsity(y.shape)` if there is such a method, or else detected from the code.
        args: An example of the field's `args`.
        mode: Both modes need the same number of passes. Use "reverse" if the field has a
            `custom_vjp`.
    """
    asdex = import_asdex()
    if mode not in ("forward", "reverse"):
        raise ValueError(f'mode must be "forward" or "reverse", but got {mode!r}.')
    flat, unflatten = ravel_pytree(y)
    size = flat.size
    # Parameters are arguments, so that a weight which is zero today is not taken for structure.
    parameters, rest = eqx.partition((field, args), eqx.is_inexact_array)
    weights, rebuild = ravel_pytree(parameters)

    def flat_field(v: Vector, t: Array, weights: Array) -> Vector:
        field, args = eqx.combine(rebuild(weights), rest)
        return flatten(field(t, unflatten(v), args))

    # Away from the example, whose zeros could hide entries. Upwards, as many states are positive.
    random = np.random.default_rng(0)
    v, t, weights = (
        x + jnp.asarray(random.uniform(0.01, 0.1, x.shape), x.dtype)
        for x in (flat, jnp.zeros((), flat.dtype), weights)
    )
    if pattern is None and hasattr(field, "sparsity") and eqx.is_array(y):
        pattern = field.sparsity(np.shape(y))  # pyright: ignore[reportFunctionMemberAccess]
    if pattern is None:
        pattern = _detect(flat_field, v, t, weights)
    rows, columns = _validated(pattern, size)
    _check(lambda v: flat_field(v, t, weights), v, rows, columns, mode)

    # The trace needs only neighbours to differ in colour, which takes fewer colours than the
    # whole Jacobian. Colouring the columns of the edge-by-state incidence matrix gives that.
    ends = np.stack([rows, columns], axis=1)[rows != columns]
    edges = np.repeat(np.arange(len(ends)), 2)
    incidence = asdex.SparsityPattern.from_coo(edges, ends.ravel(), (len(ends), size))
    colours, passes = asdex.color_cols(incidence)
    return _SparseDivergence(jnp.asarray(colours), passes, mode)


def _detect(flat_field: Callable, *example: Array) -> tuple[_Indices, _Indices]:
    try:
        found = import_asdex().jacobian_sparsity(flat_field, *example, argnums=0)
    except NotImplementedError as error:
        raise ValueError(
            "The field uses an operation whose sparsity cannot be detected. Pass "
            f"pattern=(rows, columns). The detector said: {error}"
        ) from error
    return np.asarray(found.rows), np.asarray(found.cols)


def _validated(pattern: Any, size: int) -> tuple[_Indices, _Indices]:
    """The pattern without repeats, and with the whole diagonal."""
    parts = [np.asarray(part) for part in pattern]
    if len(parts) != 2 or not all(
        part.ndim == 1
        and part.shape == parts[0].shape
        and np.issubdtype(part.dtype, np.integer)
        and np.all((part >= 0) & (part < size))
        for part in parts
    ):
        raise ValueError(
            "pattern must be (rows, columns): two integer vectors of equal length, with values "
            f"from 0 to {size - 1}. For a mask, pass numpy.nonzero(mask)."
        )
    rows, columns = (part.astype(np.int64) for part in parts)
    return np.divmod(np.union1d(rows * size + columns, np.arange(size) * (size + 1)), size)


def _check(function: Callable, v: Vector, rows: _Indices, columns: _Indices, mode: str) -> None:
    """Compare a random product with the Jacobian that the pattern gives against autodiff's."""
    import asdex

    sparsity = asdex.SparsityPattern.from_coo(rows, columns, (v.size, v.size))  # pyright: ignore[reportArgumentType]
    with warnings.catch_warnings():
        # A dense pattern is slow, not wrong.
        warnings.simplefilter("ignore", asdex.DenseColoringWarning)
        # Unless the field needs reverse mode, asdex takes the mode with fewer passes.
        colouring = asdex.jacobian_coloring_from_sparsity(
            sparsity, mode="rev" if mode == "reverse" else None
        )
    probe = np.random.default_rng(1).uniform(1, 2, v.size).astype(v.dtype)

    @jax.jit
    def evaluate(v: Vector) -> tuple[Any, Vector]:
        jacobian = asdex.jacobian_from_coloring(function, colouring)(v)
        return jacobian, jax.vjp(function, v)[1](probe)[0]

    with jax.default_matmul_precision("highest"):
        jacobian, expected = evaluate(v)
    if not np.all(np.isfinite(expected)):
        raise ValueError(
            "The field's Jacobian is not finite near the example state, so its pattern cannot be "
            "checked. Pass a state well inside the field's domain."
        )
    rows, columns = np.asarray(jacobian.indices).T
    terms = np.asarray(jacobian.data) * probe[rows]
    magnitude = np.bincount(columns, np.abs(terms), v.size)
    error = np.abs(np.bincount(columns, terms, v.size) - np.asarray(expected))
    wrong = ~(error <= 100 * np.finfo(v.dtype).eps * (magnitude + magnitude.mean()))
    if wrong.any():
        raise ValueError(
            f"The sparsity pattern misses nonzeros of the Jacobian: a random check failed at "
            f"{wrong.sum()} of {v.size} states. Add the missing entries, or leave the pattern out "
            "to have it detected. Float arrays in the field count as trainable, so keep masks "
            "as booleans."
        )
