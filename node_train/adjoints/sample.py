"""Traces one sample's solve as a function of arrays, which can later be run on a whole batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from ..backend import diffrax_internals
from .batch import Vmaps, call_with_batch
from .call import Call
from .closure import has_collectives, strong
from .precision import full_precision

Arrays = list[Array]
Function = Callable[[Arrays], Arrays]


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """Traced ways to compute one sample's result, as functions of the arrays they close over."""

    functions: list[Function]
    arrays: Arrays
    _jaxpr: Any
    _like: PyTree
    _static: PyTree

    @classmethod
    def trace(cls, *ways: Callable[[], PyTree]) -> "Sample":
        """Trace each of `ways`, which take no arguments and return results of one structure."""
        traces = [eqx.filter_make_jaxpr(way)() for way in ways]
        arrays = {id(x): x for closed, *_ in traces for x in closed.consts}
        places = {key: place for place, key in enumerate(arrays)}
        functions = [
            functools.partial(_evaluate, closed.jaxpr, [places[id(x)] for x in closed.consts])
            for closed, *_ in traces
        ]
        closed, like, static = traces[0]
        return cls(list(functions), list(arrays.values()), closed.jaxpr, like, static)

    def among(self, tree: PyTree) -> list[bool]:
        """Return a flag for each of the arrays: whether it is an inexact leaf of `tree`."""
        leaves = {id(x) for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)}
        return [id(x) in leaves for x in self.arrays]

    def on_batch(self, run: Callable[[Vmaps, Arrays], Arrays]) -> PyTree:
        """Return the result, as `run` computes it for all samples of the enclosing `vmap`s."""
        function = self.functions[0]
        outputs, structure = jax.tree.flatten(self._like)
        like = jax.eval_shape(lambda: self.arrays)
        shared = functools.partial(_shared, function, like, len(outputs))
        if has_collectives(self._jaxpr):
            # The samples are not independent, so they stay with the `vmap` that names them.
            results = function(self.arrays)
        else:
            results = call_with_batch(run, self.arrays, outputs, jaxpr=self._jaxpr, shared=shared)
        return eqx.combine(structure.unflatten(results), self._static)


def _evaluate(jaxpr: Any, places: Sequence[int], arrays: Arrays) -> Arrays:
    return strong(jax.core.eval_jaxpr(jaxpr, [arrays[place] for place in places]))


def _shared(
    function: Function, like: list[Any], count: int, size: int, mapped: list[bool]
) -> list[bool]:
    """Return a flag for each result: whether `vmap` finds it independent of the mapped arrays."""
    is_shared = [True] * count
    watch = custom_vmap(lambda results: results)

    @watch.def_vmap
    def _(_: int, is_mapped: list[list[bool]], results: Arrays) -> tuple[Arrays, list[bool]]:
        is_shared[:] = [not flag for flag in is_mapped[0]]
        return results, is_mapped[0]

    pairs = list(zip(like, mapped, strict=True))
    batch = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) if has else x for x, has in pairs]
    axes = [0 if has else None for has in mapped]
    jax.eval_shape(jax.vmap(lambda arrays: watch(function(arrays)), (axes,)), batch)
    return is_shared


def whole(function: Function, vmaps: Vmaps, arrays: Arrays) -> Arrays:
    """Run `function` on all the samples at once, as the `vmap`s themselves would."""
    return vmaps.lift(function, lambda mapped: mapped)(arrays)


def mapped_axes(vmaps: Vmaps, level: int) -> dict[int, int]:
    """Return the axis that the `vmap` at `level` maps in each array, by the array's index."""
    flags = zip(*vmaps.mapped, strict=True)
    return {i: sum(mapped[:level]) for i, mapped in enumerate(flags) if mapped[level]}


def padded(x: Array, axis: int, length: int) -> Array:
    """Pad `x` to `length` along `axis` with copies of its last sample."""
    missing = length - x.shape[axis]
    last = jax.lax.slice_in_dim(x, x.shape[axis] - 1, None, axis=axis)
    return jnp.concatenate([x, jnp.repeat(last, missing, axis)], axis) if missing else x


def trace_loop(call: Call, loop: Callable[[], tuple[Any, dict]]) -> Sample:
    """Trace `loop()`, an adjoint's loop, and keep only the results that the solution will hold."""

    def reported() -> tuple[dict, dict]:
        state, stats = loop()
        return diffrax_internals.reported(state, call.saveat), stats

    return Sample.trace(reported)


def finish_loop(call: Call, sample: Sample, run: Callable[[Vmaps, Arrays], Arrays]) -> Any:
    """Run what `trace_loop` traced on the batch, and return what an adjoint's `loop` must."""
    fields, stats = sample.on_batch(run)
    return diffrax_internals.with_fields(call.init_state, **fields), stats


def wrap_loop(adjoint: diffrax.AbstractAdjoint, call: Call, run: Callable[..., Arrays]) -> Any:
    """Return `adjoint.loop`'s result, with its batch run by `run(function, vmaps, arrays)`."""

    def loop() -> tuple[Any, dict]:
        # Starting a solve may call the field, which must not happen on the whole batch either.
        with full_precision(call.solver, call.is_adaptive):
            own = call.restarted(None) if call.dt0 is None and call.is_adaptive else call
            state = own.init_state
            if not call.passed_solver_state:
                fresh = call.solver.init(call.terms, call.t0, own.first_end, call.y0, call.args)
                state = diffrax_internals.with_fields(state, solver_state=fresh)
        return adjoint.loop(**own.keywords(init_state=state))

    sample = trace_loop(call, loop)
    return finish_loop(call, sample, functools.partial(run, sample.functions[0]))
