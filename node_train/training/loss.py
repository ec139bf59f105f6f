"""Defines what a loss may return, and finds by tracing what it changes in the model."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var
from jaxtyping import Array, ArrayLike, Float, PyTree

from ..adjoints.call import Call
from ..backend import diffrax_internals
from ..backend.default_adjoint import with_adjoint
from ..planning.arguments import Static
from ..runs.structure import tensor_name
from .state import Role

_RETURN_IT = "Return nt.Output(value, solution, model=...) with the new state inside the model."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """Holds the result of a loss that reports metrics or changes the model's state.

    Attributes:
        value: A scalar, or a value for each sample.
        solution: The `diffrax.Solution`, or a pytree of several. With `throw=True` none is needed.
        metrics: Scalars, or a value for each sample. Their means are logged with each update.
        model: The model as the forward pass left it. Its arrays that are not trained, such as
            running statistics, carry over to the next update unless this one is skipped.
    """

    value: ArrayLike
    solution: Any = None
    metrics: Mapping[str, ArrayLike] | None = None
    model: PyTree = None


def is_solution(node: Any) -> bool:
    return isinstance(node, diffrax.Solution)


def solutions_in(output: Output) -> list[diffrax.Solution]:
    return list(filter(is_solution, jax.tree.leaves(output.solution, is_leaf=is_solution)))


def _as_output(returned: Any) -> Output:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    parts: Any = returned if is_pair else [returned]
    output = returned if isinstance(returned, Output) else Output(*parts)
    if not (eqx.is_array_like(output.value) and jnp.ndim(output.value) <= 1):
        raise ValueError(
            "The loss must return a value, (value, solution) or an nt.Output. The value is a "
            "scalar, or one number for each sample."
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


class Findings(NamedTuple):
    roles: list[Role]
    metric_names: tuple[str, ...]
    warnings: list[str]


class _Unsolved(diffrax.AbstractAdjoint):
    """Takes no step, which is quick to trace. Its results depend on all that the field reads."""

    # It is told whether each solve raises its own failure.
    note_throw: Callable[[bool], None] = eqx.field(static=True)

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        self.note_throw(call.throw)
        slope = call.solver.func(call.terms, call.t0, call.y0, call.args)
        saved = [sub.fn(call.t0, call.y0, call.args) for sub in call.subs]
        arrays, rest = eqx.partition(
            diffrax_internals.results(call.init_state), eqx.is_inexact_array
        )
        read = eqx.filter((slope, saved, call.y0, call.t0, call.t1), eqx.is_inexact_array)
        arrays, _ = jax.lax.optimization_barrier((arrays, read))
        return diffrax_internals.with_results(call.init_state, eqx.combine(arrays, rest)), {}


def call_loss(loss: Callable, model: PyTree, batch: PyTree, key: Array, adjoint: Any) -> Output:
    """Call a loss with this adjoint and key, and return its result as an `Output`.

    Flax NNX changes a model in place, so the output's `model` defaults to the one passed in.
    """
    keyed = {"key": key} if "key" in inspect.signature(loss).parameters else {}
    output = _as_output(with_adjoint(loss, adjoint)(model, batch, **keyed))
    return dataclasses.replace(output, model=model) if output.model is None else output


def _is_equinox_state(node: Any) -> bool:
    return isinstance(node, eqx.nn.State)


def _is_known_state(model: PyTree) -> list[bool]:
    """Return for each leaf of a model whether Equinox or Flax marks it as state."""
    nnx = sys.modules.get("flax.nnx")
    kinds = (eqx.nn.State, *((nnx.BatchStat, nnx.RngState) if nnx else ()))
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, kinds))
    return [
        isinstance(node, kinds) or jax.tree_util.DictKey("batch_stats") in path
        for path, node in nodes
        for _ in jax.tree.leaves(node)
    ]


def _is_wanted(model: PyTree, trainable: PyTree) -> list[bool]:
    try:
        chosen = eqx.filter(model, trainable)
    except ValueError as error:
        raise ValueError(
            "trainable must be an Equinox filter spec for this model: a function of a leaf, or a "
            f"tree of bools or such functions shaped like the model. {error}"
        ) from None
    return jax.tree.leaves(jax.tree.map(lambda _, kept: kept is not None, model, chosen))


def _changed_leaves(before: list[tuple[str, Any]], output: Output) -> list[bool]:
    try:
        after = [(tensor_name(path), x) for path, x in jax.tree.leaves_with_path(output.model)]
    except ValueError:
        # Equinox refuses to read a State that has been replaced by a newer one.
        raise ValueError(f"The loss updates an eqx.nn.State and drops it. {_RETURN_IT}") from None
    if [name for name, _ in before] != [name for name, _ in after]:
        raise ValueError("Output.model must have the same tree structure as the model.")
    changed = [
        eqx.is_array(old) and new is not old
        for (_, old), (_, new) in zip(before, after, strict=True)
    ]
    for (name, old), (_, new), is_changed in zip(before, after, changed, strict=True):
        if is_changed and jnp.shape(new) != old.shape:
            raise ValueError(
                f"The loss changes the shape of {name} from {old.shape} to {jnp.shape(new)}."
            )
    return changed


def _dropped(output: Output) -> list[str]:
    """Return warnings about values that a loss returns and that nothing reads."""
    is_whole = lambda node: is_solution(node) or _is_equinox_state(node)  # noqa: E731
    extras = [x for x in jax.tree.leaves(output.solution, is_leaf=is_whole) if not is_solution(x)]
    if any(map(_is_equinox_state, extras)):
        raise ValueError(
            f"The loss returns an eqx.nn.State beside its solution, where it is lost. {_RETURN_IT}"
        )
    message = (
        "The loss returns other values beside its solution, and they are dropped. To log them or "
        "to keep them, return nt.Output(value, solution, metrics=..., model=...)."
    )
    return [message] if extras else []


def _reaches_first_output(jaxpr: Jaxpr) -> list[bool]:
    """Return for each input of a jaxpr whether the first output may have a gradient in it."""
    needed = {v for v in jaxpr.outvars[:1] if isinstance(v, Var)}
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name != "stop_gradient" and needed.intersection(equation.outvars):
            needed.update(v for v in equation.invars if isinstance(v, Var))
    return [v in needed for v in jaxpr.invars]


def _is_in_inference_mode(model: PyTree) -> bool:
    flags = [
        x for path, x in jax.tree.leaves_with_path(model) if tensor_name(path[-1:]) == "inference"
    ]
    return bool(flags) and all(flags)


def inspect_loss(model: PyTree, loss: Callable, batch: PyTree, trainable: PyTree) -> Findings:
    leaves, structure = jax.tree.flatten(model)
    names = [tensor_name(path) for path, _ in jax.tree.leaves_with_path(model)]
    floats = [i for i, leaf in enumerate(leaves) if eqx.is_inexact_array(leaf)]

    def observe(arrays: list[Array], batch: PyTree) -> tuple[Any, Static]:
        given = dict(enumerate(leaves)) | dict(zip(floats, arrays, strict=True))
        before = list(zip(names, given.values(), strict=True))
        traced = structure.unflatten(given.values())
        throws: list[bool] = []
        output = call_loss(
            loss, traced, batch, jax.random.key(0), _Unsolved(lambda x: throws.append(x))
        )
        if not (solutions_in(output) or all(throws)):
            raise ValueError(
                "A solve has throw=False, so the loss must return (value, solution) or an "
                "nt.Output, from which training learns whether the solve succeeded."
            )
        seen = (_dropped(output), _changed_leaves(before, output), tuple(metric_means(output)))
        return output.value, Static(seen)

    trace = jax.make_jaxpr(observe, return_shape=True)
    closed, (_, seen) = trace([leaves[i] for i in floats], batch)
    warnings, changed, metric_names = seen.value
    has_gradient = dict(zip(floats, _reaches_first_output(closed.jaxpr), strict=False))

    known_state, wanted = _is_known_state(model), _is_wanted(model, trainable)

    def role(i: int) -> Role:
        is_trainable = i in has_gradient and wanted[i] and not known_state[i]
        if is_trainable and (has_gradient[i] or not changed[i]):
            return Role.TRAINED
        if changed[i]:
            return Role.STATE
        return Role.FROZEN if i in has_gradient else Role.CONSTANT

    roles = [role(i) for i in range(len(leaves))]
    if both := [names[i] for i in floats if changed[i] and roles[i] is Role.TRAINED]:
        warnings.append(
            f"The loss returns new values for {', '.join(both[:3])}, which are trained, so those "
            "values are dropped. If they are state, leave them out of `trainable`."
        )
    nodes = jax.tree.leaves(model, is_leaf=_is_equinox_state)
    expects_state = any(map(_is_equinox_state, nodes)) or any("batch_stats" in n for n in names)
    if expects_state and not any(changed) and not _is_in_inference_mode(model):
        warnings.append(f"The model has state that training never updates. {_RETURN_IT}")
    return Findings(roles, metric_names, warnings)
