"""A density that is carried along an ODE from the data at t=0 to a simple one at t=1."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..backend.cpu.wide_convolution import with_channels_last
from ..checks import require_count
from ..integrator import Integrator
from ..training import Output
from ..zoo.conditions import Condition
from . import traces

_TRACES = ("exact", "hutchinson")
_PENALTIES = ("kinetic", "jacobian", "hamilton_jacobi")
# An exact trace costs a pass through the field for each number in a sample.
_MOST_EXACT_SIZE, _PROBES = 256, 4
# How many numbers `log_prob` and `sample` work on at once, which bounds their memory.
_PIECE_SIZE = 2**15


class _Dynamics(eqx.Module):
    """The field, with the change in log-volume and the penalties as more states."""

    field: Any
    trace: Callable

    def __call__(self, t: Any, state: tuple, args: tuple) -> tuple:
        (y, _, penalties), (condition, probes) = state, args
        found = self.trace(self.field, t, y, condition, probes)
        energy = 0.5 * jnp.sum(found.slope**2)
        rates = {"kinetic": energy, "jacobian": found.squares}
        if "hamilton_jacobi" in penalties:
            # Zero along straight paths of constant speed, as in optimal transport.
            rates["hamilton_jacobi"] = (self.field.time_derivative(t, y, condition) + energy) ** 2
        return found.slope, found.trace, {name: rates[name] for name in penalties}


@final
class Flow(eqx.Module):
    """A continuous normalising flow from the data at t=0 to a simple one at t=1.

    Build it as `nt.Flow(field, shape, ...)`, and train it with `nt.fit(flow, nt.Flow.loss, ...)`.
    By default the trace is exact and there are no penalties.

    Attributes:
        field: Any field or potential `(t, y, args)`. A condition reaches it as `args`.
        shape: The shape of one sample.
        integrator: The solver's settings. The default is `nt.Integrator()`.
        trace: How training gets the trace of the Jacobian. `"exact"` takes one pass through the
            field for each number in a sample. It takes one pass in all for `ot_potential`, for
            `mlp_field` at its default depth, and for any field with a method `with_trace(t, y,
            args)`. `"hutchinson"` is an unbiased estimate from one random probe, for large samples.
        kinetic: The weight of the penalty on the integral of half the squared speed.
        jacobian: The weight of the penalty on the squared Frobenius norm of the field's Jacobian
            (Finlay et al. 2020). It rules out the exact traces that take one pass.
        hamilton_jacobi: The weight of the penalty on the squared residual of optimal transport. It
            needs a potential.
        base: The distribution at t=1, by default a standard normal. `base.sample(key)` returns one
            sample, and `base.log_prob(z)` its log-density. A distribution of one number is used for
            each number of a sample. Its floating-point arrays are trained with the field.
    """

    field: Callable
    shape: Sequence[int] = eqx.field(converter=lambda shape: tuple(shape))
    integrator: Integrator = eqx.field(default_factory=Integrator)
    trace: str = "exact"
    kinetic: float = 0.0
    jacobian: float = 0.0
    hamilton_jacobi: float = 0.0
    base: Any = None

    def __check_init__(self) -> None:
        for length in self.shape:
            require_count("Each length in shape", length)
        if self.trace not in _TRACES:
            raise ValueError(f"trace must be one of {_TRACES}, not {self.trace!r}.")
        for name in _PENALTIES:
            weight = getattr(self, name)
            if not (isinstance(weight, int | float) and 0 <= weight < math.inf):
                raise ValueError(f"{name} must be a number from 0, not {weight!r}.")
        if self.hamilton_jacobi and not hasattr(self.field, "time_derivative"):
            raise ValueError("hamilton_jacobi needs a potential, such as mlp_potential.")
        if self.base is not None and not all(hasattr(self.base, x) for x in ("sample", "log_prob")):
            raise ValueError("base needs the methods sample(key) and log_prob(z).")

    def loss(self, batch: Any, *, key: PRNGKeyArray) -> Output:
        """Return each sample's negative log-likelihood plus its weighted penalties.

        The metrics are the negative log-likelihood, as `"nll"`, and each penalty without its
        weight.

        Args:
            batch: Samples `x` along the first axis, or a pair `(x, conditions)`.
            key: The random key for Hutchinson's probes. `nt.fit` passes it.
        """
        x, conditions = batch if isinstance(batch, tuple | list) else (batch, None)
        x = jnp.asarray(x, float)
        if x.shape[1:] != self.shape:
            raise ValueError(f"A batch must hold samples of shape {self.shape}, not {x.shape[1:]}.")
        is_random = self.trace == "hutchinson"
        return self.output(
            x, conditions, jr.rademacher(key, x.shape, x.dtype) if is_random else None
        )

    def output(
        self,
        x: Float[Array, "samples *shape"],
        conditions: PyTree = None,
        probes: Float[Array, "samples *shape"] | None = None,
        trace: Callable | None = None,
        adjoint: Any = None,
    ) -> Output:
        """Return what `loss` does, for given probes or a given way to take the trace.

        Args:
            x: Samples along the first axis.
            conditions: A condition for each sample.
            probes: Hutchinson's probes of 1 and -1, shaped like `x`. Without them the trace is
                exact.
            trace: The function that takes the exact trace. The default is the fastest for the
                field.
            adjoint: A diffrax adjoint. Inside a planned step, the default is that of the plan.
        """
        weights = {name: weight for name in _PENALTIES if (weight := getattr(self, name))}
        if probes is not None:
            trace, probes = traces.hutchinson, probes[:, None].astype(x.dtype)
        elif self.jacobian:
            trace = traces.exact
        trace = trace or traces.fastest_exact(self.field, len(x))
        solve = functools.partial(
            self._solve, _Dynamics(self.field, trace), tuple(weights), adjoint
        )
        log_prob, penalties, solution = jax.vmap(solve)(x, conditions, probes)
        value = sum((weights[name] * penalties[name] for name in weights), -log_prob)
        return Output(value, solution, {"nll": -log_prob, **penalties})

    def _solve(
        self, dynamics: _Dynamics, penalties: Sequence[str], adjoint: Any, x: Array, *args: PyTree
    ) -> tuple[Array, dict[str, Array], diffrax.Solution]:
        zero = jnp.zeros((), x.dtype)
        start = x, zero, dict.fromkeys(penalties, zero)
        solution = self.integrator.end(dynamics, start, 0.0, 1.0, args=args, adjoint=adjoint)
        z, log_volume, found = jax.tree.map(lambda y: y[0], solution.ys)
        return self._base_log_prob(z) + log_volume, found, solution

    def _is_base_scalar(self) -> bool:
        shape = jax.eval_shape(lambda: self.base.sample(jr.key(0))).shape
        if shape not in ((), self.shape):
            raise ValueError(
                f"base.sample(key) must give one number or the shape {self.shape}, not {shape}."
            )
        return not shape

    def _base_log_prob(self, z: Float[Array, "*shape"]) -> Float[Array, ""]:
        if self.base is None:
            return jax.scipy.stats.norm.logpdf(z).sum()
        rows = z.ravel() if self._is_base_scalar() else z[None]
        return jax.vmap(lambda row: self.base.log_prob(row))(rows).sum()

    def _base_samples(self, count: int, key: PRNGKeyArray) -> Float[Array, "count *shape"]:
        if self.base is None:
            return jr.normal(key, (count, *self.shape))
        keys = jr.split(key, count * (math.prod(self.shape) if self._is_base_scalar() else 1))
        drawn = jax.vmap(lambda key: self.base.sample(key))(keys)
        return jnp.asarray(drawn, float).reshape(count, *self.shape)

    @eqx.filter_jit
    def log_prob(
        self, x: Float[ArrayLike, "..."], condition: Any = None, *, probes: int | None = None
    ) -> Float[Array, "..."]:
        """Return the log-density of a sample, or of each in a batch, in nats.

        A failed solve gives NaN.

        Args:
            x: A sample, or a batch with any leading axes.
            condition: A condition for each sample, with the same leading axes, or one for all.
            probes: 0 for the exact trace, or else how many probes an unbiased estimate averages.
                They follow from the sample, so the same sample gets the same score. The default is
                0 for samples of up to 256 numbers, and 4 beyond.
        """
        x, size = jnp.asarray(x, float), math.prod(self.shape)
        leading = x.shape[: max(x.ndim - len(self.shape), 0)]
        if leading + tuple(self.shape) != x.shape:
            raise ValueError(f"This flow takes samples of shape {self.shape}, but got {x.shape}.")
        count = _PROBES * (size > _MOST_EXACT_SIZE) if probes is None else probes
        require_count("probes", count, least=0)
        rows = x.reshape(-1, *self.shape)
        trace = traces.hutchinson if count else traces.fastest_exact(self.field, len(rows))
        is_closed_form = trace not in (traces.exact, traces.hutchinson)
        dynamics = _Dynamics(
            self.field if is_closed_form else with_channels_last(self.field), trace
        )

        def one(x: Array, condition: Any) -> Array:
            drawn = jr.rademacher(_key_of(x), (count, *x.shape), x.dtype) if count else None
            log_prob, _, solution = self._solve(dynamics, (), None, x, condition, drawn)
            return jnp.where(diffrax.is_okay(solution.result), log_prob, jnp.nan)

        found = _in_pieces(
            one, rows, _for_each(condition, leading, self.field), size * (count or size)
        )
        return found.reshape(leading)

    @eqx.filter_jit
    def sample(
        self, count: int | None = None, *, key: PRNGKeyArray, condition: Any = None
    ) -> Float[Array, "..."]:
        """Draw samples from the flow. One whose solve fails is NaN.

        Args:
            count: How many to draw. Without it, the result is one sample with no batch axis.
            key: The random key.
            condition: A condition for each sample, or one for all.
        """
        leading, field = () if count is None else (count,), with_channels_last(self.field)

        def one(z: Array, condition: Any) -> Array:
            solution: Any = self.integrator.end(field, z, 1.0, 0.0, args=condition)
            return jnp.where(diffrax.is_okay(solution.result), solution.ys[0], jnp.nan)

        z = self._base_samples(math.prod(leading), key)
        found = _in_pieces(one, z, _for_each(condition, leading, self.field), math.prod(self.shape))
        return found.reshape((*leading, *self.shape))


def _key_of(x: Array) -> PRNGKeyArray:
    """Derive a key from a sample, so that the probes' errors cancel in a mean over samples."""
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)
    return jr.key(jnp.sum(bits, dtype=jnp.uint32))


