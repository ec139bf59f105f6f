"""Densities in the plane to try a flow on."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_SAMPLES = 20_000
_ANGLES = np.arange(6) * np.pi / 3
_CENTRES = 2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_SPREAD = 0.35


def sample(name: str) -> Float[np.ndarray, "samples 2"]:
    if name == "mixture":
        rng = np.random.default_rng(0)
        return rng.normal(rng.choice(_CENTRES, _SAMPLES), _SPREAD)
    if name not in ("moons", "circles"):
        raise ValueError(f"data.toy must be mixture, moons or circles, not {name!r}.")
    from sklearn import datasets  # Slow to import.

    options = {"factor": 0.5} if name == "circles" else {}
    return getattr(datasets, f"make_{name}")(_SAMPLES, noise=0.08, random_state=0, **options)[0]


def mixture_log_prob(x: Float[Array, "samples 2"]) -> Float[Array, " samples"]:
    """Six equal Gaussians on a ring."""
    each = jax.scipy.stats.norm.logpdf(x[:, None], _CENTRES[None], _SPREAD).sum(-1)
    return jax.nn.logsumexp(each, axis=1) - jnp.log(len(_CENTRES))
