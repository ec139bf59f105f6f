"""Gives every derivative to a function that has only a gradient, such as a replayed solve.

That gradient is computed by `while` loops, which JAX can differentiate in forward mode only.
Forward mode is enough, because second derivatives are symmetric. If `g` is the gradient of `f`,
the pullback of `u` through `g` is the `jvp` of `g` along `u`, and the pullback of `c` through a
`jvp` of `f` is a `jvp` of the pullback of `c` through `f`. So each derivative is a new function of
the same kind, which solves from the start and keeps nothing afterwards.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array

from ..backend.jaxprs import LazyJaxpr, register_batching
from .batch import record_nonzero_tangents

Arrays = list[Array]
Places = tuple[int, ...]
# Some of the arrays of a list, by their places in it.
Some = dict[int, Array]


class _Function(Protocol):
    """A function of a list of arrays, whose value and pullback both have a forward mode."""

    def evaluate(
        self, inputs: Arrays, moving: set[int], wanted: set[int], bars: Some
    ) -> tuple[Arrays, Some]:
        """Return the outputs, and the pullback of their cotangents `bars` to the inputs `wanted`.

        The caller may take a `jvp` of all this in the inputs `moving`, and in `bars`.
        """
        ...

    def must_be_mapped(self, mapped: set[int]) -> set[int]:
        """Return the inputs that need a batch axis, if those in `mapped` have one."""
        ...

    def vmapped(self, mapped: set[int]) -> "_Function":
        """Return the function of a batch, with the `vmap` inside all the derivatives.

        A solve then sees its whole batch, and sums the gradient of a shared weight as it goes.
        """
        ...


def _pick(arrays: Any, places: Iterable[int]) -> Some:
    return {place: arrays[place] for place in places}


def _replaced(arrays: Arrays, new: Some) -> Arrays:
    return [new.get(place, x) for place, x in enumerate(arrays)]


@dataclasses.dataclass(frozen=True, eq=False)
class _Given:
    function: Callable[[Arrays], Arrays]
    input_count: int

    def evaluate(
        self, inputs: Arrays, moving: set[int], wanted: set[int], bars: Some
    ) -> tuple[Arrays, Some]:
        def run(changed: Some) -> tuple[Some, Arrays]:
            outputs = self.function(_replaced(inputs, changed))
            return _pick(outputs, bars), outputs

        # Under `vjp` a `custom_vjp` gives way to its forward rule, which does have a forward mode.
        _, pull, outputs = jax.vjp(run, _pick(inputs, moving | wanted), has_aux=True)
        return outputs, _pick(pull(bars)[0], wanted) if wanted else {}

    def must_be_mapped(self, mapped: set[int]) -> set[int]:
        return mapped

    def vmapped(self, mapped: set[int]) -> "_Given":
        axes = [0 if place in mapped else None for place in range(self.input_count)]
        return dataclasses.replace(self, function=jax.vmap(self.function, (axes,)))

    def __repr__(self) -> str:
        return "function"


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A derivative of the `outputs` of `inner` in its `inputs`.

    It takes all `count` inputs of `inner`, and then the arrays in which it is linear.
    """

    inner: _Function
    count: int
    inputs: Places
    outputs: Places

    def _own(self, places: set[int]) -> set[int]:
        """Return those of `places` that are inputs of `inner`."""
        return {place for place in places if place < self.count}

    def _linear(self, places: set[int], meanings: Places) -> dict[int, int]:
        """Return the other `places`, each with the input or output of `inner` that it goes with."""
        return {place: meanings[place - self.count] for place in places if place >= self.count}

    def _along(
        self, inputs: Arrays, direction: Some, moving: set[int], wanted: set[int], bars: Some
    ) -> tuple[tuple[Arrays, Some], tuple[Arrays, Some]]:
        """Return what `inner.evaluate` does, and its derivative along `direction`."""
        own, moving = inputs[: self.count], self._own(moving) | set(direction)

        def evaluate(changed: Some) -> tuple[Arrays, Some]:
            return self.inner.evaluate(_replaced(own, changed), moving, wanted, bars)

        return jax.jvp(evaluate, (_pick(own, direction),), (direction,))

    def vmapped(self, mapped: set[int]) -> Any:
        return dataclasses.replace(self, inner=self.inner.vmapped(self._own(mapped)))


class _Pushforward(_Derivative):
    """Maps tangents of the inputs to tangents of the outputs."""

    def evaluate(
        self, inputs: Arrays, moving: set[int], wanted: set[int], bars: Some
    ) -> tuple[Arrays, Some]:
        direction = dict(zip(self.inputs, inputs[self.count :], strict=True))
        linear, own = self._linear(wanted, self.inputs), self._own(wanted)
        bars = {self.outputs[place]: bar for place, bar in bars.items()}
        (_, pulled), (slopes, pulled_slopes) = self._along(
            inputs, direction, moving, own | set(linear.values()), bars
        )
        found = _pick(pulled_slopes, own) | {place: pulled[of] for place, of in linear.items()}
        return [slopes[place] for place in self.outputs], found

    def must_be_mapped(self, mapped: set[int]) -> set[int]:
        # An input and its tangent have one shape.
        of_tangents = set(self._linear(mapped, self.inputs).values())
        own = self.inner.must_be_mapped(self._own(mapped) | of_tangents)
        return own | {self.count + n for n, place in enumerate(self.inputs) if place in own}


