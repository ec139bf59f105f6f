"""Traces, compiles and runs a user's step on example arguments."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import ClosedJaxpr, Jaxpr
from jaxtyping import PyTree

from ..adjoints.call import UnsupportedError
from ..backend import effects, jaxprs, lowering, marks, meshes, sources
from ..backend.compile_options import PLAIN, CompileOptions, xla_flags
from ..backend.cpu.library_scratch import library_scratch_bytes
from ..backend.default_adjoint import with_adjoint
from ..backend.footprint import Footprint, margin_bytes
from ..backend.gpu import targets as gpu_targets
from . import background, scratch
from .arguments import (
    Layout,
    Shapes,
    Static,
    array_names,
    changed_layout,
    is_dynamic,
    join,
    names_of,
    require_concrete,
    shapes_of,
    split,
)
from .budget import Budget, free_bytes, parse_budget
from .timing import seconds

_LIVE_ARRAYS = 32
_UNKNOWN_BYTES = 2**62
# A step that is over its budget is run to find its need only if that is less than compiling takes.
_HARMLESS_BYTES = 2**28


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


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced step. It returns its arrays, the rest of its result, and step counts or None."""

    lowerable: Any
    outputs: Layout
    # For each leaf of the result that is an argument's leaf unchanged, the place of that.
    passed_on: Mapping[int, int]
    trace_s: float

    @functools.cached_property
    def closed(self) -> ClosedJaxpr:
        return jaxprs.plain_jaxpr(self.lowerable)

    @property
    def jaxpr(self) -> Jaxpr:
        return jaxprs.unclosed(self.closed)

    @property
    def output_leaves(self) -> list[Any]:
        """The leaves of the result, with a shape and a dtype in the place of each array."""
        arrays = iter(self.lowerable.out_info[0])
        return [next(arrays) if leaf is None else leaf for leaf in self.outputs[1]]

    @functools.cached_property
    def closed_over_bytes(self) -> int:
        return device_bytes(list({id(x): x for x in jaxprs.constants(self.closed)}.values()))

    @functools.cached_property
    def library_operations(self) -> list[scratch.Operation]:
        return list(scratch.operations(self.jaxpr))


@dataclasses.dataclass(frozen=True, eq=False)
class Executable:
    """A compiled step. It takes and returns the same pytrees as the function it came from."""

    compiled: Any
    traced: Traced
    options: CompileOptions
    # All that XLA was given.
    flags: dict[str, Any]
    footprint: Footprint
    compile_s: float
    names: list[str]
    shapes: Shapes
    inputs: Layout
    # Whether a call can be seen from outside, so that it must never be made for a measurement.
    has_effects: bool

    @property
    def array_names(self) -> list[str]:
        return array_names(self.names, self.inputs)

    def with_footprint(self, footprint: Footprint) -> "Executable":
        return dataclasses.replace(self, footprint=footprint)

    def require_layout(self, layout: Layout) -> None:
        if layout != self.inputs:
            raise ValueError(changed_layout(self.names, layout, self.inputs))

    def outputs_of(self, arrays: Sequence[Any], replaced: Mapping[int, Any]) -> PyTree:
        """Return the step's result from its arrays, with the leaves at some places replaced."""
        (structure, rest), remaining = self.traced.outputs, iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in rest]
        for place, value in replaced.items():
            leaves[place] = value
        return structure.unflatten(leaves)

    def on_arrays(self, arrays: Sequence[Any]) -> PyTree:
        return self.outputs_of(self.compiled(*arrays)[0], {})

    def __call__(self, *args: PyTree) -> PyTree:
        arrays, layout = split(args)
        self.require_layout(layout)
        return self.on_arrays(arrays)


