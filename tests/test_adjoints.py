"""Every automatic strategy gives the gradient of stock diffrax with no recomputation."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from helpers import flat, relative_error

import node_train as nt
from benchmarks import workloads
from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint
from node_train.strategies.allowed import AllowedStrategies

MAX_STEPS = 96
REFERENCE = diffrax.RecursiveCheckpointAdjoint(MAX_STEPS)
SOLVERS = ["Euler", "Heun", "Midpoint", "Ralston", "Bosh3", "Tsit5", "Dopri5", "Dopri8"]
CONTROLLERS = ["constant", "pid", "step_to", "jumps", "pi"]
SAVES = ["t1", "ts", "ts_and_ends", "fn", "subs", "on_steps", "ts"]


def strategy(adjoint):
    return AllowedStrategies.of(adjoint).groups[0][0]


def name(adjoint):
    return strategy(adjoint).name


def field(t, y, args):
    kick = jnp.where(t < 0.7, 1.0, -0.5)
    return {"x": jnp.tanh(args["w"] @ y["x"] + t) * y["s"], "s": kick * args["a"] - y["x"][0] ** 2}


def random_problem(seed):
    """A loss of (y0, args, t1) and its inputs. The seeds step through every option."""
    rng = np.random.default_rng(seed)
    solver = getattr(diffrax, SOLVERS[seed % 8])()
    control = "constant" if seed % 8 == 0 else CONTROLLERS[seed % 5]
    save, mapping, backwards = SAVES[seed % 7], seed % 3, seed % 4 == 3
    t0, end = (1.5, 0.0) if backwards else (0.0, 1.5)
    shares = np.linspace(0, 1, 16) if save == "on_steps" else np.sort(rng.uniform(0, 1, 5))

    def one(y0, args, t1, adjoint):
        ts = t0 + (t1 - t0) * shares
        pid = functools.partial(diffrax.PIDController, 1e-3, 1e-3)
        controller = {
            "constant": diffrax.ConstantStepSize,
            "step_to": lambda: diffrax.StepTo(jnp.linspace(t0, t1, 14)),
            "pid": lambda: pid(dtmax=0.2),
            "pi": lambda: pid(pcoeff=0.3, icoeff=0.4, dtmax=0.3),
            "jumps": lambda: diffrax.ClipStepSizeController(pid(), jump_ts=jnp.array([0.7])),
        }[control]()
        scaled = diffrax.SubSaveAt(ts=ts, fn=lambda t, y, args: jnp.sin(t + y["x"]) * args["a"])
        saveat = {
            "t1": diffrax.SaveAt(t1=True),
            "ts_and_ends": diffrax.SaveAt(t0=True, ts=ts, t1=True),
            "fn": diffrax.SaveAt(subs=scaled),
            "subs": diffrax.SaveAt(subs=[scaled, diffrax.SubSaveAt(ts=ts[1::2], t1=True)]),
        }.get(save, diffrax.SaveAt(ts=ts))
        dt0 = None if control == "step_to" else -0.1 if backwards else 0.1
        options = {"stepsize_controller": controller, "saveat": saveat, "max_steps": MAX_STEPS}
        term = diffrax.ODETerm(field)
        return diffrax.diffeqsolve(
            term, solver, t0, t1, dt0, y0, args, adjoint=adjoint, **options
        ).ys

    def loss(inputs, t1, *, adjoint):
        run = functools.partial(one, adjoint=adjoint)
        # No batch; a batch of states; or a batch of arguments and end times from one state.
        run = [run, jax.vmap(run, (0, None, None)), jax.vmap(run, (None, 0, 0))][mapping]
        return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(run(*inputs, t1)))

    def draw(*shape, batch):
        return jnp.asarray(rng.normal(size=(3, *shape) if mapping == batch else shape))

    y0 = {"x": draw(2, batch=1), "s": draw(batch=1)}
    args = {"w": draw(2, 2, batch=2), "a": draw(batch=2)}
    return loss, (y0, args), end + 0.1 * jnp.abs(draw(batch=2)) * (save != "on_steps")


def value_and_gradient(loss, adjoint, *inputs, argnums=0):
    return jax.jit(jax.value_and_grad(functools.partial(loss, adjoint=adjoint), argnums))(*inputs)


@pytest.mark.wide_cases("1", "2", "3")
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.newest] * (n > 3)) for n in range(len(SOLVERS))]
)
def test_strategies_match_the_reference_on_random_problems(seed, float64):
    loss, inputs, t1 = random_problem(seed)
    expected = value_and_gradient(loss, REFERENCE, inputs, t1)
    rng = np.random.default_rng(seed)
    window, count, guess = rng.integers(1, [5, 4, 30]).tolist()
    tight, ample = ("stages", "activations")[:: 1 if seed % 2 else -1]
    for adjoint in (
        CheckpointAdjoint(count),
        ReplayAdjoint(tight, window, count, guess),
        ReplayAdjoint(ample, MAX_STEPS, 1, MAX_STEPS),
    ):
        assert relative_error(value_and_gradient(loss, adjoint, inputs, t1), expected) < 1e-9


@pytest.mark.newest
def test_gradients_in_a_list_of_step_times_fall_back_to_checkpoints_and_match(float64):
    loss, inputs, t1 = random_problem(2)

    def step(inputs, t1, *, adjoint):
        return jax.grad(loss, (0, 1))(inputs, t1, adjoint=adjoint)

    plan = nt.plan(step, inputs, t1, steps=1, progress=False)
    assert "step size controller's settings" in str(plan)
    expected = value_and_gradient(loss, REFERENCE, inputs, t1, argnums=(0, 1))[1]
    assert plan.checkpoints >= plan.solver_steps
    found = value_and_gradient(loss, CheckpointAdjoint(2), inputs, t1, argnums=(0, 1))[1]
    assert relative_error(found, expected) < 1e-9


TIGHT = [
    CheckpointAdjoint(3),
    ReplayAdjoint("stages", 2, 2, 9),
    ReplayAdjoint("activations", 4, 1, 4),
]


@pytest.mark.wide_cases("checkpoint", "activations")
@pytest.mark.parametrize("adjoint", TIGHT, ids=name)
def test_gradients_match_finite_differences(adjoint, float64):
    loss, inputs, t1 = random_problem(5)
    evaluate = jax.jit(jax.value_and_grad(functools.partial(loss, adjoint=adjoint)))
    way = jax.tree.map(jnp.cos, inputs)
    up, down = (
        evaluate(jax.tree.map(lambda x, d, h=h: x + h * d, inputs, way), t1)[0]
        for h in (1e-6, -1e-6)
    )
    assert flat(evaluate(inputs, t1)[1]) @ flat(way) == pytest.approx(
        float(up - down) / 2e-6, rel=1e-6
    )


@pytest.mark.wide
def test_save_times_on_step_times_give_one_gradient_at_every_count():
    # Stock diffrax is off by up to 3% here.
    tiny = workloads.tiny()

    def gradient(adjoint):
        # The fault lies in how optimised code rounds, and conftest turns optimisation off.
        options = {"xla_backend_optimization_level": 3}
        run = functools.partial(tiny.gradient, tiny.model, adjoint=adjoint)
        return jax.jit(run, compiler_options=options)(tiny.y0)

    expected = gradient(diffrax.RecursiveCheckpointAdjoint(1024))
    for adjoint in (CheckpointAdjoint(), CheckpointAdjoint(4), ReplayAdjoint("stages", 7, 5, 1000)):
        assert relative_error(gradient(adjoint), expected) < 1e-5


@pytest.mark.wide
def test_recomputation_cannot_change_which_steps_were_accepted(float64):
    """The norm stands in for rounding that tips a decision: it turns hostile after one solve."""
    calls, honest_calls = [], np.inf

    def factor(_):
        calls.append(1)
        return np.float64(1 if len(calls) <= honest_calls else 1e3)

    def norm(error):
        size = jnp.abs(jax.lax.stop_gradient(error)).max()
        return size * jax.pure_callback(factor, jax.ShapeDtypeStruct((), float), size)

    def loss(rate, *, adjoint):
        controller = diffrax.PIDController(1e-3, 1e-3, norm=norm)
        options = {"stepsize_controller": controller, "max_steps": MAX_STEPS, "dt0": 0.1}
        solution = nt.solve(
            lambda t, y, a: jnp.sin(a * y + t), 1.0, [0, 9], args=rate, adjoint=adjoint, **options
        )
        return solution.ys[-1]

    jax.block_until_ready(jax.jit(functools.partial(loss, adjoint=REFERENCE))(2.0))
    forward_calls = len(calls)
    expected = jax.block_until_ready(value_and_gradient(loss, REFERENCE, 2.0))
    honest_calls = len(calls) + forward_calls
    assert relative_error(value_and_gradient(loss, CheckpointAdjoint(2), 2.0), expected) < 1e-9
    assert len(calls) > honest_calls


@pytest.mark.wide_cases("checkpoint")
@pytest.mark.parametrize("adjoint", TIGHT[:2], ids=name)
def test_an_event_time_has_its_exact_gradient_with_few_checkpoints(adjoint, float64):
    def landing(gravity, *, adjoint):
        event = diffrax.Event(lambda t, y, *_, **__: y[0], optimistix.Newton(1e-10, 1e-10))
        options = {"event": event, "saveat": diffrax.SaveAt(t1=True), "adjoint": adjoint}
        fall = lambda t, y, g: jnp.array([y[1], -g])  # noqa: E731
        return nt.solve(fall, jnp.array([5.0, 0]), [0, 3], args=gravity, dt=0.05, **options).ts[0]

    time, slope = value_and_gradient(landing, adjoint, 9.0)
    assert time == pytest.approx((10 / 9) ** 0.5, rel=1e-8)
    assert slope == pytest.approx(-float(time) / 18, rel=1e-6)


@pytest.mark.wide_cases("checkpoint")
@pytest.mark.parametrize("adjoint", TIGHT[:2], ids=name)
def test_a_solve_cut_short_is_reported_as_diffrax_reports_it(adjoint):
    def run(adjoint):
        options = {"dt": 0.1, "max_steps": 6, "throw": False, "adjoint": adjoint}
        return nt.solve(lambda t, y, _: -y, 1.0, [0, 0.5, 1], **options)

    found, expected = run(adjoint), run(REFERENCE)
    assert found.result == diffrax.RESULTS.max_steps_reached
    np.testing.assert_allclose(found.ys, expected.ys, rtol=1e-5)
    assert found.stats["num_steps"] == 6


@pytest.mark.wide_cases(
    "checkpoint-3-Midpoint", "checkpoint-3-Tsit5", "checkpoint-41-Midpoint", "checkpoint-41-Tsit5"
)
@pytest.mark.parametrize("solver", [diffrax.Midpoint(), diffrax.Tsit5()], ids=["Midpoint", "Tsit5"])
@pytest.mark.parametrize(
    "adjoint",
    [
        *TIGHT,
        CheckpointAdjoint(41),
        ReplayAdjoint("stages", 41, 1, 41),
        ReplayAdjoint("stages", 1, 3, 40),
    ],
    ids=lambda adjoint: "-".join(map(str, strategy(adjoint).to_json().values())),
)
def test_derived_field_evaluations_match_a_real_counter(adjoint, solver):
    calls = []

    @jax.custom_jvp
    def counted(y):
        return jax.pure_callback(lambda y: calls.append(1) or np.sin(y), y, y)

    # The derivative uses the value, so differentiating takes a real evaluation.
    counted.defjvp(lambda y, dy: ((value := counted(y[0])), dy[0] * jnp.sqrt(1 - value**2)))

    def step(rate, *, adjoint):
        def loss(rate):
            options = {"dt": 0.025, "solver": solver, "adjoint": adjoint}
            return nt.solve(lambda t, y, a: a * counted(y), 0.1, [0, 1], args=rate, **options).ys[
                -1
            ]

        return jax.grad(loss)(rate)

    plan = nt.plan(step, jnp.array(0.5), strategy=adjoint, progress=False)
    calls.clear()
    plan.step(jnp.array(0.5)).block_until_ready()
    derived = strategy(adjoint).field_evaluations(plan.solves[0], 40, 40)
    assert derived == pytest.approx(len(calls), rel=0.1)


@pytest.mark.parametrize(
    ("slope", "is_unrolled"),
    [
        (lambda u: jnp.roll(u, 1) + jnp.roll(u, -1), False),
        (lambda u: jnp.pad(u, 1)[2:] + jnp.pad(u, 1)[:-2], False),
        (lambda u: jnp.concatenate([u[32:], -u[:32]]), True),
    ],
)
def test_the_stages_of_a_small_solve_are_unrolled_unless_it_has_a_stencil(slope, is_unrolled):
    """Unrolled, a stencil's gradient takes five times as long."""

    def end(u0):
        term = diffrax.ODETerm(lambda t, u, _: jnp.tanh(slope(u)))
        adjoint = nt.adjoints.ReplayAdjoint("stages", 16, 1, 16)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, u0, adjoint=adjoint).ys

    assert (jax.jit(end).lower(jnp.ones(64)).as_text().count(".tanh") >= 6) == is_unrolled