class _Pullback(_Derivative):
    """Maps cotangents of the outputs to cotangents of the inputs."""

    def evaluate(
        self, inputs: Arrays, moving: set[int], wanted: set[int], bars: Some
    ) -> tuple[Arrays, Some]:
        given = dict(zip(self.outputs, inputs[self.count :], strict=True))
        direction, own = {self.inputs[n]: bar for n, bar in bars.items()}, self._own(wanted)
        (_, pulled), (slopes, pulled_slopes) = self._along(
            inputs, direction, moving, own | set(self.inputs), given
        )
        linear = self._linear(wanted, self.outputs)
        found = _pick(pulled_slopes, own) | {place: slopes[of] for place, of in linear.items()}
        return [pulled[place] for place in self.inputs], found

    def must_be_mapped(self, mapped: set[int]) -> set[int]:
        # Each sample has its own cotangent for every input, and for every output.
        own = self.inner.must_be_mapped(self._own(mapped) | set(self.inputs))
        return own | set(range(self.count, self.count + len(self.outputs)))


def _like(x: Any) -> jax.ShapeDtypeStruct:
    aval = x.aval if ad.is_undefined_primal(x) else jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


class _Call(LazyJaxpr):
    """The parameter of the primitive. Most are replaced by a transformation, and never traced."""

    def __init__(self, function: _Function, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.function, self.outputs = function, list(outputs)
        super().__init__(self.run, list(map(_like, inputs)))

    def run(self, *inputs: Array) -> Arrays:
        return self.function.evaluate(list(map(jnp.asarray, inputs)), set(), set(), {})[0]

    def varying_outputs(self, inputs: Arrays, places: Places) -> Places:
        """Return the outputs that have a tangent if the inputs at `places` do."""
        if not isinstance(given := self.function, _Given):
            return tuple(range(len(self.outputs)))
        nonzero: set[int] = set()

        def run(changed: Some) -> Arrays:
            return record_nonzero_tangents(given.function(_replaced(inputs, changed)), nonzero)

        jax.eval_shape(lambda x: jax.jvp(run, (x,), (x,)), _pick(inputs, places))
        return tuple(sorted(nonzero))


def _bind(function: _Function, inputs: Arrays, outputs: Sequence[Any]) -> Arrays:
    return _call.bind(*inputs, call=_Call(function, inputs, outputs)) if outputs else []


def with_any_derivative(function: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
    """Return `function(inputs)`, which JAX can differentiate in either mode and to any order.

    `function` has no effects, and closes over no traced array.
    """
    return _bind(_Given(function, len(inputs)), inputs, jax.eval_shape(function, inputs))


def _differentiate(primals: Arrays, tangents: list, *, call: _Call) -> tuple[Arrays, list]:
    pairs = enumerate(zip(primals, tangents, strict=True))
    places = tuple(n for n, (x, t) in pairs if eqx.is_inexact_array(x) and type(t) is not ad.Zero)
    varying = call.varying_outputs(list(primals), places) if places else ()
    slopes = _bind(
        _Pushforward(call.function, len(primals), places, varying),
        [*primals, *(tangents[place] for place in places)],
        [call.outputs[place] for place in varying],
    )
    found, outputs = dict(zip(varying, slopes, strict=True)), _call.bind(*primals, call=call)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, _replaced(zeros, found)  # pyright: ignore[reportArgumentType]


def _transpose(bars: list, *inputs: Any, call: _Call) -> list[Any]:
    function = call.function
    assert isinstance(function, _Derivative)
    given = {place: bar for place, bar in enumerate(bars) if type(bar) is not ad.Zero}
    linear = [place for place, x in enumerate(inputs) if ad.is_undefined_primal(x) and given]
    read = [place - function.count for place in linear]
    if isinstance(function, _Pushforward):
        kind, ends = _Pullback, (read, given)
    else:
        kind, ends = _Pushforward, (given, read)
    transposed = kind(
        function.inner,
        function.count,
        inputs=tuple(function.inputs[n] for n in ends[0]),
        outputs=tuple(function.outputs[n] for n in ends[1]),
    )
    operands = [*inputs[: function.count], *given.values()]
    results = _bind(transposed, operands, [_like(inputs[place]) for place in linear])
    return _replaced([None] * len(inputs), dict(zip(linear, results, strict=True)))  # pyright: ignore[reportArgumentType]


def _vmap(inputs: Arrays, axes: list, *, call: _Call) -> tuple[Arrays, list[int]]:
    moved = {n: jnp.moveaxis(inputs[n], axis, 0) for n, axis in enumerate(axes) if axis is not None}
    size, mapped = len(next(iter(moved.values()))), call.function.must_be_mapped(set(moved))
    spread = {n: jax.lax.broadcast(inputs[n], (size,)) for n in mapped - set(moved)}
    outputs = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in call.outputs]
    results = _bind(call.function.vmapped(mapped), _replaced(inputs, moved | spread), outputs)
    return results, [0] * len(results)


def _run(*inputs: Array, call: _Call) -> Arrays:
    return call.evaluate(*inputs)


def _shapes(*_: Any, call: _Call) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in call.outputs]


_call = Primitive("call_with_any_derivative")
_call.multiple_results = True
_call.def_impl(_run)
_call.def_abstract_eval(_shapes)
register_batching(_call, _vmap)
ad.primitive_jvps[_call] = _differentiate
ad.primitive_transposes[_call] = _transpose
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
