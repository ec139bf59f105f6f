"""Controls, events, saved steps and times under the fast strategies: closed forms and sizes."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from helpers import KEY, relative_error

import node_train as nt
from node_train.adjoints import ReplayAdjoint
from node_train.adjoints.call import UnsupportedError
from node_train.adjoints.replay import forward as replay
from node_train.adjoints.trees import size_bytes
from node_train.planning.program import Program
from node_train.planning.tracing import TracedStep
from node_train.strategies.allowed import AllowedStrategies

TIGHT, WHOLE = ReplayAdjoint("stages", 3, 2, 9), ReplayAdjoint("activations", 32, 1, 32)
STOCK = diffrax.RecursiveCheckpointAdjoint(32)
EULER = {"solver": diffrax.Euler(), "t0": 0.0, "t1": 1.0, "dt0": 0.125, "max_steps": 32}
DECAY = diffrax.ODETerm(lambda t, y, rate: -rate * y)


def noisy(key=KEY):
    motion = diffrax.VirtualBrownianTree(0.0, 1.0, 1e-2, (), key)
    return diffrax.MultiTerm(DECAY, diffrax.ControlTerm(lambda t, y, rate: rate * y, motion))


@pytest.mark.parametrize("keep", ["stages", "activations"])
def test_a_stored_step_evaluates_its_control_once(keep):
    calls = []

    def increment(t0, t1):
        return jax.pure_callback(lambda x: calls.append(1) or x, t0, t1**2 - t0**2)

    def end(rate):
        term = diffrax.ControlTerm(DECAY.vector_field, increment)
        adjoint = ReplayAdjoint(keep, 32, 1, 32)
        return diffrax.diffeqsolve(term, y0=1.0, args=rate, adjoint=adjoint, **EULER).ys[0]

    slope = jax.jit(jax.grad(end))(0.5).block_until_ready()
    increments = np.diff(np.linspace(0, 1, 9) ** 2)
    factors = 1 - 0.5 * increments
    assert slope == pytest.approx(-factors.prod() * (increments / factors).sum(), rel=1e-5)
    assert len(calls) == 8


def test_save_times_have_a_gradient_although_a_brownian_path_has_none():
    def total(ts, adjoint):
        options = EULER | {"saveat": diffrax.SaveAt(ts=ts), "adjoint": adjoint}
        return diffrax.diffeqsolve(noisy(), y0=1.0, args=0.5, **options).ys.sum()

    found, expected = (
        jax.jit(jax.grad(functools.partial(total, adjoint=a)))(jnp.array([0.2, 0.7]))
        for a in (TIGHT, STOCK)
    )
    assert relative_error(found, expected) < 1e-5


def test_save_times_that_a_batch_shares_are_counted_once_for_each_sample():
    def total(ts, y0):
        options = EULER | {"saveat": diffrax.SaveAt(ts=ts), "adjoint": TIGHT, "args": 1.0}
        found = jax.vmap(lambda y0: diffrax.diffeqsolve(DECAY, y0=y0, **options))(y0)
        return found.ts.sum() + found.ys.sum()

    # Within Euler's step n, the slope is -y0 * (7 / 8)**n.
    slopes = jax.jit(jax.grad(total))(jnp.array([0.1, 0.3]), jnp.array([1.0, 2, 4]))
    np.testing.assert_allclose(slopes, 3 - 7 * 0.875 ** np.array([0, 2]), rtol=1e-5)


def test_a_solve_that_starts_where_another_ended_does_not_differentiate_its_times():
    def end(rate):
        options = EULER | {"args": rate, "adjoint": TIGHT}
        first = diffrax.diffeqsolve(DECAY, y0=1.0, **options | {"t1": 0.5})
        return diffrax.diffeqsolve(noisy(), y0=first.ys[0], **options | {"t0": first.ts[0]}).ys[0]

    # A Brownian tree raises an error if its times are differentiated.
    assert jax.eval_shape(jax.grad(end), 0.5).shape == ()


def test_a_field_with_no_derivative_in_time_at_t0_leaves_that_of_t1_finite():
    def end(t1):
        term = diffrax.ODETerm(lambda t, y, _: jnp.sqrt(t))
        return diffrax.diffeqsolve(term, y0=0.0, adjoint=TIGHT, **EULER | {"t1": t1}).ys[0]

    run = jax.jit(jax.value_and_grad(end))
    assert run(0.95)[1] == pytest.approx(float(run(0.96)[0] - run(0.94)[0]) / 0.02, rel=1e-3)


def test_a_second_bounce_has_its_exact_time_and_gradient(float64):
    """The second solve starts at the first one's event, and neither has an end of its own."""
    ground = diffrax.Event(lambda t, y, *_, **__: y[0], optimistix.Newton(1e-12, 1e-12), False)
    fall = diffrax.ODETerm(lambda t, y, gravity: jnp.stack([y[1], -gravity]))

    def second_landing(gravity, height):
        t, y = 0.0, jnp.stack([height, 0.0])
        for _ in range(2):
            options = {"event": ground, "max_steps": 32, "adjoint": WHOLE}
            found = diffrax.diffeqsolve(
                fall, diffrax.Bosh3(), t, jnp.inf, 0.1, y, gravity, **options
            )
            t, y = found.ts[0], jnp.stack([0.0, -0.5 * found.ys[0, 1]])
        return t

    heights = jnp.array([2.0, 5.0])
    times, slopes = jax.jit(jax.vmap(jax.value_and_grad(second_landing), (None, 0)))(9.0, heights)
    np.testing.assert_allclose(times, 2 * np.sqrt(2 * heights / 9), rtol=1e-9)
    np.testing.assert_allclose(slopes, -times / 18, rtol=1e-8)


