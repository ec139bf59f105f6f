"""Over drawn sequences of calls, `nt.jit` has the results and the effects of `eqx.filter_jit`."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import weakref
from unittest import mock

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import node_train as nt
from node_train.backend import lowering

pytestmark = pytest.mark.filterwarnings("ignore:.*That makes 5")


@dataclasses.dataclass(frozen=True)
class Shape:
    repeats: int


def drawn_call(rng):
    """The arguments, the keywords, and a context of JAX's settings."""

    def one_of(*options):
        # Mostly the first, so that calls often differ in one thing alone.
        return options[rng.integers(len(options))] if rng.random() < 0.3 else options[0]

    by_sample = NamedSharding(Mesh(jax.devices(), ("i",)), PartitionSpec("i"))
    x = rng.uniform(size=one_of(4, 2)).astype(one_of(np.float32, jnp.bfloat16))
    place = one_of(None, "host", jax.devices()[1], by_sample)
    x = x if place == "host" else jax.device_put(x, place)
    scale = one_of(jnp.asarray(1.5), jnp.float32(1.5), 1.5, 2.5, 2, True)
    keywords = one_of({}, {"name": "other"}, {"shape": Shape(2)}, {"power": 2}, {"power": 3})
    context = one_of(
        contextlib.nullcontext,
        lambda: jax.default_matmul_precision("highest"),
        jax.enable_x64,
        lambda: jax.default_device(jax.devices()[1]),
    )
    return (x, scale), keywords, context


def observed(decorator, calls, *, has_solve):
    """All that can be seen of the calls, of which some come from two threads at once."""
    heard = []

    def step(x, scale, *, name="first", shape=Shape(1), power=1):
        y = jnp.tile(scale * x, shape.repeats)
        for _ in range(power):
            y = y * 1.25
        if has_solve:
            y = y * jax.grad(decay)(x.astype(float).mean(), 1.0).astype(y.dtype)
        jax.debug.callback(lambda: heard.append(name))
        return y, name, jax.config.jax_default_matmul_precision, jnp.zeros(())

    jitted = decorator(step)

    def call(args, keywords, context):
        with context():
            y, *static, zero = jitted(*args, **keywords)
        kind = y.dtype, zero.dtype, y.shape, y.sharding.device_set, y.sharding.is_fully_replicated
        return np.asarray(y, float), (*kind, *static)

    results = [call(*each) for each in calls]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results += pool.map(lambda each: call(*each), calls * 3)
    jax.effects_barrier()
    return results, sorted(heard)


@pytest.mark.wide_cases("True")
@pytest.mark.parametrize(("has_solve", "seed"), [(False, 0), (False, 1), (False, 2), (True, 3)])
def test_a_drawn_sequence_of_calls_is_as_under_filter_jit(has_solve, seed):
    rng = np.random.default_rng(seed)
    calls = [drawn_call(rng) for _ in range(5 if has_solve else 14)]
    (ours, heard), (stock, stock_heard) = (
        observed(decorator, calls, has_solve=has_solve)
        for decorator in (nt.jit(budget="64MiB", progress=False), eqx.filter_jit)
    )
    assert heard == stock_heard
    for (value, kind), (stock_value, stock_kind) in zip(ours, stock, strict=True):
        assert kind == stock_kind
        np.testing.assert_allclose(value, stock_value, rtol=2e-2 if kind[0].itemsize == 2 else 1e-5)


def counting(step):
    """The step under `nt.jit`, and a list that grows whenever it is traced."""
    traces = []
    return nt.jit(lambda *args: traces.append(0) or step(*args), progress=False), traces


def test_a_number_that_changes_is_traced_beside_one_that_has_to_stay_static():
    step, traces = counting(lambda x, count, length: (x[:length] * count, count + 1, length))
    x = jnp.arange(4.0)
    for count in range(8):
        if count == 5:
            traces.clear()
        length = 2 + count % 2
        y, after, same = step(x, count, length)
        assert (y.tolist(), after, same) == ((x[:length] * count).tolist(), count + 1, length)
    assert not traces
    # Neither of these survives 32 bits.
    stamp = nt.jit(lambda x, now: x + (now - 1.7e9), progress=False)
    assert [float(stamp(x[0], 1.7e9 + n)) for n in range(3)] == [0, 1, 2]


