"""Takes diffrax's checks of times out of a solve whose times are known to be sound.

Each check is a call back to the host. That makes a GPU wait, and keeps the whole program out of
JAX's compilation cache. A check whose result nothing reads is dropped by JAX.
"""

from typing import Any, final

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from . import _private
from .call import Call


@final
class UncheckedAdjoint(diffrax.AbstractAdjoint):
    """`adjoint`, on these copies of the solve's save times and first step, where they are given."""

    adjoint: diffrax.AbstractAdjoint
    runs_forward: Bool[Array, ""]
    ts: Float[Array, " times"] | None
    dt0: Float[Array, ""] | None

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call, changes = Call(**keywords), {}

        def forwards(times: Array) -> Array:
            return jnp.where(self.runs_forward, times, -times).astype(call.t0.dtype)

        if self.ts is not None:
            changes["saveat"] = eqx.tree_at(lambda s: s.subs.ts, call.saveat, forwards(self.ts))
        if self.dt0 is not None:
            dt0, solver = forwards(self.dt0), call.solver
            problem = (call.terms, call.t0, call.t1, call.y0, dt0, call.args)
            first_end, state = call.stepsize_controller.init(
                *problem, solver.func, solver.error_order(call.terms)
            )
            start = _private.with_fields(
                call.init_state, tnext=jnp.minimum(first_end, call.t1), controller_state=state
            )
            changes |= {"dt0": dt0, "init_state": start}
        return self.adjoint.loop(**call.keywords(**changes))