class Doubled(diffrax.ODETerm):
    def contr(self, t0, t1, **kwargs):
        return 2 * (t1 - t0)


def test_a_term_of_ones_own_is_replayed():
    def end(rate):
        term = Doubled(DECAY.vector_field)
        return diffrax.diffeqsolve(term, y0=1.0, args=rate, adjoint=TIGHT, **EULER).ys[0]

    assert jax.jit(jax.grad(end))(0.5) == pytest.approx(-2 * 0.875**7, rel=1e-5)


def test_the_backward_pass_repeats_no_newton_iteration():
    calls = []

    def counted(x):
        return jax.pure_callback(lambda x: calls.append(1) or x, x, x)

    def end(rate):
        finder = diffrax.VeryChord(1e-5, 1e-5, norm=lambda x: counted(optimistix.max_norm(x)))
        options = EULER | {"solver": diffrax.Kvaerno3(root_finder=finder), "args": rate}
        adjoint = ReplayAdjoint("stages", 32, 1, 32)
        return diffrax.diffeqsolve(DECAY, y0=1.0, adjoint=adjoint, **options).ys[0]

    jax.jit(end)(0.5).block_until_ready()
    forward = len(calls)
    assert jax.jit(jax.grad(end))(0.5) == pytest.approx(-np.exp(-0.5), rel=1e-3)
    assert len(calls) == 2 * forward > 0


@pytest.mark.wide
def test_an_implicit_trial_that_is_nan_stays_out_of_a_batchs_gradient():
    def total(rate, levels):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * jnp.sqrt(y))
        options = {"stepsize_controller": diffrax.PIDController(1e-4, 1e-6), "adjoint": TIGHT}

        def solve(y0):
            return diffrax.diffeqsolve(term, diffrax.Kvaerno3(), 0, 1, 1.0, y0, rate, **options)

        found = jax.vmap(solve)(levels)
        return found.ys.sum(), found.stats["num_rejected_steps"]

    levels = np.array([0.26, 400.0], np.float32)
    slope, rejected = jax.jit(jax.grad(total, has_aux=True))(1.0, levels)
    assert rejected[0] > rejected[1]
    assert slope == pytest.approx(-(np.sqrt(levels) - 0.5).sum(), rel=1e-3)


