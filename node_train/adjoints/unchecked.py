"""Takes diffrax's checks of times out of a solve whose times are known to be sound.

Each check is a call back to the host. That makes a GPU wait, and keeps the whole program out of
JAX's compilation cache. A check whose result nothing reads is dropped by JAX.
"""

from typing import Any, final

import diffrax
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .call import Call


@final
class UncheckedAdjoint(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, on copies of `ts` and `dt0` that have not passed diffrax's checks.

    Where a copy is None, the solve's own value is kept.
    """

    adjoint: diffrax.AbstractAdjoint
    runs_forward: Bool[Array, ""]
    ts: Float[Array, " times"] | None
    dt0: Float[Array, ""] | None

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)

        def forwards(times: Array) -> Array:
            return jnp.where(self.runs_forward, times, -times).astype(call.t0.dtype)

        saveat = call.saveat
        if self.ts is not None:
            saveat = eqx.tree_at(lambda s: s.subs.ts, saveat, forwards(self.ts))
        if self.dt0 is not None:
            call = call.restarted(forwards(self.dt0))
        return self.adjoint.loop(**call.keywords(saveat=saveat))
