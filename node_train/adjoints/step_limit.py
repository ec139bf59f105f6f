"""Raises `max_steps` from outside the user's code."""

from typing import Any, final

import diffrax

from .call import Call


@final
class StepLimitAdjoint(diffrax.AbstractAdjoint):
    """Solves with `adjoint`, and allows `least` steps if `max_steps` is lower."""

    adjoint: diffrax.AbstractAdjoint
    least: int

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        # Saved steps have their room allocated before an adjoint is asked.
        if not call.max_steps or call.saves_steps:
            return self.adjoint.loop(**keywords)
        max_steps = max(call.max_steps, self.least)
        return self.adjoint.loop(**call.keywords(max_steps=max_steps))
