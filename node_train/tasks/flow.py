"""A continuous normalising flow on the rows of a table."""

from collections.abc import Callable, Mapping
from typing import Any, final

import diffrax
import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .. import flows
from ..cautions import caution
from ..data import read_table
from ..data.spread import moments
from ..flows.traces import Traced
from ..integrator import Integrator
from ..runs.migrations import REVISION, task_settings
from ..solvers import sparse_divergence
from ..training import Evaluation
from . import toys
from .flow_task import Encoded, flow_task
from .origin import at_origin, from_origin, moved, origin_of
from .task import NewData, Task, shuffled, split

_DIVERGENCES = ("exact", "hutchinson", "sparse")
_DATA_KEYS = ("toy", "path", "columns", "decimal")


@final
class Flow(eqx.Module):
    """A density over `columns`, in the data's own units. A failed solve gives NaN."""

    field: Callable
    integrator: Integrator
    columns: tuple[str, ...]
    mean: tuple[float, ...]  # from `origin`, if there is one
    std: tuple[float, ...]
    origin: tuple[float, ...] = ()

    def standard(self, **settings: Any) -> flows.Flow:
        """The density of standardised rows."""
        return flows.Flow(self.field, (len(self.columns),), self.integrator, **settings)

    def standardised(self, rows: Array) -> tuple[Array, Array]:
        """With the logarithm of that map's Jacobian determinant."""
        mean, std = (jnp.broadcast_to(jnp.array(x), rows.shape) for x in (self.mean, self.std))
        return (rows - mean) / std, -jnp.log(std).sum(-1)

    def log_prob(self, x: Float[ArrayLike, "*rows size"]) -> Float[Array, "*rows"]:
        """Of one row, or of each in a batch."""
        shape = jnp.asarray(x, float).shape
        if shape[-1:] != (len(self.columns),):
            raise ValueError(
                f"This flow is a density over {list(self.columns)}, so the last axis must have "
                f"{len(self.columns)} values, but the shape is {shape}."
            )
        rows, log_slope = self.standardised(from_origin(x, self.origin, -1))
        return self.standard().log_prob(rows, probes=0) + log_slope

    def sample(self, count: int, *, key: PRNGKeyArray) -> Float[ArrayLike, "count size"]:
        """Draw rows. With an `origin` they are NumPy's float64, which can hold their digits."""
        rows = self.standard().sample(count, key=key)
        rows = rows * jnp.array([self.std]) + jnp.array([self.mean])
        return np.asarray(rows) + np.array([self.origin]) if self.origin else rows


def _gaussian_nll(train: np.ndarray, test: np.ndarray) -> float:
    """The baseline: a Gaussian with the full covariance of the standardised training rows."""
    mean, std = train.mean(0), train.std(0)
    # The ridge keeps columns that are sums of others from making it singular.
    correlation = np.atleast_2d(np.corrcoef(train.T)) + 1e-9 * np.eye(len(mean))
    rows = (test - mean) / std
    distances = np.sum(rows * np.linalg.solve(correlation, rows.T).T, 1)
    log_volume = np.linalg.slogdet(2 * np.pi * correlation)[1] / 2 + np.log(std).sum()
    return float(distances.mean() / 2 + log_volume)


def build(
    *,
    field: Callable,
    integrator: Integrator,
    batch_size: int,
    seed: int,
    data: dict[str, Any],
    divergence: str = "exact",
    kinetic: float = 0.0,
    jacobian: float = 0.0,
    hamilton_jacobi: float = 0.0,
    validation: float = 0.1,
    test: float = 0.2,
    revision: int = REVISION,
) -> Task:
    """Fit the table at `data["path"]`, or else the toy that `data["toy"]` names."""
    if divergence not in _DIVERGENCES:
        raise ValueError(f"task.divergence must be one of {_DIVERGENCES}, not {divergence!r}.")
    for key in sorted(set(data) - set(_DATA_KEYS)):
        caution(f"nothing reads data.{key}. A flow's data keys are {', '.join(_DATA_KEYS)}.")
    toy = data["toy"] if data.get("path") is None else None
    if toy is None:
        columns, rows = read_table(data["path"], data.get("columns"), decimal=data.get("decimal"))
    else:
        columns, rows = ("x", "y"), toys.sample(toy)
    train, held_out = split(rows, test)
    train, checked = split(train, validation) if validation else (train, None)
    found = moments(train, 0)
    if constant := [name for name, flag in zip(columns, found.is_constant, strict=True) if flag]:
        raise ValueError(f"{constant} never vary, so they have no density. Choose data.columns.")
    origin = origin_of(train, found) if task_settings(revision).scales_exactly else ()
    train, held_out = moved(train, origin, 1), moved(held_out, origin, 1)
    checked = None if checked is None else moved(checked, origin, 1)

    net = field(len(columns), key=jr.key(seed))
    mean, std = tuple(moved(found.mean, origin, 0).tolist()), tuple(found.std.tolist())
    model = Flow(net, integrator, columns, mean, std, origin)
    penalties = {"kinetic": kinetic, "jacobian": jacobian, "hamilton_jacobi": hamilton_jacobi}
    model.standard(**penalties)  # It refuses those that do not suit.
    sparse = sparse_divergence(net, jnp.zeros(len(columns))) if divergence == "sparse" else None
    trace = sparse and (lambda field, t, y, args, _, own=sparse: Traced(*own(field, t, y, args)))
    points = shuffled(train, batch_size, seed)

    def batches(step: int) -> tuple[np.ndarray, np.ndarray | None]:
        # Probes travel with their samples, so splitting or sharding a batch changes nothing.
        x = points(step)
        probes = np.random.default_rng([seed, step, 1]).choice([-1.0, 1.0], x.shape)
        return x, probes if divergence == "hutchinson" else None

    def encode(model: Flow, batch: tuple) -> Encoded:
        x, probes = batch
        return Encoded(model.standard(**penalties), *model.standardised(x), None, probes, trace)

    def measure(model: Flow, x: Array) -> dict[str, Array]:
        found: Any = Encoded(model.standard(), *model.standardised(x), trace=trace).output()
        nll = jnp.where(diffrax.is_okay(found.solution.result), found.value, jnp.nan)
        return {"nll": nll} | ({"true_nll": -toys.mixture_log_prob(x)} if toy == "mixture" else {})

    def baselines() -> dict[str, float]:
        return {"gaussian_nll": _gaussian_nll(train, held_out)}

    return flow_task(model, encode, measure, batches, checked, held_out, baselines=baselines)


def _on_new_data(model: Flow, keys: Mapping[str, Any]) -> NewData:
    data = keys["data"]
    rows = read_table(data["path"], list(model.columns), decimal=data.get("decimal"))[1]

    def measure(model: Flow, x: Array) -> dict[str, Array]:
        return {"nll": -at_origin(model).log_prob(x)}

    return NewData(Evaluation(measure, moved(rows, model.origin, 1)))


build.on_new_data = _on_new_data  # pyright: ignore[reportFunctionMemberAccess]
