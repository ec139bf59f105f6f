"""Traces a step once, to find which strategies can handle it and what solves it holds."""

import dataclasses
import time

import numpy as np

from ..adjoints import SplitAdjoint
from ..adjoints.call import UnsupportedError
from ..adjoints.closure import equations
from ..strategies import AbstractStrategy, Solve
from ..strategies.checkpoint import Checkpoint, Stock
from ..strategies.choice import DIRECT, Choice
from .counting import step_counts
from .probe import Marking, solves_in
from .program import Program, Traced, fingerprint

Tier = tuple[AbstractStrategy, ...]

# A first call also loads the code, which matters below this.
_SHORT_CALL_S = 0.1
_DIFFERENTIATED = "a loss that differentiates the solution, or forward-mode derivatives"
_GATHERED = (
    "Warning: throw=True gathers the whole solution on one device to check it. Pass throw=False, "
    "and look at the solution's result."
)
_SHARED_RESULT = "second derivatives of a solve, or a result that a vmap leaves unmapped"
_SHARED_TIMES = "a gradient in times that a vmap shares"
# JAX has no exception types for these. tests/test_fallbacks.py notices if the words change.
_FEATURE_BEHIND = {
    "Reverse-mode differentiation does not work for lax.while_loop": _DIFFERENTIATED,
    "can't apply forward-mode autodiff (jvp) to a custom_vjp function": _DIFFERENTIATED,
    # From `jax.hessian`, or from a `vmap` whose `out_axes` expects times that the batch shares.
    "got axis spec None but output was batched": _SHARED_RESULT,
    # What older versions multiply, jax 0.12 refuses.
    "has a primal output that is shared across the batch": _SHARED_TIMES,
}


def _trace(program: Program, tier: Tier) -> Traced:
    """Raises `UnsupportedError` for what is known to be beyond the tier, and nothing else."""
    is_direct = tier[0].name == DIRECT.name
    try:
        traced = program.trace(adjoint=Marking(tier[0].adjoint(), tier))
    except (TypeError, ValueError) as error:
        features = [feature for words, feature in _FEATURE_BEHIND.items() if words in str(error)]
        if is_direct or not features:
            raise
        # If the fault is in the user's own code, this raises it again.
        _trace(program, (DIRECT,))
        defeats_checkpoints = features[0] == _DIFFERENTIATED or (
            features[0] == _SHARED_RESULT and isinstance(tier[0], Checkpoint | Stock)
        )
        raise UnsupportedError(features[0], defeats_checkpoints=defeats_checkpoints) from error
    # Forward mode alone leaves this behind, and would fail only when compiled.
    if not is_direct and any(e.primitive.name == "custom_lin" for e in equations(traced.jaxpr)):
        raise UnsupportedError(_DIFFERENTIATED, defeats_checkpoints=True)
    return traced


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    program: Program
    tier: Tier
    traced: Traced
    # With no step counts.
    solves: list[Solve]
    notes: list[str]

    @classmethod
    def of(cls, program: Program, choice: Choice) -> "Survey":
        tiers, feature = list(choice.tiers), None
        while True:
            tier = tiers.pop(0)
            try:
                traced = _trace(program, tier)
                break
            except UnsupportedError as error:
                if not tiers:
                    raise
                feature = error.feature
                if error.defeats_checkpoints:
                    tiers = tiers[-1:]
        if not (solves := solves_in(traced.jaxpr)):
            raise ValueError(
                "The step never used its `adjoint`. Pass it on: diffeqsolve(..., "
                "adjoint=adjoint) or nt.solve(..., adjoint=adjoint)."
            )
        notes = [f"Only the {tier[0].name} strategy can handle {feature}."] if feature else []
        if isinstance(tier[0], Stock) and any(s.shares_timed_clock for s in solves):
            # diffrax multiplies what comes through the solution's `ts` by the batch size.
            raise UnsupportedError(_SHARED_TIMES)
        # Under `shard_map`, a solve is traced at one device's size already.
        is_manual = any(e.primitive.name == "shard_map" for e in equations(traced.jaxpr))
        if program.shards > 1 and not is_manual:
            solves = [solve.shared_by(program.shards) for solve in solves]
            notes += [_GATHERED] * any(solve.throws for solve in solves)
        return cls(program, tier, traced, solves, notes)

    @property
    def is_shared(self) -> bool:
        """Whether any of the step runs on several devices."""
        sharing = ("shard_map", "sharding_constraint", "reshard")
        shares = any(e.primitive.name in sharing for e in equations(self.traced.jaxpr))
        return shares or self.program.local_device_count > 1 or self.program.shares_plan

    def fingerprint(self) -> str:
        return fingerprint(self.traced.closed)

    def counted(
        self, limit_bytes: int, samples_at_once: int | None = None
    ) -> tuple[list[Solve], float | None]:
        """The solves with their step counts on the example arguments, and the seconds they take.

        If counting does not fit, there are neither.
        """
        program, closed = self.program, self.traced.closed
        if samples_at_once:
            split = SplitAdjoint(self.tier[0].adjoint(), samples_at_once)
            closed = program.trace(adjoint=Marking(split, self.tier)).closed
        counter = program.compile(program.trace_arrays(lambda *x: step_counts(closed, x)))
        if counter.needed_bytes > limit_bytes:
            return self.solves, None
        started = time.perf_counter()
        counts = np.asarray(program.call(counter).addressable_data(0)).tolist()
        forward_s = program.agreed_max(time.perf_counter() - started)
        if forward_s < _SHORT_CALL_S:
            forward_s = min(forward_s, program.run(counter))
        solves = [
            dataclasses.replace(solve, attempts=attempts or None, accepted=accepted or None)
            for solve, (attempts, accepted) in zip(self.solves, counts, strict=True)
        ]
        return solves, forward_s
