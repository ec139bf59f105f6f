"""A problem bound to its batch and its arrays: all of a solve that is not the solver's method."""

import functools
from collections.abc import Callable

import equinox as eqx
from jaxtyping import Array, PyTree

from ..outputs import Outputs
from ..trees import Time, select
from .problem import Inputs, Problem
from .vmaps import Vmaps


class Bound:
    """Its functions take the whole batch. `params` are the differentiated arrays alone."""

    def __init__(
        self, problem: Problem, vmaps: Vmaps, inputs: Inputs, differentiated: list[bool]
    ) -> None:
        self.problem = problem
        self.y0 = vmaps.fill(inputs, lambda x: x.y0)
        self.params, frozen = eqx.partition(inputs.params, differentiated)

        # Samples on fixed steps share one clock, unless their times differ.
        own_time = problem.adaptive or vmaps.maps(lambda x: (x.clock, x.controller_params))
        self.clock = vmaps.fill(inputs, lambda x: x.clock) if own_time else inputs.clock
        # Whether one sample can sit a step out while another takes it.
        self.may_idle = own_time and bool(vmaps.shape)
        control = problem.control
        if own_time:
            control = vmaps.lift(control, lambda x: x.controller_params, 0, 0, 0, 0)
        self.control = functools.partial(control, inputs.controller_params)

        def lift(fn: Callable) -> Callable:
            lifted = vmaps.lift(fn, lambda x: x.params, 0 if own_time else None, 0)
            return lambda params, t, y: lifted(eqx.combine(params, frozen), t, y)

        self.field = lift(problem.field)
        self.outputs = [
            Outputs(problem.scheme.weights, times, fn and lift(fn), len(vmaps.shape))
            for times, fn in zip(self.clock.save_times, problem.outputs, strict=True)
        ]

    def parked(self, moves: Array, t: Time, y: PyTree) -> tuple[Time, PyTree]:
        """Samples that sit a step out are differentiated at the start of their solve.

        Their cotangents are zero, but where they are now the field's derivative may be NaN.
        """
        return select(moves, (t, y), (self.clock.t0, self.y0)) if self.may_idle else (t, y)
