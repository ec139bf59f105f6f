"""Measures how far apart the results of two programs are."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

# Rounding stays below this, in units of the square root of the coarsest dtype's epsilon.
_ROUNDING = 3
# Two programs may choose other adaptive steps, and then agree only to the solver's tolerance.
_OTHER_STEPS = 0.05
_NOISE_FLOOR = 1e-4


def agree(found: PyTree, expected: PyTree, *, is_adaptive: bool) -> bool:
    """Return whether the results of two programs differ by no more than rounding explains."""
    dtypes = [x.dtype for x in jax.tree.leaves(expected) if eqx.is_inexact_array(x)]
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in (*dtypes, np.float32))
    tolerance = max(_ROUNDING * math.sqrt(epsilon), _OTHER_STEPS * is_adaptive)
    return distance(found, expected, floor=_NOISE_FLOOR) <= tolerance


def distance(found: PyTree, expected: PyTree, *, floor: float = 0.0) -> float:
    """Return the largest distance between matching leaves, relative to the expected leaf's norm.

    A leaf whose norm is below `floor` times the largest norm is measured against that instead,
    since it may hold nothing but rounding. NaN and infinity are equal only to themselves.
    """
    (own, structure), (others, other_structure) = map(jax.tree.flatten, (found, expected))
    if structure != other_structure:
        return math.inf
    gaps_and_norms = list(map(_gap_and_norm, own, others))
    pairs = zip(others, gaps_and_norms, strict=True)
    least_norm = floor * max((x[1] for leaf, x in pairs if eqx.is_inexact_array(leaf)), default=0)
    with np.errstate(divide="ignore"):
        ratios = [np.divide(gap, max(norm, least_norm)) for gap, norm in gaps_and_norms if gap]
    return float(max(ratios, default=0))


def _gap_and_norm(found: object, expected: object) -> tuple[float, float]:
    if not (eqx.is_array_like(found) and eqx.is_array_like(expected)):
        return 0 if found == expected else math.inf, 0
    x, y = _numbers(found), _numbers(expected)
    is_finite = np.isfinite(y)
    if x.shape != y.shape or not np.array_equal(x[~is_finite], y[~is_finite], equal_nan=True):
        return math.inf, 0
    gap = float(np.linalg.norm(x[is_finite] - y[is_finite]))
    return math.inf if math.isnan(gap) else gap, float(np.linalg.norm(y[is_finite]))


def _numbers(leaf: object) -> np.ndarray:
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    return array.astype(complex if np.iscomplexobj(array) else float)
