""" "auto" falls back for a named reason, and hides no other error."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt

RATE, X = jnp.array(0.5), jnp.array(1.0)
EULER = {"dt": 0.25, "solver": diffrax.Euler()}


def plan(step, *args, **options):
    return nt.plan(step, *(args or (RATE, X)), steps=1, progress=False, **options)


def penalty(derivative):
    def step(rate, x, *, adjoint):
        def loss(rate):
            def end(x):
                return nt.solve(lambda t, y, _: -rate * y, x, [0, 1], adjoint=adjoint, **EULER).ys[
                    -1
                ]

            return derivative(end)(x) ** 2

        return jax.grad(loss)(rate)

    return step


@pytest.mark.wide
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd], ids=["reverse", "forward"])
def test_a_loss_that_differentiates_the_solution_is_planned(derivative):
    found = plan(penalty(derivative), budget="8MiB")
    assert found.strategy in ("stages", "activations") and "higher derivatives" in str(found)
    # Four Euler steps give du/dx = (1 - rate / 4)**4.
    assert found.step(RATE, X) == pytest.approx(-2 * 0.875**7, rel=1e-5)
    with pytest.raises(ValueError, match=r'differentiates the solution.*strategy="auto"'):
        plan(penalty(derivative), strategy="checkpoint")


@pytest.mark.wide
def test_the_direct_adjoint_is_kept_to_the_budget():
    with pytest.raises(nt.BudgetError):
        plan(penalty(jax.grad), budget="3MiB", strategy="DirectAdjoint")


def test_forward_mode_alone_is_planned():
    def step(rate, x, *, adjoint):
        def end(rate):
            return nt.solve(lambda t, y, _: -rate * y, x, [0, 1], adjoint=adjoint, **EULER).ys[-1]

        return jax.jvp(end, (rate,), (jnp.ones_like(rate),))[1]

    assert plan(step).step(RATE, X) == pytest.approx(-(0.875**3), rel=1e-5)


@pytest.mark.wide
def test_a_field_that_reads_data_through_a_callback_gets_checkpoints():
    def step(rate, level, *, adjoint):
        def loss(rate):
            def field(t, y, _):
                return rate * jax.pure_callback(np.sqrt, level, level)

            return nt.solve(field, 0.0, [0, 1], adjoint=adjoint, **EULER).ys[-1]

        return jax.grad(loss)(rate)

    found = plan(step, RATE, jnp.array(4.0))
    assert "no derivative" in str(found) and found.step(RATE, jnp.array(9.0)) == pytest.approx(3)


@pytest.mark.wide
def test_a_field_with_a_mean_over_the_batch_gets_the_direct_adjoint():
    def step(rate, x, *, adjoint):
        def loss(rate):
            def one(x):
                def field(t, y, _):
                    return rate * jax.lax.pmean(y, "batch")

                return nt.solve(field, x, [0, 1], adjoint=adjoint, **EULER).ys[-1]

            return jax.vmap(one, axis_name="batch")(x).mean()

        return jax.grad(loss)(rate)

    x = jnp.array([0.0, 2.0])
    assert plan(step, RATE, x).step(RATE, x) == pytest.approx(1.125**3, rel=1e-5)


def test_a_fault_in_a_strategy_is_not_taken_for_a_missing_feature(monkeypatch):
    monkeypatch.setattr(nt.adjoints.ReplayAdjoint, "loop", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        plan(penalty(lambda fn: fn))


def test_the_users_own_loop_is_not_blamed_on_the_adjoint():
    def looping(fn):
        return lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, fn(x))

    with pytest.raises(ValueError, match=r"^Reverse-mode differentiation does not work"):
        plan(penalty(looping), strategy="stages")


@pytest.mark.wide
def test_short_solves_fit_wherever_stock_diffrax_does_at_any_max_steps():
    def step(rate, x, *, adjoint):
        def loss(rate):
            def gap(y, _):
                options = {"max_steps": 10**6, "solver": diffrax.Heun(), "adjoint": adjoint}
                return nt.solve(lambda t, y, _: -rate * y, y, [0, 0.05], **options).ys[-1], None

            return jax.lax.scan(gap, x, length=20)[0]

        return jax.grad(loss)(rate)

    # A tape with room for max_steps would take 3.8 MiB for each solve, and the margin is 3.
    found = plan(step, budget="3.25MiB")
    assert found.step(RATE, X) == pytest.approx(-np.exp(-0.5), rel=1e-3)
    with pytest.raises(nt.BudgetError, match=r"tape of step times takes.*Lower max_steps"):
        plan(step, budget="3.25MiB", strategy="checkpoint")


def gradient_in_end_time():
    """Each of three samples adds t1 and y0 + t1, so it is 6."""

    def step(t1, y0, *, adjoint):
        def one(t1, y0):
            term = diffrax.ODETerm(lambda t, y, _: jnp.ones_like(y))
            solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, t1, 0.3, y0, adjoint=adjoint)
            return solution.ts[0] + solution.ys[0]

        def loss(t1):
            return jax.vmap(one, (None, 0))(t1, y0).sum()

        return jax.grad(loss)(t1)

    return step, X, jnp.ones(3)


@pytest.mark.wide_cases("checkpoint", "strategy2")
@pytest.mark.parametrize("strategy", ["checkpoint", "auto", diffrax.DirectAdjoint()])
def test_a_gradient_in_times_that_a_batch_shares_is_right(strategy):
    step, *args = gradient_in_end_time()
    assert plan(step, *args, strategy=strategy).step(*args) == pytest.approx(6)


def test_stock_diffrax_is_refused_where_it_would_multiply_that_gradient():
    with pytest.raises(ValueError, match=r'that a vmap shares\. Use strategy="checkpoint"'):
        plan(*gradient_in_end_time(), strategy="diffrax")
