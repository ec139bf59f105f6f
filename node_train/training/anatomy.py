"""Takes a model apart into the lists of a `TrainState`, and puts it together again."""

import dataclasses
import enum
from typing import Any

import jax
from jaxtyping import Array, PyTree

from .state import TrainState


class Role(enum.Enum):
    """Each but the last is a field of `TrainState`."""

    TRAINED = "parameters"
    STATE = "model_state"
    FROZEN = "frozen"
    # Compiled in: what is not an array, and arrays of whole numbers that never change.
    CONSTANT = None


@dataclasses.dataclass(frozen=True, eq=False)
class Anatomy:
    structure: Any
    # For each leaf of the model.
    roles: list[Role]
    constants: list[Any]

    @classmethod
    def of(cls, model: PyTree, roles: list[Role]) -> "Anatomy":
        leaves, structure = jax.tree.flatten(model)
        pairs = zip(leaves, roles, strict=True)
        return cls(structure, roles, [leaf for leaf, role in pairs if role is Role.CONSTANT])

    def leaves(self, model: PyTree, wanted: Role) -> list[Any]:
        pairs = zip(jax.tree.leaves(model), self.roles, strict=True)
        return [leaf for leaf, role in pairs if role is wanted]

    def state(self, model: PyTree, optimiser_state: PyTree = None) -> TrainState:
        arrays = (self.leaves(model, role) for role in (Role.TRAINED, Role.STATE, Role.FROZEN))
        return TrainState(*arrays, optimiser_state=jax.tree.leaves(optimiser_state))

    def model(self, state: TrainState) -> PyTree:
        sources = {
            role: iter(getattr(state, role.value) if role.value else self.constants)
            for role in Role
        }
        return self.structure.unflatten([next(sources[role]) for role in self.roles])

    def trained(self, parameters: list[Array]) -> PyTree:
        """The model as the optimiser sees it, with None for all that is not trained."""
        remaining = iter(parameters)
        return self.structure.unflatten(
            [next(remaining) if role is Role.TRAINED else None for role in self.roles]
        )
