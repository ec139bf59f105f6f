"""Defines all that training changes, and converts between that and a model."""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ..integrator import allowing_steps


class TrainState(NamedTuple):
    """Holds every array that training needs, in flat lists because those dispatch fastest."""

    parameters: list[Array]
    # What the forward pass itself changes, such as running statistics.
    model_state: list[Array]
    frozen: list[Array]
    optimiser_state: list[Array]
    # Of the parameters, in 32 bits at least. Empty without `ema`.
    averages: list[Array]

    def averaging(self, is_on: bool) -> "TrainState":
        """Return this state with moving averages, new ones starting at the parameters, or none."""
        start = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in self.parameters)
        return self._replace(averages=(self.averages or list(start)) if is_on else [])

    def to_score(self) -> "TrainState":
        """Return the state of the model that is validated and saved, which may be the average."""
        pairs = zip(self.averages or self.parameters, self.parameters, strict=True)
        return self._replace(parameters=[x.astype(like.dtype) for x, like in pairs]).of_model()

    def of_model(self) -> "TrainState":
        """Return this state without the optimiser's state and the moving averages."""
        return self._replace(optimiser_state=[], averages=[])


@dataclasses.dataclass(frozen=True)
class Counters:
    """Counts a run's progress. Random keys and the place in the data follow from `step`."""

    step: int = 0
    skipped: int = 0
    failures_in_a_row: int = 0
    best_loss: float = math.inf
    best_step: int = 0
    validations_since_best: int = 0
    validated_step: int = 0
    # The kinds of non-finite value that the batch of a good update has held, as sample flags.
    gap_flags: int = 0

    def after(self, were_skipped: list[bool], gap_flags: int) -> "Counters":
        in_a_row = self.failures_in_a_row
        for was_skipped in were_skipped:
            in_a_row = in_a_row + 1 if was_skipped else 0
        return dataclasses.replace(
            self,
            step=self.step + len(were_skipped),
            skipped=self.skipped + sum(were_skipped),
            failures_in_a_row=in_a_row,
            gap_flags=self.gap_flags | gap_flags,
        )


@dataclasses.dataclass(frozen=True)
class Progress:
    state: TrainState
    # The model with the lowest validation loss, in the host's memory.
    best: TrainState | None = None
    counters: Counters = Counters()

    def counted(self, **changes: float) -> "Progress":
        return dataclasses.replace(self, counters=dataclasses.replace(self.counters, **changes))


class Role(enum.Enum):
    """Says what training does with a leaf of the model. Its value names a field of `TrainState`."""

    TRAINED = "parameters"
    STATE = "model_state"
    FROZEN = "frozen"
    # Compiled in: what is not an array, and arrays of whole numbers that never change.
    CONSTANT = None


@dataclasses.dataclass(frozen=True, eq=False)
class ModelLayout:
    """Records where each array of a `TrainState` belongs in the model."""

    structure: Any
    # For each leaf of the model.
    roles: list[Role]
    constants: list[Any]

    @classmethod
    def of(cls, model: PyTree, roles: list[Role]) -> "ModelLayout":
        leaves, structure = jax.tree.flatten(model)
        pairs = zip(leaves, roles, strict=True)
        return cls(structure, roles, [leaf for leaf, role in pairs if role is Role.CONSTANT])

    def leaves(self, model: PyTree, wanted: Role) -> list[Any]:
        pairs = zip(jax.tree.leaves(model), self.roles, strict=True)
        return [leaf for leaf, role in pairs if role is wanted]

    def state(self, model: PyTree, optimiser_state: PyTree = None) -> TrainState:
        trained, carried, frozen = (self.leaves(model, role) for role in list(Role)[:3])
        return TrainState(trained, carried, frozen, jax.tree.leaves(optimiser_state), [])

    def model(self, state: TrainState, max_steps: int | None = None) -> PyTree:
        """Return the model for a state, with every `Integrator` allowing `max_steps` at least."""
        sources = {
            role: iter(getattr(state, role.value) if role.value else self.constants)
            for role in Role
        }
        model = self.structure.unflatten([next(sources[role]) for role in self.roles])
        return allowing_steps(model, max_steps)

    def trained(self, parameters: list[Array]) -> PyTree:
        """Return the model as the optimiser sees it, with None for all that is not trained."""
        remaining = iter(parameters)
        return self.structure.unflatten(
            [next(remaining) if role is Role.TRAINED else None for role in self.roles]
        )
