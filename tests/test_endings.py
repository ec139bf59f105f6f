"""However a run ends, its last weights compete for the result. A skip blames only the guilty."""

import diffrax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import events, lines, train

import node_train as nt

STARTS = np.ones((4, 1), np.float32)
# Each update adds one to the weight, and validation likes every update.
GROWTH = nt.Evaluation(lambda weight, y0: {"loss": -weight * y0[:, 0]}, STARTS)


def solved(weight, y0):
    keys = {"solver": diffrax.Euler(), "dt": 1.0, "batched": True, "throw": False}
    return nt.solve(lambda t, y, _: weight * jnp.ones_like(y), y0, [0, 1], **keys)


def rising(weight, y0):
    solution = solved(weight, y0)
    return -solution.ys[:, -1, 0], solution


def count(run_dir, steps, batches, loss=rising, **keys):
    keys |= {"optimizer": optax.sgd(1.0), "strategy": "stages", "validate_every": 3}
    return train(run_dir, steps, model=jnp.zeros(()), loss=loss, batches=batches, **keys)


def validated_steps(run_dir):
    return [event["step"] for event in events(run_dir, "validation")]


def test_when_batches_run_out_just_after_a_snapshot(tmp_path):
    result = count(tmp_path, 9, iter([STARTS] * 5), validation=GROWTH, snapshot_every=5)
    assert (result.summary["status"], result.summary["best_step"]) == ("out_of_data", 5)
    assert result.model == nt.load(tmp_path) == 5


def test_when_updates_keep_failing(tmp_path):
    with pytest.raises(nt.TrainingError, match="The last good state is in"):
        count(tmp_path, 9, [STARTS] * 4 + [STARTS * np.nan], validation=GROWTH, max_failures=1)
    assert nt.load(tmp_path) == 4


@pytest.mark.wide
def test_when_a_resume_has_no_steps_left(tmp_path):
    def breaking():
        yield from [STARTS] * 5
        raise ConnectionError

    with pytest.raises(ConnectionError):
        count(tmp_path, 9, breaking(), validation=GROWTH)
    assert validated_steps(tmp_path) == [3]
    for _ in range(2):
        result = count(tmp_path, 5, [STARTS], validation=GROWTH, resume=True)
        assert result.model == nt.load(tmp_path) == 5 and validated_steps(tmp_path) == [3, 5]


def test_a_gap_is_blamed_only_while_it_may_be_the_cause(tmp_path):
    def loss(weight, batch):
        y0, targets, scales = batch
        solution = solved(weight, y0)
        errors = solution.ys[:, -1, 0] - jnp.nan_to_num(targets)
        return jnp.mean(errors**2 / scales), solution

    def batch(gaps=(), start=1.0, scale=1.0):
        """Sample 3 has that start and scale."""
        targets = np.where(np.isin(np.arange(4), gaps), np.nan, 0)
        return np.array([[1], [1], [1], [start]]), targets, np.array([1, 1, 1, scale])

    cases = [
        (batch(scale=np.nan), [3]),
        (batch(gaps=[0], scale=0), []),  # The loss is infinite, which no NaN can cause.
        (batch(gaps=[0, 1], start=np.nan), [3]),
        (batch(gaps=[2]), None),
        (batch(gaps=[0, 1], start=1e30, scale=np.inf), [3]),
    ]
    count(tmp_path, len(cases), [each for each, _ in cases], loss)
    blamed = [row.get("failed_samples") for row in lines(tmp_path / "steps.jsonl")]
    assert blamed == [expected for _, expected in cases]
