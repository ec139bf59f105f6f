"""Strategies from outside the package, and adjoints with settings of their own."""

import dataclasses
import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import decay_batch, decay_model, events, flat, losses, train

import node_train as nt


@dataclasses.dataclass(frozen=True)
class PowerOfTwo(nt.strategies.AbstractStrategy):
    name = "power of two"
    exponent: int = 0

    def adjoint(self):
        return diffrax.RecursiveCheckpointAdjoint(2**self.exponent)

    def stored_steps(self, solves):
        return 2**self.exponent

    def store_bytes(self, solves):
        return sum(2 * 2**self.exponent * solve.copies * solve.state_bytes for solve in solves)

    def best_within(self, room_bytes, solves):
        steps = max(solve.steps(rejected_too=True) for solve in solves)
        sizes = [PowerOfTwo(n) for n in range(steps.bit_length())]
        fitting = [size for size in sizes if size.store_bytes(solves) <= room_bytes]
        return (fitting or sizes[:1])[-1]


@pytest.mark.wide
def test_a_strategy_in_one_class_plans_trains_and_resumes(tmp_path):
    @jax.grad
    def step(y0, *, adjoint):
        return nt.solve(lambda t, y, _: -y, y0, [0, 1], dt=0.2, adjoint=adjoint).ys.sum()

    assert nt.plan(step, jnp.ones(2), strategy=PowerOfTwo(), progress=False).checkpoints == 4
    whole = train(tmp_path / "whole", 6, strategy=PowerOfTwo())
    train(tmp_path / "parts", 3, strategy=PowerOfTwo())
    resumed = train(tmp_path / "parts", 6, strategy=PowerOfTwo(), resume=True)
    stored = json.loads((tmp_path / "parts/plan.json").read_text())
    assert stored["adjoint"].items() >= {"strategy": "power of two", "exponent": 3}.items()
    assert "power of two (exponent 3)" in str(resumed.plan)
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    np.testing.assert_array_equal(flat(resumed.model), flat(whole.model))
    assert np.linalg.norm(flat(whole.model) - flat(decay_model())) > 0.1


@pytest.mark.release
@pytest.mark.parametrize(
    "adjoint",
    [diffrax.BacksolveAdjoint(solver=diffrax.Euler()), diffrax.DirectAdjoint()],
    ids=lambda adjoint: type(adjoint).__name__,
)
def test_a_resume_keeps_the_adjoints_settings(adjoint, tmp_path):
    keys = {"strategy": adjoint, "batches": [decay_batch(0)], "snapshot_every": 2}
    whole = train(tmp_path, 4, **keys)
    (tmp_path / "snapshots/step-000000004.safetensors").unlink()
    resumed = train(tmp_path, 4, resume=True, **keys)
    assert resumed.plan.adjoint is adjoint and events(tmp_path, "plan")[-1]["step"] == 2
    np.testing.assert_array_equal(flat(resumed.model), flat(whole.model))