def _for_each(condition: PyTree, leading: tuple[int, ...], field: Callable) -> PyTree:
    """Return the condition with a row for each sample, along one axis.

    An array that starts with the `leading` axes, or with 1 in their place, has a row for each
    sample. Any other array of floats is one condition for all, as is an array that has the size
    which a network of the zoo reads.
    """
    nodes = jax.tree.leaves(field, is_leaf=lambda node: isinstance(node, Condition))
    layers = [node for node in nodes if isinstance(node, Condition)]
    sizes = [1 if layer.is_label else layer.weight.shape[1] for layer in layers]
    if not type(field).__module__.startswith("node_train.zoo"):
        sizes = []  # The user's own field may hand its networks something else.

    def rows(x: Any) -> Array:
        x = jnp.asarray(x)
        first = x.shape[: len(leading)]
        is_for_each = len(first) == len(leading) and all(
            own in (1, wanted) for own, wanted in zip(first, leading, strict=True)
        )
        if sizes and not is_for_each and x.size not in sizes:
            raise ValueError(
                f"Give one condition of {sizes[0]} number(s), or one for each sample, whose shape "
                f"starts with {leading}. This one has the shape {x.shape}."
            )
        if not (sizes or is_for_each) and x.ndim and jnp.issubdtype(x.dtype, jnp.integer):
            raise ValueError(
                f"Give a condition for each sample, whose shape starts with {leading}, or with 1 "
                f"if all share it. These labels have the shape {x.shape}."
            )
        if not is_for_each or (x.size in sizes and math.prod(x.shape[len(leading) :]) != x.size):
            x = jnp.expand_dims(x, range(len(leading)))
        own = x.shape[len(leading) :]
        return jnp.broadcast_to(x, leading + own).reshape(math.prod(leading), *own)

    return jax.tree.map(rows, condition, is_leaf=lambda x: isinstance(x, list))


def _in_pieces(fn: Callable, rows: Array, conditions: PyTree, row_size: int) -> Array:
    piece = max(_PIECE_SIZE // row_size, 1)
    if len(rows) <= piece:
        return jax.vmap(fn)(rows, conditions)
    # The last piece is filled up, or it would be compiled apart.
    order = jnp.minimum(jnp.arange(math.ceil(len(rows) / piece) * piece), len(rows) - 1)
    filled = jax.tree.map(lambda x: x[order], (rows, conditions))
    return jax.lax.map(lambda row: fn(*row), filled, batch_size=piece)[: len(rows)]
