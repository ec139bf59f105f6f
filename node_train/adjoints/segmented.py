"""Wraps an adjoint so that it also rematerialises inside the vector field."""

from collections.abc import Callable
from typing import Any, final

import diffrax
import equinox as eqx
from jaxtyping import PyTree

from .call import Call
from .segments import in_segments
from .terms import with_fields_wrapped


@final
class _SegmentedField(eqx.Module):
    """Evaluates a vector field in segments under `jax.checkpoint`."""

    field: Callable

    def __call__(self, t: Any, y: PyTree, args: PyTree) -> PyTree:
        return in_segments(lambda y: self.field(t, y, args), y)

    def __getattr__(self, name: str) -> Any:
        # Solvers ask a field for such things as its sparsity.
        return getattr(object.__getattribute__(self, "field"), name)


@final
class SegmentedAdjoint(diffrax.AbstractAdjoint):
    """Rematerialises the vector field in segments, to hold one segment's residuals at a time.

    The gradient is the same. It costs one more evaluation of the field for each derivative of it.

    Attributes:
        adjoint: The adjoint that differentiates the solve. The field of each `ODETerm` and
            `ControlTerm` reaches it cut into segments under `jax.checkpoint`.
    """

    adjoint: diffrax.AbstractAdjoint

    def loop(self, **keywords: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        call = Call(**keywords)
        terms = with_fields_wrapped(call.terms, _SegmentedField)
        return self.adjoint.loop(**call.keywords(terms=terms))
