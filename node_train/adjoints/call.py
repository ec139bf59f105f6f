"""Reads the arguments that `diffeqsolve` hands to an adjoint, so that no other module has to."""

import dataclasses
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ..backend import diffrax_internals


class UnsupportedError(ValueError):
    """A solve, or a use of one, that a strategy cannot differentiate."""

    def __init__(self, feature: str, *, defeats_checkpoints: bool = False) -> None:
        remedy = "auto" if defeats_checkpoints else "checkpoint"
        super().__init__(f'This strategy cannot handle {feature}. Use strategy="{remedy}".')
        self.feature, self.defeats_checkpoints = feature, defeats_checkpoints


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The keyword arguments of `AbstractAdjoint.loop`. In them, time always runs forward."""

    terms: PyTree
    solver: Any
    stepsize_controller: Any
    args: PyTree
    t0: Float[Array, ""]
    t1: Float[Array, ""]
    dt0: Float[Array, ""] | None
    saveat: diffrax.SaveAt
    event: diffrax.Event | None
    max_steps: int | None
    init_state: Any
    throw: bool
    passed_solver_state: bool
    passed_controller_state: bool
    progress_meter: Any

    def keywords(self, **changes: Any) -> dict[str, Any]:
        """Return the keyword arguments for another adjoint's `loop`, with `changes`."""
        return vars(self) | changes

    def restarted(self, dt0: Float[Array, ""] | None) -> "Call":
        """Return the call with its first step chosen anew from `dt0`.

        JAX then drops the work that `diffeqsolve` did to choose it. A call that was passed a
        controller state is returned as it is.
        """
        if self.passed_controller_state:
            return self
        problem = (self.terms, self.t0, self.t1, self.y0, dt0, self.args)
        first_end, controller_state = self.stepsize_controller.init(
            *problem, self.solver.func, self.solver.error_order(self.terms)
        )
        state = diffrax_internals.with_fields(
            self.init_state,
            tnext=jnp.minimum(first_end, self.t1),
            controller_state=controller_state,
        )
        return dataclasses.replace(self, dt0=dt0, init_state=state)

    @property
    def y0(self) -> PyTree[Array]:
        return self.init_state.y

    @property
    def first_end(self) -> Float[Array, ""]:
        """Return the time at which the first attempted step ends."""
        return self.init_state.tnext

    @property
    def controller_state(self) -> PyTree:
        return self.init_state.controller_state

    @property
    def solver_state(self) -> PyTree:
        return self.init_state.solver_state

    @property
    def times(self) -> PyTree:
        """Return everything that decides when steps are taken and outputs are saved."""
        listed = (self.stepsize_controller, [sub.ts for sub in self.subs])
        return (
            self.t0,
            self.t1,
            self.init_state.tprev,
            self.first_end,
            self.controller_state,
            listed,
        )

    @property
    def constant_step_count(self) -> Int[Array, ""]:
        """Return the number of steps into which `ConstantStepSize` divides the interval."""
        _, count, _, _ = self.controller_state
        return count

    @property
    def first_event_check(self) -> tuple[PyTree, PyTree]:
        """Return the value of each event condition at t0, and a mask of those that are met."""
        return self.init_state.event_values, self.init_state.event_mask

    @property
    def checkpointed(self) -> PyTree[Array]:
        """Return the arrays that one of diffrax's checkpoints holds, but for a few scalars."""
        state = self.init_state
        kept = (state.y, state.solver_state, state.controller_state, state.event_dense_info)
        return eqx.filter(kept, eqx.is_array)

    @property
    def direction(self) -> Int[Array, ""]:
        return diffrax_internals.direction(self.terms)

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.stepsize_controller, diffrax.AbstractAdaptiveStepSizeController)

    @property
    def subs(self) -> list[Any]:
        """Return every `SubSaveAt` of the solve."""
        return jax.tree.leaves(self.saveat.subs, is_leaf=lambda x: isinstance(x, diffrax.SubSaveAt))

    @property
    def timed_subs(self) -> list[Any]:
        """Return each `SubSaveAt` that has `ts`."""
        return [sub for sub in self.subs if sub.ts is not None]

    @property
    def saves_steps(self) -> bool:
        """Return whether steps or a dense solution are saved, in buffers sized by `max_steps`."""
        return self.saveat.dense or any(sub.steps for sub in self.subs)
