"""What `diffeqsolve` hands to an adjoint, read in one place."""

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
        remedy = 'strategy="checkpoint"'
        if defeats_checkpoints:
            remedy = 'strategy="auto", or strategy=diffrax.DirectAdjoint()'
        super().__init__(f"This strategy cannot handle {feature}. Use {remedy}.")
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
        """For passing the call on to another adjoint."""
        return vars(self) | changes

    def restarted(self, dt0: Float[Array, ""] | None) -> "Call":
        """With the first step worked out anew. JAX then drops the work of `diffeqsolve` on it."""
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
        """Where the first attempted step ends."""
        return self.init_state.tnext

    @property
    def controller_state(self) -> PyTree:
        return self.init_state.controller_state

    @property
    def solver_state(self) -> PyTree:
        return self.init_state.solver_state

    @property
    def times(self) -> PyTree:
        """All that says when steps are taken and outputs saved."""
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
        """How many steps `ConstantStepSize` divides the interval into."""
        # Found by its dtype, so that another order of the state cannot give a wrong count.
        (count,) = (x for x in self.controller_state if jnp.issubdtype(x.dtype, jnp.integer))
        return count

    @property
    def first_event_check(self) -> tuple[PyTree, PyTree]:
        """The value of each of the event's conditions at t0, and which of them has happened."""
        return self.init_state.event_values, self.init_state.event_mask

    @property
    def checkpointed(self) -> PyTree[Array]:
        """The arrays that one of diffrax's checkpoints holds, apart from a few scalars."""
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
        """Every `SubSaveAt`."""
        return jax.tree.leaves(self.saveat.subs, is_leaf=lambda x: isinstance(x, diffrax.SubSaveAt))

    @property
    def timed_subs(self) -> list[Any]:
        """Those that list save times."""
        return [sub for sub in self.subs if sub.ts is not None]

    @property
    def saves_steps(self) -> bool:
        """Whether `max_steps` has already sized the outputs."""
        return self.saveat.dense or any(sub.steps for sub in self.subs)
