"""What a least-squares fit stores: all that it takes to simulate a user's series."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
from jaxtyping import Array

from node_train.data import Records
from node_train.tasks.series.scaling import Scaling
from node_train.tasks.series.squares.fitted import Fitted, FreeRun, mean_run, precisely
from node_train.tasks.series.squares.simulator import Simulator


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
        from node_train.tasks.series.prediction import predict  # It imports this module.

        return predict(self, data)

    def simulator(self, records: Records) -> Simulator:
        """It suits every model of this structure, on any records with these columns."""
        with precisely():
            return Simulator(self.members[0].system, self.members[0].grid(records))

    def run(self, simulator: Simulator, records: Records) -> FreeRun:
        """In the user's units."""
        with precisely():
            mean = mean_run([x.run(simulator, x.grid(records), self.warmup) for x in self.members])
        return mean._replace(outputs=self.scaling.restore(mean.outputs))