class Program:
    """A function and example arguments, to be compiled with one adjoint or another.

    `held` names all that is on the device while it runs, if that is more than its arguments.
    `names` are those of the arguments, and `defined_by` is the user's function if `fn` is ours.
    `keep` names arrays inside the donated arguments that are not donated after all.
    `thinned` gives the arguments with about that share of their samples.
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
        runnable: bool = True,
        names: Sequence[str] = (),
        defined_by: Callable | None = None,
        thinned: Callable[[float], tuple[PyTree, ...]] | None = None,
    ) -> None:
        self._fn, self._args, self._thinned = fn, args, thinned
        self._arrays, self._layout = split(args)
        require_concrete(self._arrays)
        if not set(donate) <= set(range(len(args))):
            raise ValueError(f"donate={donate} must list positions among {len(args)} arguments.")
        owners = [i for i, arg in enumerate(args) for _ in split(arg)[0]]
        kept = set(map(id, keep))
        self._donated = tuple(
            n
            for n, (owner, x) in enumerate(zip(owners, self._arrays, strict=True))
            if owner in donate and id(x) not in kept
        )
        self._names = list(names) or names_of(fn, len(args))
        self.definition_line = sources.definition_line(defined_by or fn)
        self._held = held or dict(zip(self._names, map(device_bytes, args), strict=True))

        placed = [x for x in self._arrays if isinstance(x, jax.Array)]
        self.spans_hosts = any(not x.is_fully_addressable for x in placed)
        homes = [x.sharding.addressable_devices for x in placed if x.committed]
        self.device = min(homes[0], key=lambda device: device.id) if homes else default_device()
        self.local_device_count = max(map(len, homes), default=1)
        self._placed_bytes = device_bytes(placed)
        # Into how many parts the most finely shared argument is cut.
        self.shards = max((x.nbytes // device_bytes(x) for x in placed if x.size), default=1)
        self.gpu = gpu_targets.load(target) if target else None
        self.platform = "gpu" if self.gpu else self.device.platform
        originals = sum(x.nbytes for x in self._arrays if isinstance(x, np.ndarray))
        if originals and self.platform == "cpu" and not held:
            # JAX copies them for the call, into the same memory.
            self._held["NumPy originals"] = originals
        # What a call allocates for those copies.
        self.copied_bytes = device_bytes([x for x in self._arrays if isinstance(x, np.ndarray)])
        self.device_name = self.gpu.name if self.gpu else self.device.device_kind
        has_values = not any(isinstance(x, jax.ShapeDtypeStruct) for x in self._arrays)
        self.runnable = runnable and not self.gpu and has_values

    def on_this_machine(self) -> "Program":
        return Program(self._fn, self._args) if self.gpu else self

    def thinned_to(self, share: float) -> "Program | None":
        """On this machine, and with about that share of its samples."""
        return self._thinned and Program(self._fn, self._thinned(share))

    def free_bytes(self) -> int:
        """What the step could have, counting what its arguments hold already."""
        if self.gpu:
            return self.gpu.free_bytes
        free = free_bytes(self.device)
        return self._agreed_min(_UNKNOWN_BYTES if free is None else free + self._placed_bytes)

    def budget_bytes(self, budget: Budget) -> int:
        def known_free_bytes() -> int:
            if self.gpu:
                return self.gpu.pool_bytes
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
        if not self.spans_hosts:
            return value
        as_words = np.array([value], np.float64).view(np.int32)  # JAX may not have 64 bits on.
        return float(np.asarray(multihost_utils.process_allgather(as_words)).view(np.float64).max())

    def trace(self, adjoint: Any = None) -> Traced:
        fn = self._fn if adjoint is None else with_adjoint(self._fn, adjoint)

        def step(*arrays: Any) -> PyTree:
            return fn(*join(arrays, self._layout))

        def partitioned(*arrays: Any) -> PyTree:
            with meshes.outside_mesh():
                return step(*meshes.without_mesh(arrays))

        try:
            return self.trace_arrays(step, self._donated)
        except Exception as error:
            is_other = isinstance(error, UnsupportedError | meshes.CheckedVarianceError)
            is_explicit = not is_other and meshes.has_explicit_axes(self._arrays)
            if not (is_explicit and meshes.is_sharding_error(error)):
                raise
            first = error
        try:
            return self.trace_arrays(partitioned, self._donated)
        except (TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, UnsupportedError) or str(error) == str(first):
                raise
            raise ValueError(
                "Make the mesh with axis_types of jax.sharding.AxisType.Auto, or solve inside "
                "jax.shard_map. diffrax cannot be traced on explicit axes, and without them this "
                f"step fails: {error}"
            ) from error

    def trace_arrays(self, fn: Callable, donated: tuple[int, ...] = ()) -> Traced:
        """Trace another function of the same arrays."""

        places = [place for place, leaf in enumerate(self._layout[1]) if leaf is None]

        def step(*arrays: Any) -> tuple[list[Any], Static, None]:
            outputs, layout = split(result := fn(*arrays))
            given = dict(zip(map(id, arrays), places, strict=True))
            leaves = enumerate(jax.tree.leaves(result))
            passed_on = {n: given[id(x)] for n, x in leaves if id(x) in given}
            return outputs, Static((layout, passed_on)), None

        return self._traced(step, donated)

    def with_step_counts(self, marked: Traced) -> Traced:
        """Return the same step, which also returns the step counts of its marked solves."""

        def step(*arrays: Any) -> tuple[Sequence[Any], Static, marks.Counts]:
            outputs, counts = marks.with_step_counts(marked.closed, arrays)
            return outputs, Static((marked.outputs, marked.passed_on)), counts

        traced = self._traced(step, self._donated)
        return dataclasses.replace(traced, trace_s=marked.trace_s + traced.trace_s)

    def _traced(self, step: Callable, donated: tuple[int, ...]) -> Traced:
        jitted = jax.jit(step, donate_argnums=donated, keep_unused=True)
        started = time.perf_counter()
        traced = jitted.trace(*(self.gpu.place(self._arrays) if self.gpu else self._arrays))
        return Traced(traced, *traced.out_info[1].value, time.perf_counter() - started)

    def rough_bytes(self, traced: Traced) -> int:
        """A generous guess at a program's need, which saves compiling it where memory abounds."""
        held = sum(self._held.values()) + 2 * traced.closed_over_bytes
        guess = 2 * held + _LIVE_ARRAYS * jaxprs.largest_array_bytes(traced.jaxpr)
        return guess + margin_bytes(guess, self.platform)

    def compile(
        self,
        traced: Traced,
        options: CompileOptions = PLAIN,
        flags: dict[str, Any] | None = None,
        meanwhile: Callable[[], None] | None = None,
        *,
        keeps_callbacks: bool = True,
    ) -> Executable:
        """Compile a trace of this program, and call `meanwhile` while XLA works.

        `flags` are for XLA, beyond those of `options`.
        """
        started = time.perf_counter()
        flags = xla_flags(options, self.platform, self.local_device_count) | (flags or {})
        lowered = lowering.lower(traced.lowerable, options, keeps_callbacks=keeps_callbacks)
        work = functools.partial(lowered.compile, flags or None)
        compiled = background.beside(work, meanwhile) if meanwhile else work()
        return Executable(
            compiled=compiled,
            traced=traced,
            options=options,
            flags=flags,
            footprint=self.footprint(compiled, traced),
            compile_s=time.perf_counter() - started,
            names=self._names,
            shapes=shapes_of(self._arrays),
            inputs=self._layout,
            has_effects=keeps_callbacks and effects.has_effects(traced.jaxpr),
        )

    def footprint(self, compiled: Any, traced: Traced) -> Footprint:
        """Return the bytes of a program on these arguments that closes over what `traced` does."""
        counted = Footprint.of(
            compiled,
            self.platform,
            argument_bytes=device_bytes(self._arrays),
            closed_over_bytes=traced.closed_over_bytes,
        ).with_parts(self._held)
        if self.platform != "cpu":
            return counted
        return dataclasses.replace(counted, scratch_bytes=library_scratch_bytes(compiled.as_text()))

    @property
    def donated_bytes(self) -> int:
        return device_bytes([self._arrays[n] for n in self._donated])

    def arguments(self) -> list[Any]:
        """The example arrays for one call, with copies of those that it may overwrite."""
        arrays = [x.copy() if n in self._donated else x for n, x in enumerate(self._arrays)]
        return jax.block_until_ready(arrays)

    def least_s(self, executable: Executable, calls: int = 1) -> float:
        """The quickest of so many calls on the example arguments, which stay usable."""
        times = (seconds(executable.compiled, *self.arguments()) for _ in range(calls))
        return self.agreed_max(min(times))

    def call(self, executable: Executable) -> PyTree:
        """For an executable that overwrites no argument."""
        return executable.on_arrays(self._arrays)

    def outputs(self, executable: Executable) -> PyTree:
        """Return the result of a call on the example arguments, on the host."""
        return jax.device_get(executable.on_arrays(self.arguments()))

    def can_run(self, executable: Executable) -> bool:
        """Return whether planning may call it on the example arguments."""
        return self.runnable and not executable.has_effects

    def has_room_to_run(self, footprint: Footprint, limit_bytes: int) -> bool:
        """Return whether it fits, or is over the limit by so little that it can be measured."""
        harmless_bytes = min(max(2 * limit_bytes, _HARMLESS_BYTES), self.free_bytes() // 4)
        allowed_bytes = max(limit_bytes, harmless_bytes) if self.platform == "cpu" else limit_bytes
        return footprint.needed_bytes <= allowed_bytes
