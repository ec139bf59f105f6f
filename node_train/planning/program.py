"""Compiles a user's step for a device, and reads its footprint from the compiler."""

import contextlib
import dataclasses
import hashlib
import inspect
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, subjaxprs
from jaxtyping import PyTree

from . import targets
from .budget import Budget, free_bytes, margin_bytes, parse_budget

WORKING = "working memory"
_LIVE_ARRAYS = 32


def _is_dynamic(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def default_device() -> Any:
    with jax.ensure_compile_time_eval():
        return next(iter(jax.numpy.zeros(()).devices()))


def device_bytes(tree: PyTree) -> int:
    """What the arrays in `tree` take up on one device."""

    def of(leaf: Any) -> int:
        sharding = getattr(leaf, "sharding", None)
        shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return math.prod(shape) * dtype.itemsize

    return sum(of(leaf) for leaf in jax.tree.leaves(tree) if _is_dynamic(leaf))


def fingerprint(jaxpr: Any) -> str:
    """Equal for equal programs, in any process."""
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(jaxpr)).encode()).hexdigest()


def _largest_array_bytes(jaxpr: Jaxpr) -> int:
    made: list[Any] = [v.aval for equation in jaxpr.eqns for v in equation.outvars]
    sizes = [x.size * x.dtype.itemsize for x in made if isinstance(x, jax.core.ShapedArray)]
    return max([0, *sizes, *map(_largest_array_bytes, subjaxprs(jaxpr))])


def _constants(node: Any) -> Iterator[Any]:
    """Every array that a jaxpr, or one nested in it, closes over."""
    if isinstance(node, tuple | list):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, ClosedJaxpr | Jaxpr):
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from (v.val for v in equation.invars if isinstance(v, Literal) and v.aval.shape)  # pyright: ignore
            yield from _constants(list(equation.params.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class Executable:
    """A compiled step. It takes and returns the same pytrees as the function it came from."""

    compiled: Any
    parts: dict[str, int]
    platform: str
    _inputs: tuple[Any, list[Any]]
    _outputs: tuple[Any, list[Any]]

    @property
    def predicted_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def needed_bytes(self) -> int:
        return self.predicted_bytes + margin_bytes(self.predicted_bytes, self.platform)

    def __call__(self, *args: PyTree) -> PyTree:
        arrays, layout = _split(args)
        if layout != self._inputs:
            raise ValueError(
                "The arguments differ from the planned ones in structure or in a value that is "
                "not an array. Pass changing numbers as arrays, or plan again."
            )
        return _join(self.compiled(*arrays), self._outputs)


def _split(tree: PyTree) -> tuple[list[Any], tuple[Any, list[Any]]]:
    """The arrays in `tree`, and all the rest, with None where the arrays were."""
    leaves, structure = jax.tree.flatten(tree)
    dynamic = [_is_dynamic(leaf) for leaf in leaves]
    rest = [None if is_array else leaf for leaf, is_array in zip(leaves, dynamic, strict=True)]
    return [leaf for leaf, is_array in zip(leaves, dynamic, strict=True) if is_array], (
        structure,
        rest,
    )


def _join(arrays: Sequence[Any], layout: tuple[Any, list[Any]]) -> PyTree:
    structure, rest = layout
    remaining = iter(arrays)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in rest])


