"""Raises `max_steps` in the solver settings that a model holds."""

import dataclasses
from typing import Any

import jax
from jaxtyping import PyTree

from ..integrator import Integrator


def model_with_more_steps(model: PyTree, max_steps: int | None) -> PyTree:
    """The model with `max_steps` in every `Integrator` that it holds."""

    def raised(node: Any) -> Any:
        if isinstance(node, Integrator) and node.max_steps < (max_steps or 0):
            return dataclasses.replace(node, max_steps=max_steps)
        return node

    return jax.tree.map(raised, model, is_leaf=lambda node: isinstance(node, Integrator))
