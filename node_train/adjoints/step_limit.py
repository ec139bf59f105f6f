"""Changes `max_steps` from outside the user's code."""

import math
from typing import Any, final

import diffrax

from .call import Call


@final
class StepLimitAdjoint(diffrax.AbstractAdjoint):
    """`adjoint`, with `max_steps` brought between `least` and `most`."""

    adjoint: diffrax.AbstractAdjoint
    least: int = 0
    most: float = math.inf

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        # Saved steps have their room allocated before an adjoint is asked.
        if not call.max_steps or call.saves_steps:
            return self.adjoint.loop(**keywords)
        max_steps = min(max(call.max_steps, self.least), self.most)
        return self.adjoint.loop(**call.keywords(max_steps=max_steps))
