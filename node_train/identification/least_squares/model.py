"""What a least-squares fit stores: all that it takes to simulate a user's series."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool

from ..conditions import Conditions
from ..prediction import FreeRun, predict
from ..readers import SeriesData
from ..scaling import Scaling
from .fitted import Fitted, mean_run, precisely
from .simulator import Simulator


class IdentifiedModel(eqx.Module):
    """Its prediction is the mean of its members', which have one structure."""

    members: tuple[Fitted, ...]
    data: dict[str, Any]  # the data keys of training, without the path
    dated: bool
    hold: bool  # how blank inputs are filled in
    window: int
    warmup: int
    # The least and the greatest value of each observed column in training.
    ranges: tuple[tuple[float, float], ...]
    conditions: Conditions | None = None

    @property
    def field(self) -> Callable[..., Array]:
        return self.members[0].system.field

    @property
    def scaling(self) -> Scaling:
        return self.members[0].system.scaling

    @property
    def observed(self) -> tuple[str, ...]:
        return self.members[0].system.observed

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.members[0].system.inputs

    def predict(self, data: Mapping[str, Any]) -> Any:
        """A table of the simulated series in `data["path"]`."""
        return predict(self, data)

    def opening_rows(self, records: SeriesData) -> Bool[np.ndarray, " rows"]:
        return records.offsets < self.warmup

    def simulator(self, records: SeriesData) -> Callable[["IdentifiedModel", SeriesData], FreeRun]:
        with precisely():
            compiled = Simulator(self.members[0].system, self.members[0].grid(records))

        def free_run(model: IdentifiedModel, records: SeriesData) -> FreeRun:
            with precisely():
                mean = mean_run(
                    [x.run(compiled, x.grid(records), model.warmup) for x in model.members]
                )
            return mean._replace(outputs=model.scaling.restore(mean.outputs))

        return free_run
