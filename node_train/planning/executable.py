"""Holds a step after it has been traced, and after it has been compiled."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr
from jaxtyping import PyTree

from ..backend import jaxprs
from ..backend.compile_options import CompileOptions
from ..backend.footprint import Footprint
from . import scratch
from .arguments import Layout, Shapes, array_names, changed_layout, split
from .device import device_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced step. It returns its arrays, the rest of its result, and step counts or None."""

    lowerable: Any
    outputs: Layout
    # For each leaf of the result that is an argument's leaf unchanged, the place of that.
    passed_on: Mapping[int, int]
    trace_s: float
    # If not, its callbacks are left out when it is lowered.
    keeps_effects: bool = True

    @functools.cached_property
    def closed(self) -> ClosedJaxpr:
        return jaxprs.plain_jaxpr(self.lowerable)

    @property
    def jaxpr(self) -> Jaxpr:
        return jaxprs.unclosed(self.closed)

    @property
    def output_leaves(self) -> list[Any]:
        """Return the leaves of the result, with a shape and a dtype in place of each array."""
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

    @property
    def has_host_callbacks(self) -> bool:
        """Whether it calls Python as it runs, which keeps it out of JAX's compilation cache."""
        return bool(re.search(r'custom_call_target="xla_\w*python_\w+', self.compiled.as_text()))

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