class Decayed(eqx.Module):
    weight: jax.Array
    strength: float


@pytest.mark.parametrize("use", ["trains", "penalises", "reads"])
def test_a_number_in_a_model_never_becomes_a_weight(use):
    def step(model):
        if use == "trains":
            grads = eqx.filter_grad(lambda m: m.strength * m.weight**2)(model)
            return eqx.apply_updates(model, jax.tree.map(lambda x: -1e-6 * x, grads)), 0
        if use == "penalises":
            return model, optax.tree.norm(eqx.filter(model, eqx.is_array))
        return model, model.strength * model.weight

    ours, traces = counting(step)
    for strength in (0.5, 0.25, 0.125):
        traces.clear()
        model = Decayed(jnp.array(2.0), strength)
        assert eqx.tree_equal(ours(model), eqx.filter_jit(step)(model))
    assert bool(traces) == (use != "reads")


def test_what_cannot_be_hashed_is_refused_by_name():
    settings = dataclasses.make_dataclass("Settings", ["horizon"])(1.0)
    with pytest.raises(TypeError, match=r"`settings` is neither an array nor hashable.*frozen"):
        nt.jit(lambda x, settings: x)(jnp.ones(1), settings)


def test_a_plan_keeps_no_argument_alive():
    step, x = nt.jit(lambda x: x + 1, progress=False), jnp.ones(3)
    step(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None and step.plan.predicted_bytes


def decay(rate, y0):
    term = diffrax.ODETerm(lambda t, y, _: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y0, max_steps=8).ys.sum()


def test_planning_writes_to_no_ref_and_draws_no_batch():
    rate, drawn = jax.new_ref(jnp.array(1.0)), []

    def draw():
        drawn.append(len(drawn))
        return np.float32(len(drawn))

    def step(updates):
        y0 = io_callback(draw, jax.ShapeDtypeStruct((), np.float32), ordered=True)
        rate[...] -= jax.grad(decay)(rate[...], y0)
        updates[...] += 1

    # So tight that a step without effects would be run to measure its peak.
    updates = jax.new_ref(jnp.array(0))
    plan = nt.plan(step, updates, budget="3.5MiB", progress=False)
    assert (drawn, rate[...], updates[...], plan.solver_steps) == ([], 1, 0, 4)
    plan.step(updates)
    assert (drawn, rate[...], updates[...]) == ([0], 1 + 0.75**3, 1)
    with pytest.raises(ValueError, match="would repeat its side effects"):
        nt.compare(lambda: updates.__setitem__(..., 7), progress=False)


@pytest.mark.wide
def test_fit_calls_back_once_for_each_update_and_each_scoring():
    heard = []

    def loss(rate, y0):
        jax.debug.callback(lambda x: heard.append(float(x)), y0[0])
        return decay(rate, y0)

    validation = nt.Evaluation(lambda rate, y0: {"loss": loss(rate, y0)[None]}, np.float32([9]))
    options = nt.FitOptions(progress=False)
    batches = lambda step: np.float32([step])  # noqa: E731
    keys = {"steps": 5, "budget": "3.5MiB", "validation": validation, "options": options}
    nt.fit(jnp.array(1.0), loss, optax.sgd(0.1), batches, **keys)
    # The validation is scored after the last update, and once more for the summary.
    assert heard == [1, 2, 3, 4, 5, 9, 9]


def test_a_step_with_no_gradient_keeps_only_the_checks_that_it_reads():
    def compiled(throw):
        def step(y0):
            return nt.solve(lambda t, y, _: -y, y0, jnp.linspace(0, 1, 5), dt=0.25, throw=throw).ys

        with mock.patch.object(lowering, "lower", wraps=lowering.lower) as lower:
            found = nt.jit(step, progress=False)(jnp.ones(2))
        np.testing.assert_allclose(found[:, 0], np.exp(-np.linspace(0, 1, 5)), rtol=1e-4)
        # JAX keeps no program whose text has a callback, even if XLA would drop that.
        return lower.call_args.args[0].lower().as_text()

    assert "callback" in compiled(throw=True) and "callback" not in compiled(throw=False)
