"""Solves a batch in microbatches, one after another.

The samples of a vmapped solve are independent, whatever a loss does with them afterwards. So the
loss still sees the whole batch, and the gradient is the same.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, final

import diffrax
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from .batch import Vmaps, call_with_batch, record_nonzero_tangents
from .call import Call
from .sample import Arrays, Function, mapped_axes, padded, whole, wrap_loop


def in_parts(samples: int, function: Function, vmaps: Vmaps, arrays: Arrays) -> Arrays:
    """Run `function` on at most `samples` at a time, and again in the backward pass."""
    if not vmaps.shape and any(vmaps.varies) and not jax.make_jaxpr(function)(arrays).effects:
        return _for_later_vmaps(samples, function, vmaps.varies, arrays)
    if vmaps.samples <= samples:
        return jax.checkpoint(functools.partial(whole, function, vmaps))(arrays)  # pyright: ignore[reportPrivateImportUsage]
    # The outermost axis that can be cut. Inner ones stay whole if they fit, as what only an outer
    # `vmap` maps, such as the weights of an ensemble, is then not copied for each sample.
    level = next(level for level, size in enumerate(vmaps.shape) if size > 1)
    size = vmaps.shape[level]
    count = math.ceil(size / max(1, samples // (vmaps.samples // size)))
    length = math.ceil(size / count)
    axes = mapped_axes(vmaps, level)

    def stacked(x: Array, axis: int) -> Array:
        x = padded(x, axis, count * length)
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :]), axis, 0
        )

    def solve(part: dict[int, Array]) -> Arrays:
        inputs = [part.get(i, x) for i, x in enumerate(arrays)]
        return in_parts(samples, function, vmaps.resized(level, length), inputs)

    results = jax.lax.map(solve, {i: stacked(arrays[i], axis) for i, axis in axes.items()})
    # All axes before the level's have length one.
    joined = [x.reshape(*[1] * level, count * length, *x.shape[level + 2 :]) for x in results]
    return [jax.lax.slice_in_dim(x, 0, size, axis=level) for x in joined]


def _for_later_vmaps(
    samples: int, function: Function, varies: list[bool], arrays: Arrays
) -> Arrays:
    """Return `function(arrays)`, with derivatives that a later `vmap` runs in microbatches."""
    places = [i for i, flag in enumerate(varies) if flag]
    nonzero = set()

    def later(function: Function, arrays: Arrays, like: list, **options: Any) -> Arrays:
        return call_with_batch(
            functools.partial(in_parts, samples, function), arrays, like, **options
        )

    def linearised(derivative: Callable, inputs: Arrays) -> Any:
        """Apply `derivative` to `function`. `inputs` are the arrays, then (co)tangents."""

        def results(*changed: Array) -> Arrays:
            given = dict(zip(places, changed, strict=True))
            found = function([given.get(i, x) for i, x in enumerate(inputs[: len(varies)])])
            found = record_nonzero_tangents(found, nonzero)
            return [found[i] for i in sorted(nonzero)]

        return derivative(results, [inputs[i] for i in places], inputs[len(varies) :])

    push = functools.partial(linearised, lambda f, xs, tangents: jax.jvp(f, xs, tangents)[1])
    pull = functools.partial(linearised, lambda f, xs, bars: list(jax.vjp(f, *xs)[1](bars)))
    like, moved = jax.eval_shape(lambda: (function(arrays), [arrays[i] for i in places]))

    def transpose(vmaps: Vmaps, inputs: list, bars: Arrays) -> list:
        given = [*inputs[: len(varies)], *bars]
        mapped = tuple([*level[: len(varies)], *[True] * len(bars)] for level in vmaps.mapped)
        found = (
            in_parts(samples, pull, Vmaps(vmaps.shape, mapped), given)
            if vmaps.shape
            else later(pull, given, moved)
        )
        primals = [None] * len(varies)
        return primals + vmaps.collect(primals + found, lambda x: x[len(varies) :], found)

    def differentiate(primals: tuple, tangents: tuple) -> tuple[Arrays, list]:
        inputs = [*primals[0], *(tangents[0][i] for i in places)]
        found = later(push, inputs, jax.eval_shape(push, inputs), transpose=transpose)
        found = dict(zip(sorted(nonzero), found, strict=True))
        results = later(function, primals[0], like)
        zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results]
        return results, [found.get(i, zero) for i, zero in enumerate(zeros)]

    call = jax.custom_jvp(function)
    call.defjvp(differentiate, symbolic_zeros=True)
    return call(arrays)


@final
class SplitAdjoint(diffrax.AbstractAdjoint):
    """Runs a vmapped solve in microbatches, and rematerialises each in the backward pass.

    The gradient is the same, and costs one more forward solve. Until its backward pass begins, a
    solve holds only its inputs, which also helps where a step has many solves.

    Attributes:
        adjoint: The adjoint that differentiates each microbatch.
        samples: The most samples in a microbatch, counted over all the enclosing `vmap`s.
    """

    adjoint: diffrax.AbstractAdjoint
    samples: int

    def __check_init__(self) -> None:
        if type(self.samples) is not int or self.samples < 1:
            raise ValueError(f"samples must be a whole number from 1, not {self.samples!r}.")

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return wrap_loop(self.adjoint, Call(**keywords), functools.partial(in_parts, self.samples))
