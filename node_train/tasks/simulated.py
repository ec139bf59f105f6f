"""Tasks that recover a known system from its trajectories. The model is the field itself."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import scipy.linalg
import scipy.ndimage
from jaxtyping import Array

from .. import zoo
from ..integrator import Integrator
from ..sizes import require_room
from ..training import Evaluation
from .task import Task, shuffled

_TRAJECTORIES = 1024


def _trusted(solution: Any) -> Array:
    return jnp.where(diffrax.is_okay(solution.result), solution.ys, jnp.nan)


def _summarise(rows: dict[str, np.ndarray]) -> dict[str, float]:
    means = {name: float(values.mean()) for name, values in rows.items()}
    return {"rmse": means.pop("square_error") ** 0.5, **means}


def oscillator(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    damping: float = 0.1,
    noise: float = 0.0,
    duration: float = 5.0,
    points: int = 21,
    test_duration: float = 10.0,
) -> Task:
    """x'' = -x - damping x', seen with noise at `points` times. The test is free of noise."""
    require_room("The trajectories", 16 * _TRAJECTORIES * points, {"task.points": points})
    rng = np.random.default_rng(0)
    system = np.array([[0.0, 1.0], [-1.0, -damping]])

    def trajectories(count: int, ts: np.ndarray) -> np.ndarray:
        radius, angle = rng.uniform(0.5, 1.5, count), rng.uniform(0, 2 * np.pi, count)
        starts = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
        return np.einsum("tij,nj->nti", scipy.linalg.expm(ts[:, None, None] * system[None]), starts)

    ts, test_ts = np.linspace(0, duration, points), np.linspace(0, test_duration, 201)
    train = trajectories(_TRAJECTORIES, ts)
    train += rng.normal(0, noise, train.shape)

    def loss(model: Any, ys: Array) -> tuple[Array, diffrax.Solution]:
        solution: Any = jax.vmap(lambda y: integrator(model, y[0], ts))(ys)
        return jnp.mean((solution.ys - ys) ** 2, axis=(1, 2)), solution

    def measure(model: Any, ys: Array) -> dict[str, Array]:
        solve = functools.partial(integrator, model, ts=test_ts)
        predicted = jax.vmap(lambda y: _trusted(solve(y[0])))(ys)
        energy_error = 0.5 * jnp.sum(predicted**2 - ys**2, axis=2)
        return {
            "square_error": jnp.mean((predicted - ys) ** 2, axis=(1, 2)),
            "energy_mse": jnp.mean(energy_error**2, axis=1),
        }

    test = Evaluation(measure, trajectories(32, test_ts), _summarise)
    return Task(field(2, key=jr.key(seed)), loss, shuffled(train, batch_size, seed), test=test)


def _fitzhugh_nagumo(y: Array) -> Array:
    u, v = y[..., 0], y[..., 1]
    return jnp.stack([u - u**3 - v, 0.5 * (u - v)], axis=-1)


def grid(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    side: int = 256,
    diffusion: float = 20.0,
    samples: int = 4,
) -> Task:
    """Diffusion with a FitzHugh-Nagumo reaction on a periodic grid, seen at t=0 and t=1."""
    sizes = {"task.side": side, "task.samples": samples}
    require_room("The grids", 32 * (samples + 1) * side**2, sizes)
    rng = np.random.default_rng(0)
    rough = rng.normal(size=(samples + 1, side, side, 2))
    smooth = scipy.ndimage.gaussian_filter(rough, side / 16, mode="wrap", axes=(1, 2))
    # Little but the mean survives strong diffusion, so it must not be the reaction's fixed point.
    starts = 0.5 * smooth / smooth.std() + 0.1 * rough + np.array([0.5, -0.3])

    def end(model: Any, y0: Array) -> diffrax.Solution:
        return integrator.end(model, y0, 0.0, 1.0)

    truth = zoo.reaction_diffusion(2, key=jr.key(0), diffusion=diffusion)
    truth = eqx.tree_at(lambda model: model.reaction, truth, _fitzhugh_nagumo)
    simulate = jax.jit(lambda y0: _trusted(end(truth, y0))[0])
    ends = np.stack([simulate(y0) for y0 in starts])
    if np.isnan(ends).any():
        raise ValueError(
            "This solver cannot solve the grid. Raise solver.max_steps, or use solver=split."
        )

    def loss(model: Any, batch: tuple) -> tuple[Array, diffrax.Solution]:
        solution: Any = jax.vmap(lambda y0: end(model, y0))(batch[0])
        return jnp.mean((solution.ys[:, 0] - batch[1]) ** 2, axis=(1, 2, 3)), solution

    def measure(model: Any, batch: tuple) -> dict[str, Array]:
        predicted = jax.vmap(lambda y0: _trusted(end(model, y0))[0])(batch[0])
        return {"square_error": jnp.mean((predicted - batch[1]) ** 2, axis=(1, 2, 3))}

    batches = shuffled((starts[1:], ends[1:]), batch_size, seed)
    test = Evaluation(measure, (starts[:1], ends[:1]), _summarise)
    return Task(field(2, key=jr.key(seed)), loss, batches, test=test)
