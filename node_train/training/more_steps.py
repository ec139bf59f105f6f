"""Raises `max_steps` from outside the user's code."""

import dataclasses
from typing import Any

import diffrax
import jax
from jaxtyping import PyTree

from ..adjoints.call import Call
from ..integrator import Integrator


class _MoreSteps(diffrax.AbstractAdjoint):
    adjoint: diffrax.AbstractAdjoint
    max_steps: int

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        # Saved steps have their room allocated before an adjoint is asked.
        if not call.max_steps or call.saves_steps:
            return self.adjoint.loop(**keywords)
        return self.adjoint.loop(**call.keywords(max_steps=max(call.max_steps, self.max_steps)))


def with_more_steps(
    adjoint: diffrax.AbstractAdjoint, max_steps: int | None
) -> diffrax.AbstractAdjoint:
    return _MoreSteps(adjoint, max_steps) if max_steps else adjoint


def model_with_more_steps(model: PyTree, max_steps: int | None) -> PyTree:
    """The model with `max_steps` in every `Integrator` that it holds."""

    def raised(node: Any) -> Any:
        if isinstance(node, Integrator) and node.max_steps < (max_steps or 0):
            return dataclasses.replace(node, max_steps=max_steps)
        return node

    return jax.tree.map(raised, model, is_leaf=lambda node: isinstance(node, Integrator))