@pytest.mark.parametrize("long_samples", [4, 64])
def test_a_plan_narrows_an_uneven_batch_and_leaves_an_even_one(long_samples):
    def step(rate, lengths):
        def end(rate, t1):
            options = EULER | {"t1": t1, "max_steps": 128, "args": rate}
            return diffrax.diffeqsolve(DECAY, y0=jnp.ones(256), **options).ys.mean()

        return jax.grad(lambda rate: jax.vmap(end, (None, 0))(rate, lengths).sum())(rate)

    rate, lengths = jnp.array(0.1), jnp.where(jnp.arange(64) < long_samples, 10.0, 0.5)
    plan = nt.plan(step, rate, lengths, strategy="stages", progress=False)
    assert ("narrows to 1/16" in str(plan)) == bool(plan.adjoint.phases) == (long_samples == 4)
    # A later batch may be quite another.
    for lengths in (lengths[::-1], jnp.full(64, 12.0)):  # noqa: B020
        exact = -(lengths * (1 - 0.1 / 8) ** (8 * lengths - 1)).sum()
        assert plan.step(rate, lengths) == pytest.approx(float(exact), rel=1e-4)


REFUSED = {
    "jump_ts with Kvaerno3": {
        "solver": diffrax.Kvaerno3(),
        "stepsize_controller": diffrax.PIDController(1e-3, 1e-3, jump_ts=[0.5]),
    },
    "steps and ts": {"saveat": diffrax.SaveAt(steps=True, ts=[0.5])},
    "floating-point": {"terms": diffrax.ControlTerm(DECAY.vector_field, lambda t0, t1: 1)},
    "UnsafeBrownianPath": {
        "terms": diffrax.ControlTerm(DECAY.vector_field, diffrax.UnsafeBrownianPath((), KEY))
    },
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_replay_cannot_do_is_refused_by_name(reason):
    options = EULER | {"terms": DECAY, "y0": 1.0, "args": 0.5, "adjoint": TIGHT} | REFUSED[reason]
    with pytest.raises(UnsupportedError, match=reason):
        jax.eval_shape(lambda: diffrax.diffeqsolve(**options).ys)


SIZED = {
    "sde": lambda rate: {"terms": noisy()},
    "event": lambda rate: {"event": diffrax.Event(lambda t, y, *_, **__: y.sum() < 2)},
    "steps": lambda rate: {"saveat": diffrax.SaveAt(steps=True, fn=lambda t, y, _: y.sum())},
    "times": lambda rate: {"t0": rate, "t1": 2 * rate},
}


@pytest.mark.parametrize("feature", SIZED)
def test_the_planner_expects_the_bytes_that_the_forward_pass_leaves(feature, monkeypatch):
    left, forward = [], replay.forward

    def watched(*args):
        end, memory = forward(*args)
        left.append(memory)
        return end, memory

    def step(rate, y0, *, adjoint):
        def end(rate, y0):
            options = EULER | {"terms": DECAY, "solver": diffrax.Heun()} | SIZED[feature](rate)
            return diffrax.diffeqsolve(y0=y0, args=rate, adjoint=adjoint, **options).ys.sum()

        return jax.grad(lambda rate: jax.vmap(end, (None, 0))(rate, y0).sum())(rate)

    monkeypatch.setattr(replay, "forward", watched)
    program = Program(step, (jnp.array(0.5), jnp.ones((5, 3))))
    traced = TracedStep.of(program, AllowedStrategies.of("stages"))
    (strategy,), memory = traced.group, left[-1]
    stored = (memory.window, memory.stack.states)
    assert strategy.store_bytes(traced.solves) == size_bytes(stored)
    assert strategy.tape_bytes(traced.solves) == pytest.approx(size_bytes(memory.tape), rel=0.1)


def test_a_plan_for_an_event_on_fixed_steps_has_room_for_a_later_event():
    def step(rate, *, adjoint):
        event = diffrax.Event(lambda t, y, *_, **__: y[0] < 0.5)
        options = EULER | {"t1": 99.0, "max_steps": 4096, "event": event, "adjoint": adjoint}

        def end(rate):
            return diffrax.diffeqsolve(DECAY, y0=jnp.ones(2**14), args=rate, **options).ys.mean()

        return jax.grad(end)(rate)

    plan = nt.plan(step, jnp.array(0.5), strategy="stages", progress=False)
    assert plan.solver_steps == 11 < plan.adjoint.window
    # Twice the rate stops after 6 steps of 1 - rate / 8, and half of it after 22.
    for rate, steps in ((1.0, 6), (0.25, 22)):
        exact = -steps / 8 * (1 - rate / 8) ** (steps - 1)
        assert plan.step(jnp.array(rate)) == pytest.approx(exact, rel=1e-3)
