import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt

WIDE = np.ones((4, 2**14), np.float32)


def decay(t, y, rate):
    return -rate * y


@pytest.mark.parametrize(("ts", "dt"), [([0, 1, 2], None), ([2.0, 1.5, 0.0], 0.1)])
def test_solutions_match_the_closed_form(ts, dt):
    solution = nt.solve(decay, 3, ts, args=0.5, dt=dt)
    np.testing.assert_allclose(solution.ys, 3 * np.exp(-0.5 * (np.array(ts) - ts[0])), rtol=1e-3)


@pytest.mark.wide
def test_each_sample_may_have_its_own_times():
    ts = np.array([[0, 1.0], [1, 3.0]])
    solution = nt.solve(decay, jnp.ones(2), ts, args=1.0, batched=True)
    np.testing.assert_allclose(solution.ys[:, 1], np.exp([-1, -2]), rtol=1e-3)


def budgeted(rate, budget):
    options = {"dt": 0.02, "solver": diffrax.Heun(), "batched": True, "budget": budget}
    solution = nt.solve(decay, WIDE, [0, 1], args=rate, **options)
    return solution.ys[:, -1].mean(), solution.stats["checkpoints"]


def test_a_budget_bounds_the_compiled_gradient_of_a_batch():
    compiled = jax.jit(jax.grad(lambda a: budgeted(a, "16MiB"), has_aux=True)).lower(0.5).compile()
    slope, count = compiled(0.5)
    assert slope == pytest.approx(-np.exp(-0.5), rel=1e-3)
    assert 2 < count < 50
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 2**20


@pytest.mark.wide
def test_a_forward_solve_needs_no_room_for_a_gradient():
    with pytest.raises(nt.BudgetError) as refused:
        jax.grad(lambda a: budgeted(a, 1)[0])(0.5)
    too_small = refused.value.minimum_bytes - 1
    assert jax.jit(lambda a: budgeted(a, too_small))(0.5)[0] == pytest.approx(
        np.exp(-0.5), rel=1e-3
    )
    with pytest.raises(nt.BudgetError):
        jax.grad(lambda a: budgeted(a, too_small)[0])(0.5)


@pytest.mark.wide
def test_a_budget_gets_replay_with_its_gradients_in_times():
    def end(rate, t1):
        return nt.solve(decay, 1.0, [0, t1], args=rate, budget="64MiB", max_steps=64).ys[-1]

    assert "call_with_batch" in str(jax.make_jaxpr(end)(0.5, 2.0))
    slopes = jax.jit(jax.grad(end, (0, 1)))(0.5, 2.0)
    np.testing.assert_allclose(slopes, np.array([-2, -0.5]) / np.e, rtol=1e-3)


@pytest.mark.wide
def test_a_budget_falls_back_to_checkpoints_for_what_replay_cannot_take():
    def middle(rate):
        options = {"saveat": diffrax.SaveAt(dense=True), "dt": 0.1, "budget": "64MiB"}
        return nt.solve(decay, 1.0, [0, 1], args=rate, **options).evaluate(0.5)

    assert jax.jit(jax.grad(middle))(0.5) == pytest.approx(-0.5 * np.exp(-0.25), rel=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize(("ts", "dt"), [([0, 0.7, 2], None), ([2.0, 1.5, 0.0], 0.1)])
def test_known_times_need_no_call_to_the_host(ts, dt):
    def total(rate, throw):
        return nt.solve(decay, 1.0, ts, args=rate, dt=dt, throw=throw).ys.sum()

    checked, free = (
        jax.jit(jax.value_and_grad(total), static_argnums=1).lower(0.5, throw)
        for throw in (True, False)
    )
    assert "callback" in checked.as_text() and "callback" not in free.as_text()
    assert free.compile()(0.5) == checked.compile()(0.5)


def test_times_out_of_order_are_still_an_error_with_throw_off():
    with pytest.raises(Exception, match="must be increasing or decreasing"):
        nt.solve(decay, 1.0, [0, 1.5, 1, 2], args=1.0, throw=False).ys.block_until_ready()


def end_within_budget(rate, y0):
    options = {"dt": 0.02, "solver": diffrax.Euler(), "budget": "8MiB"}
    return nt.solve(decay, y0, [0, 1], args=rate, **options).ys[-1].mean()


@pytest.mark.wide
def test_a_budget_holds_under_outer_vmaps_and_a_jit_between_them():
    def loss(rate, y0):
        ends = jax.vmap(jax.jit(jax.vmap(end_within_budget, (None, 0))), (None, 0))(rate, y0)
        return ends.mean()

    # Stored whole, these solves would take 28 MiB.
    y0 = jnp.ones((5, 7, 4096))
    compiled = jax.jit(jax.grad(loss)).lower(0.5, y0).compile()
    assert compiled(0.5, y0) == pytest.approx(-(0.99**49), rel=1e-4)
    assert compiled.memory_analysis().temp_size_in_bytes + y0.nbytes < 8 * 2**20


def test_a_vmap_of_gradients_that_would_pass_the_budget_is_refused():
    gradients = jax.vmap(jax.grad(end_within_budget), (None, 0))
    assert jax.eval_shape(gradients, 0.5, jnp.ones((2, 4096))).shape == (2,)
    with pytest.raises(nt.BudgetError, match=r"35 gradients of this solve.*nt\.plan"):
        jax.eval_shape(gradients, 0.5, jnp.ones((35, 4096)))


@pytest.mark.wide
def test_solves_that_differ_only_inside_their_loops_are_planned_apart():
    def count(max_steps):
        def loss(rate):
            options = {"dt": 0.5, "solver": diffrax.Euler(), "max_steps": max_steps}
            solution = nt.solve(decay, 1.0, [0, 1], args=rate, budget="64MiB", **options)
            counts.append(solution.stats["checkpoints"])
            return solution.ys.sum()

        jax.eval_shape(jax.grad(loss), 0.5)

    counts = []
    count(3)
    count(5)
    assert counts == [3, 5]


@pytest.mark.wide
def test_dt_is_only_the_first_step_of_an_adaptive_controller():
    controller = diffrax.PIDController(1e-6, 1e-8)
    solution = nt.solve(decay, 1.0, [0, 1], args=5.0, dt=0.5, stepsize_controller=controller)
    assert solution.ys[-1] == pytest.approx(np.exp(-5), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ts": [1.0]}, "at least two times"),
        ({"dt": -0.1}, "dt must be positive"),
        ({"batched": True}, "batch axis"),
        ({"budget": "1GiB", "adjoint": diffrax.DirectAdjoint()}, "not both"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nt.solve(**{"field": decay, "y0": 1.0, "ts": [0, 1], "args": 1.0} | options)


@pytest.mark.wide
def test_a_forward_call_does_not_settle_the_gradients_count():
    counts = []

    def loss(rate):
        options = {"dt": 0.01, "solver": diffrax.Euler(), "budget": "1GiB"}
        solution = nt.solve(decay, 1.0, [0, 1], args=rate, **options)
        counts.append(solution.stats["checkpoints"])
        return solution.ys.sum()

    loss(jnp.array(0.5))
    jax.grad(loss)(jnp.array(0.5))
    assert counts == [0, 101]