class Program:
    """A function and example arguments, to be compiled with one adjoint or another."""

    def __init__(
        self,
        fn: Callable,
        args: tuple[PyTree, ...],
        *,
        donate: Sequence[int] = (),
        reserved: dict[str, int] | None = None,
        target: str | None = None,
    ) -> None:
        self._fn, self._args, self._target = fn, args, target
        self._arrays, self._layout = _split(args)
        if any(isinstance(x, jax.core.Tracer) for x in self._arrays):
            raise ValueError(
                "Call nt.plan outside jit, grad and vmap: it compiles the step itself."
            )
        if not set(donate) <= set(range(len(args))):
            raise ValueError(f"donate={donate} must list positions among {len(args)} arguments.")
        owners = [i for i, arg in enumerate(args) for _ in _split(arg)[0]]
        self._donated = tuple(n for n, owner in enumerate(owners) if owner in donate)
        self._held = dict(zip(_names(fn, len(args)), map(device_bytes, args), strict=True))
        self._held |= reserved or {}

        placed = [x for x in self._arrays if isinstance(x, jax.Array)]
        self._across_hosts = any(not x.is_fully_addressable for x in placed)
        homes = [x.sharding.addressable_devices for x in placed if x.committed]
        self.device = min(homes[0], key=lambda device: device.id) if homes else default_device()
        self._placed_bytes = device_bytes(placed)
        self.card = targets.load(target) if target else None
        self.platform = "gpu" if self.card else self.device.platform
        self.device_name = self.card.name if self.card else self.device.device_kind
        self.runnable = not self.card and all(map(eqx.is_array, self._arrays))
        self.compilations, self.compile_s = 0, 0.0

    def on_this_machine(self) -> "Program":
        return Program(self._fn, self._args) if self.card else self

    def free_bytes(self) -> int:
        """What the step could have, counting what its arguments hold already."""
        if self.card:
            return self.card.pool_bytes
        return -int(self.agreed_max(-free_bytes(self.device) - self._placed_bytes))

    def budget_bytes(self, budget: Budget) -> int:
        return parse_budget(budget, self.free_bytes)

    def agreed_max(self, value: float) -> float:
        """The largest `value` on any host, so that all hosts come to the same plan."""
        if not self._across_hosts:
            return value
        as_words = np.array([value], np.float64).view(np.int32)  # JAX may not have 64 bits on.
        return float(np.asarray(multihost_utils.process_allgather(as_words)).view(np.float64).max())

    @property
    def shares_plan(self) -> bool:
        return self._across_hosts

    def trace(self, *, effects_only: bool = False, **kwargs: Any) -> tuple[Any, list]:
        outputs = []

        def step(*arrays: Any) -> list[Any]:
            result = self._fn(*_join(arrays, self._layout), **kwargs)
            arrays_out, layout = _split(None if effects_only else result)
            outputs.append(layout)
            return arrays_out

        donated = () if effects_only else self._donated
        jitted = jax.jit(step, donate_argnums=donated, keep_unused=True)
        started = time.perf_counter()
        with targets.without_host_checks() if self.card else contextlib.nullcontext():
            arrays = self.card.place(self._arrays) if self.card else self._arrays
            traced = jitted.trace(*arrays)
        self.compile_s += time.perf_counter() - started
        return traced, outputs

    def rough_bytes(self, traced: tuple[Any, list]) -> int:
        """A generous guess at a program's need, which saves compiling it where memory abounds."""
        jaxpr = traced[0].jaxpr
        held = sum(self._held.values()) + 2 * device_bytes(list(_constants(jaxpr)))
        guess = 2 * held + _LIVE_ARRAYS * _largest_array_bytes(getattr(jaxpr, "jaxpr", jaxpr))
        return guess + margin_bytes(guess, self.platform)

    def compile(self, traced: tuple[Any, list]) -> Executable:
        program, outputs = traced
        started = time.perf_counter()
        with targets.without_host_checks() if self.card else contextlib.nullcontext():
            compiled = program.lower().compile()
        self.compilations += 1
        self.compile_s += time.perf_counter() - started

        memory = compiled.memory_analysis()
        arguments = device_bytes(self._arrays)
        if memory is None or (arguments and not memory.argument_size_in_bytes):
            raise RuntimeError(
                f"The compiler gives no memory figures for {self.device_name}, so no budget can "
                "be kept. Use a CPU or CUDA build of jaxlib."
            )
        closed = device_bytes(list({id(x): x for x in _constants(program.jaxpr)}.values()))
        # Closed-over arrays stay alive, and unless JAX passes them as arguments the executable
        # holds a second copy.
        copied = memory.argument_size_in_bytes - arguments < closed
        parts = self._held | {
            "closed-over arrays": closed * (2 if copied else 1),
            "outputs": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            WORKING: memory.temp_size_in_bytes,
            "code": memory.generated_code_size_in_bytes,
        }
        return Executable(compiled, parts, self.platform, self._layout, outputs[0])

    @property
    def donated_bytes(self) -> int:
        return device_bytes([self._arrays[n] for n in self._donated])

    def run(self, executable: Executable) -> float:
        """Call it once on the example arguments, which stay usable, and return the seconds."""
        arrays = [x.copy() if n in self._donated else x for n, x in enumerate(self._arrays)]
        jax.block_until_ready(arrays)
        started = time.perf_counter()
        jax.block_until_ready(executable.compiled(*arrays))
        return time.perf_counter() - started

    def run_for_effects(self, executable: Executable) -> None:
        executable.compiled(*self._arrays)
        jax.effects_barrier()


def _names(fn: Callable, count: int) -> list[str]:
    parameters = inspect.signature(fn).parameters.values()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [named[i] if i < len(named) else f"argument {i}" for i in range(count)]
