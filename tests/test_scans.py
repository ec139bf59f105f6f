"""The user's own scans are recomputed as far as the budget needs, with the same results."""

import json

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import has_targets, relative_error
from jax.lax import scan

import node_train as nt
from node_train.adjoints.nested_scan import NestScans, best_blocks, kept_bytes
from node_train.backend.jaxprs import has_any
from node_train.backend.scans import with_scans
from node_train.strategies.allowed import AllowedStrategies, pinned_from_json

MIB = 2**20
RNG = np.random.default_rng(0)
WEIGHTS = jnp.asarray(RNG.normal(size=(32, 32)) / 6, jnp.float32)
STARTS = jnp.asarray(RNG.normal(size=(64, 32)), jnp.float32)


def advance(weights, y):
    return y + 0.01 * jnp.tanh(jnp.tanh(jnp.tanh(y @ weights) @ weights) @ weights)


def rollout(weights, y, length=400):
    return scan(lambda y, _: (advance(weights, y), None), y, length=length)[0]


def gradient_of(end):
    return jax.grad(lambda weights, starts: jnp.mean(end(weights, starts) ** 2))


def plan(step, budget, **options):
    return nt.plan(
        step, WEIGHTS, STARTS, budget=budget, **{"steps": 1, "progress": False} | options
    )


