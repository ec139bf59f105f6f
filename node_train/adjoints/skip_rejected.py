"""Wraps a solver so that only the steps which count reach the gradient, in enough precision.

diffrax differentiates every step that it takes. That includes a rejected step, and one that a
finished sample takes while its batch goes on. `idle` explains how those are kept out.
"""

from collections.abc import Callable
from typing import Any, ClassVar, final

import diffrax
import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from .batch import Vmaps, call_with_batch
from .call import Call
from .closure import strong
from .idle import detached_terms, with_stand_ins
from .trees import is_narrow, select, widened


def narrow_weights(terms: PyTree, solver: Any, t: Array, y: PyTree, args: PyTree) -> list[Array]:
    """Return the traced floating-point arrays of less than 32 bits that the field reads."""
    traced = jax.make_jaxpr(lambda: solver.func(terms, t, y, args))()
    return [x for x in traced.consts if isinstance(x, jax.core.Tracer) and is_narrow(x)]


def _substituted(fn: Callable[[], PyTree], old: list[Array], new: list[Array]) -> PyTree:
    """Return `fn()`, computed with `new` wherever it closes over `old`."""
    traced, like, static = eqx.filter_make_jaxpr(fn)()
    replacements = {id(x): y for x, y in zip(old, new, strict=True)}
    consts = [replacements.get(id(x), x) for x in traced.consts]
    arrays = jax.core.eval_jaxpr(traced.jaxpr, consts)
    return eqx.combine(jax.tree.structure(like).unflatten(arrays), static)


def _safe_start(moves: Bool[Array, ""], y0: PyTree) -> PyTree:
    """Return `y0`, or for a sample that takes no step, the `y0` of one that does.

    A sample that takes no step may be padding, at which the field has no derivative.
    """

    def run(vmaps: Vmaps, inputs: tuple) -> PyTree:
        moves, y0 = vmaps.fill(inputs, lambda x: x)
        return with_stand_ins(moves, y0) if vmaps.maps(lambda x: x[0]) and vmaps.samples else y0

    def shared(size: int, mapped: tuple) -> list[bool]:
        return [not (mapped[0] or is_mapped) for is_mapped in jax.tree.leaves(mapped[1])]

    return call_with_batch(run, (moves, y0), jax.eval_shape(lambda: y0), shared=shared)


@final
class SkipRejectedSolver(diffrax.AbstractWrappedSolver):
    """Replaces a rejected or idle step by one of length zero at the start of the solve.

    Its state is the wrapped solver's, and whether the coming step is known not to count.
    """

    solver: Any  # pyright: ignore[reportIncompatibleVariableOverride]
    t0: Float[Array, ""]
    t1: Float[Array, ""]
    y0: PyTree[Array]
    # The loop sums each weight's cotangent in the dtype that it sees, so it sees these wide copies.
    narrow: list[Array]
    wide: list[Array]

    term_structure: ClassVar = diffrax.AbstractTerm
    # `DirectAdjoint` takes this for the solver inside, and would otherwise try to set it.
    scan_kind: ClassVar = "bounded"

    @classmethod
    def around(cls, call: Call) -> "SkipRejectedSolver":
        """Return the wrapper for the solver of `call`."""
        solver, t0, y0 = call.solver, call.t0, call.y0
        narrow = narrow_weights(call.terms, solver, t0, y0, call.args)
        t0, t1, y0 = jax.lax.stop_gradient((t0, call.t1, strong(y0)))
        moves = (t0 < t1) & (call.init_state.result == diffrax.RESULTS.successful)
        return cls(solver, t0, t1, _safe_start(moves, y0), narrow, widened(narrow))

    @property
    def interpolation_cls(self) -> Callable:  # pyright: ignore
        return self.solver.interpolation_cls

    def error_order(self, terms: PyTree) -> Any:
        return self.solver.error_order(terms)

    def func(self, terms: PyTree, t0: Any, y0: PyTree, args: PyTree) -> PyTree:
        return self.solver.func(terms, t0, y0, args)

    def init(self, terms: PyTree, t0: Any, t1: Any, y0: PyTree, args: PyTree) -> PyTree:
        return self.solver.init(terms, t0, t1, y0, args), jnp.array(False)

    def step(
        self,
        terms: PyTree,
        t0: Any,
        t1: Any,
        y0: PyTree,
        args: PyTree,
        solver_state: PyTree,
        made_jump: Any,
    ) -> tuple:
        state, is_known_void = solver_state
        is_void = is_known_void | (t0 >= self.t1)
        t0, t1, y0 = select(is_void, (self.t0, self.t0, self.y0), (t0, t1, y0))

        def step() -> tuple:
            return self.solver.step(
                detached_terms(~is_void, terms), t0, t1, y0, args, state, made_jump
            )

        if self.narrow:
            pairs = zip(self.wide, self.narrow, strict=True)
            weights = [wide.astype(narrow.dtype) for wide, narrow in pairs]
            y1, error, dense, state, result = _substituted(step, self.narrow, weights)
        else:
            y1, error, dense, state, result = step()
        # The controller must again see a step that it would reject.
        error = jax.tree.map(lambda e: jnp.where(is_void, jnp.inf, e), error)
        return y1, error, dense, (state, is_known_void), result
