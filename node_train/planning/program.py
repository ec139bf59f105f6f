"""Traces, compiles and runs a user's step on example arguments."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..adjoints.call import UnsupportedError
from ..adjoints.nested_scan import Nesting, NestScans
from ..backend import effects, jaxprs, lowering, marks, meshes, sources
from ..backend.compile_options import PLAIN, CompileOptions, xla_flags
from ..backend.cpu.library_scratch import library_scratch_bytes
from ..backend.default_adjoint import with_adjoint
from ..backend.footprint import Footprint, margin_bytes
from ..backend.scans import with_scans
from .arguments import Static, join, names_of, require_concrete, shapes_of, split
from .device import Device, device_bytes
from .executable import Executable, Traced
from .timing import seconds

_LIVE_ARRAYS = 32


class Program:
    """Holds a function and example arguments, to be compiled with one adjoint or another.

    Args:
        fn: The step.
        args: Its example arguments.
        donate: The positions of the arguments that a call may overwrite.
        keep: Arrays inside those arguments that are not donated after all.
        held: The bytes of all that is on the device during a call, by name, if that is more than
            the arguments.
        target: A GPU to compile for in place of the arguments' device.
        runnable: Whether planning may run it on the example arguments.
        names: The names of the arguments, if they are not those of `fn`'s parameters.
        defined_by: The user's own function, if `fn` is a wrapper of ours.
        thinned: Gives the arguments with about that share of their samples.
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
        self.device = Device(self._arrays, target)

        self._held = held or dict(zip(self._names, map(device_bytes, args), strict=True))
        on_host = [x for x in self._arrays if isinstance(x, np.ndarray)]
        # JAX copies NumPy arrays for each call, and on a CPU into the same memory.
        self.copied_bytes = device_bytes(on_host)
        if self.copied_bytes and self.device.platform == "cpu" and not held:
            self._held["NumPy originals"] = sum(x.nbytes for x in on_host)
        has_values = not any(isinstance(x, jax.ShapeDtypeStruct) for x in self._arrays)
        self.runnable = runnable and not target and has_values

    def on_this_machine(self) -> "Program":
        """Return the same program for the arguments' own device, in place of any target."""
        return Program(self._fn, self._args) if self.device.target else self

    def thinned_to(self, share: float) -> "Program | None":
        """Return the program for this machine with about that share of its samples, if possible."""
        return self._thinned and Program(self._fn, self._thinned(share))

    def trace(self, adjoint: Any = None, scans: Nesting = ()) -> Traced:
        """Trace the step. Given an `adjoint`, its solves get that and its scans get `scans`."""
        fn = self._fn
        if adjoint is not None:
            fn = with_scans(with_adjoint(fn, adjoint), NestScans(scans))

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

    def with_step_counts(self, marked: Traced, rows: Sequence[Sequence[int]] = ()) -> Traced:
        """Return the same step, which also returns the step counts of its marked solves.

        If `rows` is given, each row of the counts is the largest of the marks that it lists.
        """

        def step(*arrays: Any) -> tuple[Sequence[Any], Static, marks.Counts]:
            outputs, counts = marks.with_step_counts(marked.closed, arrays)
            if rows:
                counts = jnp.stack([counts[np.array(row, int)].max(0, initial=0) for row in rows])
            return outputs, Static((marked.outputs, marked.passed_on)), counts

        traced = self._traced(step, self._donated)
        return dataclasses.replace(traced, trace_s=marked.trace_s + traced.trace_s)

    def _traced(self, step: Callable, donated: tuple[int, ...]) -> Traced:
        jitted = jax.jit(step, donate_argnums=donated, keep_unused=True)
        started = time.perf_counter()
        target = self.device.target
        traced = jitted.trace(*(target.place(self._arrays) if target else self._arrays))
        outputs, passed_on = traced.out_info[1].value
        return Traced(traced, outputs, passed_on, time.perf_counter() - started)

    def rough_bytes(self, traced: Traced) -> int:
        """Return a generous guess at the program's memory, made without compiling it."""
        held = sum(self._held.values()) + 2 * traced.closed_over_bytes
        guess = 2 * held + _LIVE_ARRAYS * jaxprs.largest_array_bytes(traced.jaxpr)
        return guess + margin_bytes(guess, self.device.platform)

    def lower(self, traced: Traced, options: CompileOptions) -> Any:
        lowerable = self._without_dead_callbacks(traced)
        return lowering.lower(lowerable, options, keeps_callbacks=traced.keeps_effects)

    def _without_dead_callbacks(self, traced: Traced) -> Any:
        """Return the step to lower, pruned if it only checks values that nothing reads.

        `jit` prunes nothing when it keeps unused arguments, and even a dead callback keeps a
        program out of the compilation cache.
        """
        whole = traced.lowerable
        if not jaxprs.has_any(traced.jaxpr, "pure_callback"):
            return whole
        if jaxprs.has_any(live := jaxprs.without_dead_code(traced.jaxpr), "pure_callback"):
            return whole

        def step(*arrays: Any) -> PyTree:
            return whole.out_tree.unflatten(
                jax.core.eval_jaxpr(live, traced.closed.consts, *arrays)
            )

        return self._traced(step, whole.donate_argnums).lowerable

    def compile(
        self,
        traced: Traced,
        options: CompileOptions = PLAIN,
        flags: dict[str, Any] | None = None,
        lowered: Any = None,
    ) -> Executable:
        """Compile a trace of this program.

        `flags` are for XLA, beyond those of `options`. Given the trace as `lowered` already, this
        traces nothing, and so can run in another thread.
        """
        started = time.perf_counter()
        flags = xla_flags(options, self.device.platform, self.device.local_count) | (flags or {})
        compiled = (lowered or self.lower(traced, options)).compile(flags or None)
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
            has_effects=traced.keeps_effects and effects.has_effects(traced.jaxpr),
        )

    def footprint(self, compiled: Any, traced: Traced) -> Footprint:
        """Return the bytes of a program on these arguments that closes over what `traced` does."""
        counted = Footprint.of(
            compiled,
            self.device.platform,
            argument_bytes=device_bytes(self._arrays),
            closed_over_bytes=traced.closed_over_bytes,
        ).with_parts(self._held)
        if self.device.platform != "cpu":
            return counted
        return dataclasses.replace(counted, scratch_bytes=library_scratch_bytes(compiled.as_text()))

    @property
    def donated_bytes(self) -> int:
        return device_bytes([self._arrays[n] for n in self._donated])

    def arguments(self) -> list[Any]:
        """Return the example arrays for one call, with copies of those that are donated."""
        arrays = [x.copy() if n in self._donated else x for n, x in enumerate(self._arrays)]
        return jax.block_until_ready(arrays)

    def least_s(self, executable: Executable, calls: int = 1) -> float:
        """Return the seconds of the quickest of `calls` calls on the example arguments."""
        times = (seconds(executable.compiled, *self.arguments()) for _ in range(calls))
        return self.device.agreed_max(min(times))

    def call(self, executable: Executable) -> PyTree:
        """Return the result on the example arguments, of an executable that donates none."""
        return executable.on_arrays(self._arrays)

    def outputs(self, executable: Executable) -> PyTree:
        """Return the result of a call on the example arguments, on the host."""
        return jax.device_get(executable.on_arrays(self.arguments()))

    def can_run(self, executable: Executable) -> bool:
        """Return whether planning may call it on the example arguments."""
        return self.runnable and not executable.has_effects
