"""Gradients and logs in the corners where diffrax's own, or a simpler method's, are wrong."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import flat, relative_error, train

import node_train as nt
from node_train.adjoints import ReplayAdjoint
from node_train.adjoints.checkpoint import DirectAdjoint

REPLAY = ReplayAdjoint("stages", 4, 2, 8)
EULER = {"dt": 0.25, "solver": diffrax.Euler(), "throw": False}

clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, bar: (jnp.clip(bar, -0.01, 0.01),))


def plan(step, *args, **options):
    return nt.plan(step, *args, steps=1, progress=False, **options)


def test_a_custom_vjp_on_a_weight_sees_each_samples_own_cotangent():
    def step(field):
        def loss(rate, *, adjoint):
            own = lambda t, y, _: field(rate, y)  # noqa: E731
            return nt.solve(
                own, jnp.ones(8), [0, 1], batched=True, adjoint=adjoint, **EULER
            ).ys.sum()

        return jax.grad(loss)

    on_weight = step(jax.jit(lambda rate, y: clipped(rate) * y))
    found = plan(on_weight, jnp.array(0.5))
    # Each of 8 samples clips it in each of 4 steps.
    assert found.step(jnp.array(0.5)) == pytest.approx(0.32) and "custom_vjp" in str(found)
    with pytest.raises(ValueError, match="custom_vjp that acts on the weights"):
        jax.eval_shape(lambda: on_weight(0.5, adjoint=REPLAY))
    on_state = step(jax.jit(lambda rate, y: clipped(rate * y)))
    assert jax.eval_shape(lambda: on_state(0.5, adjoint=REPLAY)).shape == ()


@pytest.mark.wide
def test_a_part_of_the_state_that_a_batch_shares_counts_once():
    def loss(rate):
        def one(x):
            field = lambda t, y, _: (-y[0], rate * y[1])  # noqa: E731
            return nt.solve(field, (x, 1.0), [0, 1], **EULER).ys[1][-1]

        return jax.vmap(one)(jnp.ones(5)).sum()

    assert jax.jit(jax.grad(loss))(0.5) == pytest.approx(5 * 1.125**3)


@pytest.mark.wide_cases("checkpoint")
@pytest.mark.parametrize(
    ("adjoint", "moves"),
    [
        (None, "jumps"),
        (REPLAY, "start"),
        pytest.param(DirectAdjoint(), "jumps", marks=pytest.mark.release),
    ],
    ids=["checkpoint", "replay", "direct"],
)
def test_steps_that_end_within_rounding_of_a_jump_have_the_right_derivative(adjoint, moves):
    rates, start, jumps = jnp.array([-4.0, -7, 6, -2]), jnp.zeros(()), jnp.array([0.2, 0.3, 0.4])

    def solved(start, jumps, dt):
        options = {"solver": diffrax.Bosh3(), "max_steps": 128, "adjoint": adjoint, "dt": dt}
        options["stepsize_controller"] = diffrax.PIDController(1e-4, 1e-7, jump_ts=jumps)
        field = lambda t, y, _: rates[jnp.sum(t >= jumps)] * y  # noqa: E731
        return nt.solve(field, 1.0, jnp.stack([start, 1.0]), **options).ys[-1]

    def exact(start, jumps):
        return jnp.exp(jnp.diff(jumps, prepend=start, append=1.0) @ rates)

    position = ("start", "jumps").index(moves)
    gradient = jax.jit(jax.grad(solved, position))
    # The first steps from `near` end within a few roundings of the first jump.
    near = jnp.float32(0.19)
    for dt in (0.5, *(0.2 - near - np.arange(6) * np.spacing(np.float32(0.2)))):
        at = start if dt == 0.5 else near
        expected = jax.grad(exact, position)(at, jumps)
        assert relative_error(gradient(at, jumps, jnp.float32(dt)), expected) < 0.01


@pytest.mark.wide_cases("checkpoint")
@pytest.mark.parametrize("adjoint", [None, REPLAY], ids=["checkpoint", "replay"])
def test_padding_at_which_the_field_has_no_derivative_does_no_harm(adjoint):
    def loss(rate):
        ts, y0 = np.array([[0, 0.0], [0, 1.0]]), jnp.array([0.0, 4.0])
        options = {"dt": 0.25, "solver": diffrax.Heun(), "batched": True, "adjoint": adjoint}
        return nt.solve(lambda t, y, _: -jnp.sqrt(rate * y), y0, ts, **options).ys[:, -1].sum()

    # y(1) = (2 - sqrt(rate) / 2)**2.
    assert jax.jit(jax.grad(loss))(1.0) == pytest.approx(-0.75, rel=1e-2)


@pytest.mark.wide
def test_a_wrapped_solver_is_planned():
    def step(rate, *, adjoint):
        options = {"solver": diffrax.HalfSolver(diffrax.Heun()), "adjoint": adjoint, "dt": 0.1}
        return jax.grad(lambda a: nt.solve(lambda t, y, _: a * y, 1.0, [0, 1], **options).ys[-1])(
            rate
        )

    assert plan(step, jnp.array(0.5)).step(jnp.array(0.5)) == pytest.approx(np.exp(0.5), rel=1e-3)


@pytest.mark.wide
def test_second_derivatives_inside_the_loss_are_trained():
    def loss(rate, batch, *, adjoint):
        def end(y0):
            solution = nt.solve(lambda t, y, _: rate * y, y0, [0, 1], adjoint=adjoint, **EULER)
            return jnp.sum(solution.ys[-1] ** 2), solution

        hessians, solution = jax.vmap(jax.hessian(end, has_aux=True))(batch)
        return jnp.trace(hessians, axis1=1, axis2=2), solution

    keys = {"loss": loss, "optimizer": optax.sgd(1.0), "strategy": "auto"}
    result = train(steps=1, model=jnp.array(0.5), batches=[np.ones((3, 2))], **keys)
    # The trace is 4 (1 + rate / 4)**8.
    assert 0.5 - result.model == pytest.approx(8 * 1.125**7, rel=1e-5)


def rate_loss(rate, y0, *, adjoint):
    solution = nt.solve(
        lambda t, y, _: rate * y, y0, [0, 1], batched=True, adjoint=adjoint, **EULER
    )
    value = jnp.mean((solution.ys[:, -1] - y0 / 2) ** 2)
    return nt.Output(value, solution, metrics={"above one": y0.mean() - 1})


def train_rate(steps, batches, **keys):
    rows = []
    keys |= {"model": jnp.zeros(()), "loss": rate_loss, "on_step": lambda row, _: rows.append(row)}
    return train(steps=steps, batches=batches, **keys), rows


def test_a_loader_may_fill_one_buffer_again():
    def loader():
        # JAX does not copy an array that starts on a multiple of 64 bytes.
        space = np.zeros(64, np.float32)
        buffer = space[-space.ctypes.data % 64 // 4 :][:4]
        for number in range(8):
            buffer[:] = 1 + number
            yield buffer

    assert [row["metrics"]["above one"] for row in train_rate(8, loader())[1]] == list(range(8))


def test_a_gradient_that_would_overflow_the_optimisers_state_is_skipped():
    result, rows = train_rate(4, lambda step: np.full(4, 1e12 if step == 2 else 1.0))
    assert [row["skipped"] for row in rows] == [False, True, False, False]
    assert np.isfinite(flat(result.optimizer_state)).all()
    assert result.model == pytest.approx(-3 * 0.02, rel=0.02)


def test_float64_as_a_context_reaches_the_batches():
    with jax.enable_x64():
        result, rows = train_rate(3, [np.full(4, 1 + 1e-10)])
    assert result.model.dtype == np.float64
    assert [row["metrics"]["above one"] for row in rows] == pytest.approx([1e-10] * 3, rel=1e-4)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("strategy", "first_step"),
    [("stages", {"dt0": 3.0}), (nt.adjoints.SplitAdjoint(REPLAY, 3), {"dt": 0.5})],
    ids=["rejections", "parts"],
)
def test_the_logged_evaluations_are_those_that_a_counter_sees(strategy, first_step):
    calls, rows = [], []

    @jax.custom_jvp
    def tanh(y):
        like, host = jax.ShapeDtypeStruct(y.shape, y.dtype), lambda y: calls.append(1) or np.tanh(y)
        return jax.pure_callback(host, like, y, vmap_method="expand_dims")

    tanh.defjvps(lambda dy, out, y: (1 - out**2) * dy)

    def loss(matrix, y0, *, adjoint):
        options = {"batched": True, "adjoint": adjoint, "throw": False, "solver": diffrax.Bosh3()}
        solution = nt.solve(lambda t, y, _: tanh(matrix @ y), y0, [0, 3], **options | first_step)
        return jnp.mean(solution.ys**2), solution

    matrix, y0 = jnp.array([[-0.1, 1], [-1, -0.1]]), np.float32([[1, 0], [0, 1], [-1, 0], [0, -2]])
    keys = {"model": matrix, "loss": loss, "optimizer": optax.sgd(0.0), "strategy": strategy}
    found = train(steps=1, batches=[y0], on_step=lambda row, _: rows.append(row), **keys).plan
    calls.clear()
    gradient = jax.jit(jax.value_and_grad(lambda m: loss(m, y0, adjoint=found.adjoint)[0]))
    jax.block_until_ready(gradient(matrix))
    assert rows[0]["field_evaluations_derived"] == len(calls)
    assert (rows[0]["rejected_steps_mean"] > 0) == ("dt0" in first_step)
