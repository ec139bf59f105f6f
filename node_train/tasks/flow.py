"""Continuous normalising flows: the data at t=0 is carried to a standard normal at t=1."""

import logging
from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..data import read_table
from ..integrator import Integrator
from ..solvers import sparse_divergence
from ..training import Evaluation
from . import toys, traces
from .task import Task, shuffled, split
from .traces import Point

_DIVERGENCES = ("exact", "hutchinson", "sparse")
_DATA_KEYS = ("toy", "path", "columns", "decimal")


class _Dynamics(eqx.Module):
    """The field, with the log-density and the penalties as two more states."""

    field: Any
    divergence: Callable
    kinetic: float
    hamilton_jacobi: float

    def __call__(self, t: Any, state: tuple[Point, Array, Array], probe: Any) -> tuple:
        slope, divergence = self.divergence(self.field, t, state[0], probe)
        energy = 0.5 * jnp.sum(slope**2)
        penalty = self.kinetic * energy
        if self.hamilton_jacobi:
            # Zero along straight paths of constant speed, as in optimal transport.
            residual = self.field.time_derivative(t, state[0]) + energy
            penalty += self.hamilton_jacobi * residual**2
        return slope, divergence, penalty


@final
class Flow(eqx.Module):
    """A density over `columns`, in the data's own units. A failed solve gives NaN."""

    field: Callable
    integrator: Integrator
    columns: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def _solve(
        self, dynamics: _Dynamics, x: Point, probe: Any = None, adjoint: Any = None
    ) -> tuple[Array, Array, diffrax.Solution]:
        std, zero = jnp.array(self.std), jnp.zeros((), x.dtype)
        start = ((x - jnp.array(self.mean)) / std, zero, zero)
        solution = self.integrator.end(dynamics, start, 0.0, 1.0, args=probe, adjoint=adjoint)
        z, log_volume, penalty = jax.tree.map(lambda y: y[0], solution.ys)
        log_prob = jax.scipy.stats.norm.logpdf(z).sum() + log_volume - jnp.log(std).sum()
        return log_prob, penalty, solution

    def log_prob(self, x: Float[ArrayLike, "*rows size"]) -> Float[Array, "*rows"]:
        """Of one row, or of each in a batch."""
        rows = jnp.asarray(x, float)
        if rows.shape[-1:] != (len(self.columns),):
            raise ValueError(
                f"This flow is a density over {list(self.columns)}, so the last axis must have "
                f"{len(self.columns)} values, but the shape is {rows.shape}."
            )

        def one(row: Point) -> Float[Array, ""]:
            log_prob, _, solution = self._solve(_Dynamics(self.field, traces.exact, 0.0, 0.0), row)
            return jnp.where(diffrax.is_okay(solution.result), log_prob, jnp.nan)

        return jnp.vectorize(one, signature="(n)->()")(rows)

    def sample(self, count: int, *, key: PRNGKeyArray) -> Float[Array, "count size"]:
        def one(z: Point) -> Point:
            solution: Any = self.integrator.end(self.field, z, 1.0, 0.0)
            x = solution.ys[0] * jnp.array(self.std) + jnp.array(self.mean)
            return jnp.where(diffrax.is_okay(solution.result), x, jnp.nan)

        return jax.vmap(one)(jr.normal(key, (count, len(self.columns))))


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any],
    divergence: str = "exact",
    kinetic: float = 0.0,
    hamilton_jacobi: float = 0.0,
    validation: float = 0.1,
    test: float = 0.2,
) -> Task:
    """Fit the table at `data["path"]`, or else the toy that `data["toy"]` names."""
    if divergence not in _DIVERGENCES:
        raise ValueError(f"task.divergence must be one of {_DIVERGENCES}, not {divergence!r}.")
    for key in sorted(set(data) - set(_DATA_KEYS)):
        logging.getLogger(__name__).warning(
            "Warning: nothing reads data.%s. A flow's data keys are %s.", key, ", ".join(_DATA_KEYS)
        )
    toy = data["toy"] if data.get("path") is None else None
    if toy is None:
        columns, rows = read_table(data["path"], data.get("columns"), decimal=data.get("decimal"))
    else:
        columns, rows = ("x", "y"), toys.sample(toy)
    train, held_out = split(rows, test)
    train, checked = split(train, validation) if validation else (train, None)
    if constant := [name for name, std in zip(columns, train.std(0), strict=True) if std == 0]:
        raise ValueError(f"{constant} never vary, so they have no density. Choose data.columns.")

    net = field(len(columns), key=jr.key(seed))
    if hamilton_jacobi and not hasattr(net, "time_derivative"):
        raise ValueError("task.hamilton_jacobi needs a potential, such as model=mlp_potential.")
    model = Flow(
        net, integrator, columns, tuple(train.mean(0).tolist()), tuple(train.std(0).tolist())
    )
    sparse = sparse_divergence(net, jnp.zeros(len(columns))) if divergence == "sparse" else None
    points = shuffled(train, batch_size, seed)

    def batches(step: int) -> tuple[np.ndarray, np.ndarray | None]:
        # Probes travel with their samples, so splitting or sharding a batch changes nothing.
        x = points(step)
        probes = np.random.default_rng([seed, step, 1]).choice([-1.0, 1.0], x.shape)
        return x, probes if divergence == "hutchinson" else None

    def exact(field: Callable) -> Callable:
        return sparse or traces.fastest_exact(field, batch_size)

    def loss(model: Flow, batch: tuple, *, adjoint: Any) -> tuple[Array, diffrax.Solution]:
        trace = traces.hutchinson if divergence == "hutchinson" else exact(model.field)
        dynamics = _Dynamics(model.field, trace, kinetic, hamilton_jacobi)
        log_prob, penalty, solution = jax.vmap(lambda x, v: model._solve(dynamics, x, v, adjoint))(
            *batch
        )
        return penalty - log_prob, solution

    def nll(model: Flow, x: Array) -> Array:
        dynamics = _Dynamics(model.field, exact(model.field), 0.0, 0.0)
        log_prob, _, solution = jax.vmap(lambda x: model._solve(dynamics, x))(x)
        return jnp.where(diffrax.is_okay(solution.result), -log_prob, jnp.nan)

    def tested(model: Flow, x: Array) -> dict[str, Array]:
        truth = {"true_nll": -toys.mixture_log_prob(x)} if toy == "mixture" else {}
        return {"nll": nll(model, x), **truth}

    validated = None if checked is None else Evaluation(lambda *a: {"loss": nll(*a)}, checked)
    return Task(model, loss, batches, validated, Evaluation(tested, held_out))
