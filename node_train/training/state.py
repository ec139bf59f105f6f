"""All that training changes: the arrays that a step takes, and the counts around them."""

import dataclasses
import math
from typing import NamedTuple

from jaxtyping import Array


class TrainState(NamedTuple):
    """Flat lists, which dispatch fastest. `Anatomy` knows where each array belongs."""

    parameters: list[Array]
    # What the forward pass itself changes, such as running statistics.
    model_state: list[Array]
    frozen: list[Array]
    optimiser_state: list[Array]

    def of_model(self) -> "TrainState":
        """Only what the model is made of."""
        return self._replace(optimiser_state=[])


@dataclasses.dataclass(frozen=True)
class Counters:
    """Random keys and the position in the data follow from the seed and `step`."""

    step: int = 0
    skipped: int = 0
    failures_in_a_row: int = 0
    best_loss: float = math.inf
    best_step: int = 0
    validations_since_best: int = 0


@dataclasses.dataclass(frozen=True)
class Progress:
    state: TrainState
    # The model with the lowest validation loss, in the host's memory.
    best: TrainState | None = None
    counters: Counters = Counters()

    def counted(self, **changes: float) -> "Progress":
        return dataclasses.replace(self, counters=dataclasses.replace(self.counters, **changes))