def assert_same_gradient(found, step):
    assert relative_error(found.step(WEIGHTS, STARTS), jax.jit(step)(WEIGHTS, STARTS)) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_any_blocks_give_the_values_and_gradients_of_the_scan_as_written(seed):
    rng = np.random.default_rng(seed)
    length = int(rng.choice([7, 12, 13, 30]))
    blocks = tuple(sorted(rng.integers(1, 9, 1 + seed % 3).tolist(), reverse=True))

    def run(rate, xs):
        def step(carry, x):
            y, count, key = carry
            key, own = jax.random.split(key)
            y = jnp.sin(rate * y + x["push"]) + count * jax.random.uniform(own) / 9
            return (y, count + x["jump"], key), (y**2, count, own)

        xs = {"push": xs, "jump": jnp.arange(length)}
        first = jnp.ones(2), 0, jax.random.key(seed)
        last, (ys, counts, keys) = scan(step, first, xs, reverse=seed % 2, unroll=1 + seed // 4)
        return last[0].sum() + jnp.sum(ys * xs["push"]), (ys, counts, jax.random.key_data(keys))

    args = 0.7, rng.normal(size=(length, 2)).astype(np.float32)
    both = jax.value_and_grad(run, (0, 1), has_aux=True)
    nested = jax.jit(with_scans(both, NestScans(((length, blocks),))))
    assert has_any(nested.trace(*args).jaxpr, "remat2") or min(blocks) >= length
    for found, expected in zip(
        *map(jax.tree.leaves, (nested(*args), jax.jit(both)(*args))), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("length", [2, 97, 360, 1009])
@pytest.mark.parametrize("step_bytes", [1, 10, 1000])
def test_the_blocks_keep_nearly_as_little_as_the_best_of_all(length, step_bytes):
    least = min(kept_bytes(length, (size,), 1, step_bytes) for size in range(1, length + 1))
    assert kept_bytes(length, best_blocks(length, 1, 1, step_bytes), 1, step_bytes) <= 1.15 * least


def test_a_smaller_budget_recomputes_more_and_gives_the_same_gradient():
    step = gradient_of(rollout)
    plans = [plan(step, budget) for budget in ("1GiB", "9MiB", "4.5MiB")]
    ample, body, nested = (found.loops[0].blocks for found in plans)
    assert (ample, body, len(nested)) == ((), (1,), 1) and nested[0] > 1
    assert plans[0].predicted_bytes > 10 * plans[2].predicted_bytes
    for found in plans:
        assert_same_gradient(found, step)
    line = f"test_scans.py:{rollout.__code__.co_firstlineno + 1}"
    assert f"{line} is recomputed one step at a time" in str(plans[1])
    assert "test_scans.py" in plans[1].largest_buffers[0].source
    stored = json.loads(json.dumps(plans[2].to_json()))["adjoint"]
    assert pinned_from_json(stored) == plans[2].candidate


def in_fori_loop(weights, y):
    return jax.jit(lambda y: jax.lax.fori_loop(0, 401, lambda _, y: advance(weights, y), y))(y)


def in_two_scans(weights, y):
    return scan(lambda y, _: (rollout(weights, y, 100), None), y, length=4)[0]


def in_a_recursive_helper(weights, y, lengths=(2, 3, 300, 2)):
    if not lengths:
        return advance(weights, y)
    inner = jax.checkpoint(lambda y: in_a_recursive_helper(weights, y, lengths[1:]))
    return scan(lambda y, _: (inner(y), None), y, length=lengths[0])[0]


def under_vmap(weights, y):
    return jax.vmap(rollout, (None, 0))(weights, y)


def checkpointed(weights, y):
    step = jax.checkpoint(lambda y, _: (jax.vmap(advance, (None, 0))(weights, y), None))
    return scan(step, y, length=400)[0]


def with_a_gradient(weights, y):
    return jax.grad(lambda y: jnp.sum(rollout(weights, y, 50) ** 2))(y)


def solve(field, y, t1):
    term = diffrax.ODETerm(lambda t, y, _: field(y))
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, t1, 0.1, y, max_steps=64).ys[0]


def with_solves(weights, y):
    def frame(y, _):
        return advance(weights, solve(lambda y: jnp.tanh(y @ weights) / 9, y, 0.3)), None

    return scan(frame, y, length=101)[0]


def in_a_field(weights, y):
    return solve(lambda y: rollout(weights, y, 200) - y, y, 0.3)


def in_flax(weights, y):
    nn = pytest.importorskip("flax.linen")

    class Cell(nn.Module):
        def __call__(self, y, _):
            return advance(weights, y), None

    return nn.scan(Cell, length=400)().apply({}, y, None)[0]


@pytest.mark.wide_cases(
    "checkpointed", "in_a_rec", "with_a", "with_solves", "in_a_field", "in_flax"
)
@pytest.mark.parametrize(
    "end",
    [
        in_fori_loop,
        in_two_scans,
        in_a_recursive_helper,
        under_vmap,
        checkpointed,
        with_a_gradient,
        with_solves,
        in_a_field,
        in_flax,
    ],
)
def test_a_scan_is_planned_however_it_is_written(end):
    found = plan(step := gradient_of(end), "4.5MiB")
    assert any(loop.blocks for loop in found.loops)
    assert all("test_scans.py" in loop.source for loop in found.loops)
    assert_same_gradient(found, step)


@pytest.mark.wide
def test_nt_jit_counts_the_steps_of_solves_in_a_recomputed_scan():
    step = nt.jit(gradient_of(with_solves), budget="4.5MiB", steps=1, progress=False)
    results = [jax.block_until_ready(step(WEIGHTS, STARTS)) for _ in range(3)]
    assert step.plan.loops[0].blocks and step.plan.solver_steps == 3
    assert relative_error(results[-1], jax.jit(step.__wrapped__)(WEIGHTS, STARTS)) < 1e-5


def test_scans_are_as_written_after_a_plan_and_without_a_gradient():
    step = jax.jit(gradient_of(rollout))
    assert plan(step, "4.5MiB").loops[0].blocks
    assert not has_any(step.trace(WEIGHTS, STARTS).jaxpr, "remat2")
    forward = plan(rollout, "4.5MiB")
    assert forward.loops == () and forward.compilations == 1


def test_a_scan_with_effects_is_left_alone_and_says_so():
    calls = []

    def noisy(weights, y):
        def step(y, number):
            jax.debug.callback(lambda number, _: calls.append(int(number)), number, y)
            return advance(weights, y), None

        return scan(step, y, jnp.arange(100))[0]

    with pytest.raises(nt.BudgetError, match="would repeat its effects"):
        plan(gradient_of(noisy), "4.5MiB")
    found = plan(gradient_of(noisy), "1GiB", steps=None)
    jax.block_until_ready(found.step(WEIGHTS, STARTS))
    jax.effects_barrier()
    assert sorted(calls) == list(range(100)) and found.loops[0].has_effects


def test_a_scan_that_reads_a_ref_is_not_recomputed_after_the_ref_has_changed():
    def loss(rate):
        scale = jax.new_ref(jnp.float32(2))
        end = scan(lambda y, _: (jnp.sin(rate * y * scale[...]), None), 1.0, length=4)[0]
        scale[...] = jnp.float32(5)
        return end

    nested = with_scans(jax.grad(loss), NestScans(((4, (2,)),)))
    assert jax.jit(nested)(0.3) == pytest.approx(jax.jit(jax.grad(loss))(0.3))


def test_a_refusal_names_a_budget_that_works():
    with pytest.raises(nt.BudgetError, match=r"scan of 400 steps at .* is recomputed") as refusal:
        plan(step := gradient_of(rollout), "1MiB")
    assert refusal.value.minimum_bytes < 4.5 * MIB
    assert_same_gradient(plan(step, refusal.value.minimum_bytes), step)


@has_targets
@pytest.mark.wide
def test_a_scan_is_planned_for_an_absent_gpu():
    found = plan(gradient_of(rollout), "10MiB", target="h100")
    assert found.loops[0].blocks and found.predicted_bytes < 2 * MIB


@pytest.mark.wide
def test_the_largest_batch_counts_on_recomputed_scans():
    samples = nt.largest_batch(step := gradient_of(rollout), WEIGHTS, STARTS, budget="8MiB")
    found = nt.plan(step, WEIGHTS, jnp.ones((samples, 32)), budget="8MiB", steps=1, progress=False)
    assert samples > 500 and found.loops[0].blocks


@pytest.mark.wide
def test_with_room_to_spare_recomputation_is_timed_against_the_scan_as_written():
    found = plan(step := gradient_of(rollout), "1GiB", steps=None)
    assert found.compilations == 2 and "scans of 400 in blocks of" in str(found)
    assert plan(step, "1GiB", steps=None).compilations == 1


@pytest.mark.wide
def test_training_with_a_scan_in_the_loss_does_not_depend_on_the_budget(tmp_path):
    def loss(weights, starts):
        return jnp.mean(rollout(weights, starts) ** 2)

    def fit(budget):
        problem = WEIGHTS, loss, optax.sgd(0.1), lambda _: np.asarray(STARTS)
        return nt.fit(*problem, steps=3, budget=budget, run_dir=tmp_path / budget)

    tight, ample = fit("5MiB"), fit("1GiB")
    assert tight.plan.loops[0].blocks and tight.plan.predicted_bytes < 2 * MIB
    assert relative_error(tight.model - WEIGHTS, ample.model - WEIGHTS) < 1e-4


def test_a_resumed_run_keeps_the_blocks_that_it_had():
    stored = {"strategy": "none", "scans": [[400, [8]]]}
    automatic = AllowedStrategies.of("auto")
    assert automatic.restore(stored).scans == ((400, (8,)),)
    assert not automatic.narrowed(stored).is_timed
