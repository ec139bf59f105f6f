"""Compiles a user's step for a device, and reads its footprint from the compiler."""

import contextlib
import dataclasses
import hashlib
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

from ..strategies.form import PLAIN, Form
from . import forms, lowering, targets
from .arguments import (
    Layout,
    Shapes,
    Static,
    changed_layout,
    is_dynamic,
    join,
    names_of,
    shapes_of,
    split,
)
from .budget import Budget, free_bytes, margin_bytes, parse_budget
from .scratch import library_scratch_bytes

WORKING = "working memory"
_LIVE_ARRAYS = 32
_UNKNOWN_BYTES = 2**62
# Resident memory wanders by this much from one call to the next.
_MEASUREMENT_SLACK_BYTES = 2**19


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

    return sum(of(leaf) for leaf in jax.tree.leaves(tree) if is_dynamic(leaf))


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
    names: list[str]
    shapes: Shapes
    _inputs: Layout
    _outputs: Layout
    # Beyond the compiler's figure: an estimate from the program's text, and a measurement.
    scratch_bytes: int
    uncounted_bytes: int = 0

    @property
    def predicted_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def needed_bytes(self) -> int:
        return self._needed_bytes(_MEASUREMENT_SLACK_BYTES)

    @property
    def safe_budget_bytes(self) -> int:
        """A budget that it still fits if its peak is measured again, and comes out higher."""
        return self._needed_bytes(2 * _MEASUREMENT_SLACK_BYTES + self.uncounted_bytes // 10)

    def _needed_bytes(self, slack_bytes: int) -> int:
        predicted, uncounted = self.predicted_bytes, self.uncounted_bytes
        estimated = margin_bytes(predicted, self.platform, self.scratch_bytes)
        return predicted + max(estimated, uncounted + uncounted // 20 + slack_bytes)

    @property
    def fresh_bytes(self) -> int:
        """What each call allocates."""
        return self.parts[WORKING] + self.parts["outputs"]

    def times(self, copies: int) -> "Executable":
        """With the figures of that many devices together."""
        return dataclasses.replace(self, parts={k: copies * v for k, v in self.parts.items()})

    def require_layout(self, layout: Layout) -> None:
        if layout != self._inputs:
            raise ValueError(changed_layout(self.names, layout, self._inputs))

    def on_arrays(self, arrays: Sequence[Any]) -> PyTree:
        return join(self.compiled(*arrays)[0], self._outputs)

    def __call__(self, *args: PyTree) -> PyTree:
        arrays, layout = split(args)
        self.require_layout(layout)
        return self.on_arrays(arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    lowerable: Any
    outputs: Layout

    @property
    def closed(self) -> ClosedJaxpr:
        return self.lowerable.jaxpr

    @property
    def jaxpr(self) -> Jaxpr:
        return getattr(self.closed, "jaxpr", self.closed)  # pyright: ignore[reportReturnType]


class Program:
    """A function and example arguments, to be compiled with one adjoint or another.

    `held` names all that is on the device while it runs, if that is more than its arguments.
    `keep` names arrays inside the donated arguments that are not donated after all.
    """

    def __init__(
        self,
        fn: Callable,
        args: tuple[PyTree, ...],
        *,
        donate: Sequence[int] = (),
        keep: Sequence[Any] = (),
        held: dict[str, int] | None = None,
        target: str | None = None,
    ) -> None:
        self._fn, self._args, self._target = fn, args, target
        self._arrays, self._layout = split(args)
        if any(isinstance(x, jax.core.Tracer) for x in self._arrays):
            raise ValueError(
                "Call nt.plan outside jit, grad and vmap: it compiles the step itself."
            )
        if not set(donate) <= set(range(len(args))):
            raise ValueError(f"donate={donate} must list positions among {len(args)} arguments.")
        owners = [i for i, arg in enumerate(args) for _ in split(arg)[0]]
        kept = set(map(id, keep))
        self._donated = tuple(
            n
            for n, (owner, x) in enumerate(zip(owners, self._arrays, strict=True))
            if owner in donate and id(x) not in kept
        )
        self._names = names_of(fn, len(args))
        self._held = held or dict(zip(self._names, map(device_bytes, args), strict=True))

        placed = [x for x in self._arrays if isinstance(x, jax.Array)]
        self._across_hosts = any(not x.is_fully_addressable for x in placed)
        homes = [x.sharding.addressable_devices for x in placed if x.committed]
        self.device = min(homes[0], key=lambda device: device.id) if homes else default_device()
        self.local_device_count = max(map(len, homes), default=1)
        self._placed_bytes = device_bytes(placed)
        # Into how many parts the most finely shared argument is cut.
        self.shards = max((x.nbytes // device_bytes(x) for x in placed if x.size), default=1)
        self.card = targets.load(target) if target else None
        self.platform = "gpu" if self.card else self.device.platform
        originals = sum(x.nbytes for x in self._arrays if isinstance(x, np.ndarray))
        if originals and self.platform == "cpu" and not held:
            # JAX copies them for the call, into the same memory.
            self._held["NumPy originals"] = originals
        # What a call allocates for those copies.
        self.copied_bytes = device_bytes([x for x in self._arrays if isinstance(x, np.ndarray)])
        self.device_name = self.card.name if self.card else self.device.device_kind
        self.runnable = not self.card and all(map(eqx.is_array, self._arrays))
        self.compilations, self.compile_s = 0, 0.0

    def on_this_machine(self) -> "Program":
        return Program(self._fn, self._args) if self.card else self

    def free_bytes(self) -> int:
        """What the step could have, counting what its arguments hold already."""
        if self.card:
            return self.card.free_bytes
        free = free_bytes(self.device)
        return self._agreed_min(_UNKNOWN_BYTES if free is None else free + self._placed_bytes)

    def budget_bytes(self, budget: Budget) -> int:
        def known_free_bytes() -> int:
            if self.card:
                return self.card.pool_bytes
            if (free := self.free_bytes()) == _UNKNOWN_BYTES:
                raise ValueError(
                    f"The allocator of {self.device_name} gives no statistics, so the budget "
                    f'{budget!r} has no size. Give an explicit budget, such as "8GiB".'
                )
            return free

        return self._agreed_min(parse_budget(budget, known_free_bytes))

    def _agreed_min(self, count: int) -> int:
        return -int(self.agreed_max(-count))

    def agreed_max(self, value: float) -> float:
        """The largest `value` on any host, so that all hosts come to the same plan."""
        if not self._across_hosts:
            return value
        as_words = np.array([value], np.float64).view(np.int32)  # JAX may not have 64 bits on.
        return float(np.asarray(multihost_utils.process_allgather(as_words)).view(np.float64).max())

    @property
    def shares_plan(self) -> bool:
        return self._across_hosts

    def trace(self, **kwargs: Any) -> Traced:
        def step(*arrays: Any) -> PyTree:
            return self._fn(*join(arrays, self._layout), **kwargs)

        return self.trace_arrays(step, self._donated)

    def trace_arrays(self, fn: Callable, donated: tuple[int, ...] = ()) -> Traced:
        """Trace another function of the same arrays."""

        def step(*arrays: Any) -> tuple[list[Any], Static]:
            outputs, layout = split(fn(*arrays))
            return outputs, Static(layout)

        jitted = jax.jit(step, donate_argnums=donated, keep_unused=True)
        started = time.perf_counter()
        with targets.without_host_checks() if self.card else contextlib.nullcontext():
            traced = jitted.trace(*(self.card.place(self._arrays) if self.card else self._arrays))
        self.compile_s += time.perf_counter() - started
        return Traced(traced, traced.out_info[1].value)

    def rough_bytes(self, traced: Traced) -> int:
        """A generous guess at a program's need, which saves compiling it where memory abounds."""
        held = sum(self._held.values()) + 2 * device_bytes(list(_constants(traced.closed)))
        guess = 2 * held + _LIVE_ARRAYS * _largest_array_bytes(traced.jaxpr)
        return guess + margin_bytes(guess, self.platform)

    def compile(
        self, traced: Traced, options: dict[str, Any] | None = None, form: Form = PLAIN
    ) -> Executable:
        options = forms.compiler_options(form, self.platform, self.local_device_count) | (
            options or {}
        )
        started = time.perf_counter()
        with contextlib.ExitStack() as stack:
            if self.card:
                stack.enter_context(targets.without_host_checks())
                stack.enter_context(targets.keeping_nothing_compiled())
            compiled = lowering.lower(traced.lowerable, form).compile(options or None)
        self.compilations += 1
        self.compile_s += time.perf_counter() - started

        memory = compiled.memory_analysis()
        arguments = device_bytes(self._arrays)
        if memory is None or (arguments and not memory.argument_size_in_bytes):
            raise RuntimeError(
                f"The compiler gives no memory figures for {self.device_name}, so no budget can "
                "be kept. Use a CPU or CUDA build of jaxlib."
            )
        closed = device_bytes(list({id(x): x for x in _constants(traced.closed)}.values()))
        # Closed-over arrays stay alive, and unless JAX passes them as arguments the executable
        # holds a second copy.
        copied = memory.argument_size_in_bytes - arguments < closed
        parts = self._held | {
            "closed-over arrays": closed * (2 if copied else 1),
            "outputs": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            WORKING: memory.temp_size_in_bytes,
            "code": memory.generated_code_size_in_bytes,
        }
        shapes = shapes_of(self._arrays)
        scratch = library_scratch_bytes(compiled.as_text()) if self.platform == "cpu" else 0
        layouts = (self._layout, traced.outputs)
        return Executable(compiled, parts, self.platform, self._names, shapes, *layouts, scratch)

    @property
    def donated_bytes(self) -> int:
        return device_bytes([self._arrays[n] for n in self._donated])

    def arguments(self) -> list[Any]:
        """The example arrays for one call, with copies of those that it may overwrite."""
        return [x.copy() if n in self._donated else x for n, x in enumerate(self._arrays)]

    def run(self, executable: Executable) -> float:
        """Call it once on the example arguments, which stay usable, and return the seconds."""
        arrays = jax.block_until_ready(self.arguments())
        started = time.perf_counter()
        jax.block_until_ready(executable.compiled(*arrays))
        return time.perf_counter() - started

    def call(self, executable: Executable) -> PyTree:
        """For an executable that overwrites no argument."""
        return executable.on_arrays(self._arrays)
