"""What lowers the least budget: segments of the field, donation, and a state shared by devices."""

import importlib.util
import json

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, command, flat, losses, relative_error, train

import node_train as nt
from benchmarks import floor
from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint, SegmentedAdjoint
from node_train.adjoints.closure import equations
from node_train.adjoints.segments import choose_cuts, in_segments
from node_train.cli import main

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the targets extra"
)
MLP = eqx.nn.MLP(2, 2, 16, 8, activation=jax.nn.silu, key=KEY)


def test_cuts_fall_where_little_passes():
    # A chain of 12 operations, in which every fourth result is small.
    sizes = [100, 100, 100, 1] * 3
    assert choose_cuts(np.array([(i, i + 1, n) for i, n in enumerate(sizes)]), 12) == [0, 4, 8, 12]
    assert choose_cuts(np.zeros((0, 3), int), 0) == [0]


FUNCTIONS = {
    "network": lambda mlp, y: mlp(y),
    "potential": lambda mlp, y: jax.grad(lambda y: jnp.sum(mlp(y) ** 2))(y),
    "pytree": lambda mlp, y: {"same": y, "constant": 2.0 * jnp.ones(2), "twice": mlp(mlp(y))},
    "noise": lambda mlp, y: mlp(y * jax.random.normal(KEY, (2,))),
    "loop": lambda mlp, y: mlp(jax.lax.fori_loop(0, 2, lambda _, y: mlp(y), y)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_segments_change_neither_a_value_nor_a_gradient(name):
    def total(inputs, call):
        mlp, ys = inputs
        results = jax.vmap(lambda y: call(lambda y: FUNCTIONS[name](mlp, y), y))(ys)
        return sum(jnp.sum(jnp.sin(x)) for x in jax.tree.leaves(results))

    inputs, both = (MLP, jax.random.normal(KEY, (3, 2))), eqx.filter_value_and_grad(total)
    found, expected = (eqx.filter_jit(both)(inputs, c) for c in (in_segments, lambda f, y: f(y)))
    assert relative_error(found, expected) < 1e-5
    traced = eqx.filter_make_jaxpr(total)(inputs, in_segments)[0]
    assert any("prevent_cse" in e.params for e in equations(traced.jaxpr))


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["replay", "sde", "split"])
def test_a_segmented_adjoint_gives_diffraxs_gradient(kind):
    model, y0, keys = MLP, jnp.ones(2), {"dt": 0.25, "solver": diffrax.Heun()}
    if kind == "split":
        model, y0 = nt.zoo.reaction_diffusion(2, key=KEY), jax.random.normal(KEY, (4, 4, 2))
        keys["solver"] = nt.solvers.SplitKenCarp()

    def loss(model, adjoint):
        terms = diffrax.ODETerm(model if kind == "split" else lambda t, y, _: t * model(y))
        if kind == "sde":
            noise = diffrax.VirtualBrownianTree(0, 1, 1e-2, (), KEY)
            terms = diffrax.MultiTerm(terms, diffrax.ControlTerm(lambda t, y, _: model(y), noise))
        return jnp.sum(nt.solve(terms, y0, [0, 1], adjoint=adjoint, **keys).ys ** 2)

    inner = ReplayAdjoint("stages", 1, 1, 1) if kind == "replay" else CheckpointAdjoint(1)
    gradient = eqx.filter_jit(eqx.filter_grad(loss))
    expected = gradient(model, diffrax.RecursiveCheckpointAdjoint(8))
    assert relative_error(gradient(model, SegmentedAdjoint(inner)), expected) < 1e-4


def deep_loss(model, y0, *, adjoint):
    """One sample, so that the batch cannot be split."""
    keys = {"dt": 0.5, "solver": diffrax.Heun(), "throw": False}
    solution = nt.solve(lambda t, y, _: jax.vmap(model)(y), y0[0], [0, 1], adjoint=adjoint, **keys)
    return jnp.mean(solution.ys**2), solution


@pytest.mark.release
def test_fit_takes_segments_only_when_needed_and_resumes_with_them(tmp_path):
    model = eqx.nn.MLP(2, 2, 32, 16, activation=jax.nn.silu, key=KEY)
    keys = {"model": model, "loss": deep_loss, "batches": [np.ones((1, 4096, 2))]}
    with pytest.raises(nt.BudgetError, match=r"field's activations.*narrower field") as refused:
        train(budget=1, **keys)
    least = refused.value.minimum_bytes
    whole = train(tmp_path / "whole", 4, **keys)
    assert "segments" not in str(whole.plan) and least < 0.8 * whole.plan.predicted_bytes

    train(tmp_path / "cut", 2, budget=least, **keys)
    cut = train(tmp_path / "cut", 4, budget=least, resume=True, **keys)
    assert "the field is recomputed in segments" in str(cut.plan)
    np.testing.assert_allclose(losses(tmp_path / "cut"), losses(tmp_path / "whole"), rtol=1e-5)
    np.testing.assert_allclose(flat(cut.model), flat(whole.model), atol=1e-4)


@needs_compiler
@pytest.mark.release
def test_a_deep_field_needs_far_less_on_an_h100():
    args = floor.problem("deep", 128)
    whole = floor.minimum_bytes(*args, strategy=floor.LEAST, target="h100")
    assert floor.minimum_bytes(*args, strategy="stages", target="h100") < 0.6 * whole


@needs_compiler
@pytest.mark.release
def test_large_weights_take_at_most_six_times_their_size_on_an_h100(tmp_path):
    keys = ["experiment=oscillator", "model.width=2048", "model.depth=3", "batch_size=4"]
    main(["plan", *keys, "target=h100", f"run_dir={tmp_path}/plan"])
    plan = json.loads((tmp_path / "plan/plan.json").read_text())
    assert plan["predicted_bytes"] <= 6 * plan["parts"]["parameters"] < plan["host_bytes"]


@pytest.mark.release
def test_a_state_on_four_devices_gives_the_same_losses_in_a_third_of_the_memory(tmp_path):
    run = ["train", "experiment=grid", "task.side=128", "task.diffusion=2", "strategy=stages"]
    shared = [*run, "devices=4", "state_axis=-3", f"run_dir={tmp_path}/four"]
    command(*run, "steps=4", f"run_dir={tmp_path}/one", JAX_PLATFORMS="cpu")
    command(*shared, "steps=2", JAX_PLATFORMS="cpu")
    command(*shared, "steps=4", "resume=true", JAX_PLATFORMS="cpu")
    np.testing.assert_allclose(losses(tmp_path / "four"), losses(tmp_path / "one"), rtol=1e-4)
    one, four = (json.loads((tmp_path / x / "plan.json").read_text()) for x in ("one", "four"))
    assert four["predicted_bytes"] < 0.35 * one["predicted_bytes"]
    assert four["parts"]["working memory"] > 0


def test_an_axis_that_the_devices_cannot_share_is_refused():
    with pytest.raises(ValueError, match=r"state_axis=-2 must name.*shape \(2,\)"):
        train(devices=2, state_axis=-2)
    with pytest.raises(ValueError, match="counts from the end"):
        train(devices=2, state_axis=0)


@pytest.mark.wide
def test_plan_follows_a_state_that_the_user_has_sharded():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    model = nt.zoo.reaction_diffusion(2, key=KEY, diffusion=1.0)
    y0 = jax.random.normal(KEY, (64, 64, 2))
    rows = jax.device_put(y0, jax.NamedSharding(mesh, jax.P("rows")))

    def plan(y0, throw):
        def loss(model, y0, adjoint):
            keys = {"dt": 0.1, "solver": diffrax.Heun(), "saveat": diffrax.SaveAt(t1=True)}
            return jnp.mean(
                nt.solve(model, y0, [0, 1], adjoint=adjoint, throw=throw, **keys).ys ** 2
            )

        return nt.plan(eqx.filter_grad(loss), model, y0, strategy="stages", progress=False)

    one, two = plan(y0, False), plan(rows, False)
    assert relative_error(two.step(model, rows), one.step(model, y0)) < 1e-5
    assert two.parts["checkpoints"] == one.parts["checkpoints"] // 2
    assert two.predicted_bytes < 0.6 * one.predicted_bytes and "gathers" not in str(two)
    assert "throw=True gathers" in str(plan(rows, True))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "lever"),
    [
        ({"samples": 4096}, "4096 samples at once"),
        ({"size": 2**16}, "copies of the state. Share the state"),
        ({"size": 2**12, "times": 200}, "200 saved states"),
    ],
)
def test_a_refusal_names_the_lever_that_helps_most(keys, lever):
    def loss(rate, y0, *, adjoint):
        ts = np.linspace(0, 1, keys.get("times", 2))
        field = lambda t, y, _: jnp.sin(rate * y)  # noqa: E731
        return jnp.sum(nt.solve(field, y0, ts, dt=0.5, batched=True, adjoint=adjoint).ys ** 2)

    y0 = jnp.ones((keys.get("samples", 1), keys.get("size", 8)))
    with pytest.raises(nt.BudgetError, match=lever):
        nt.plan(jax.grad(loss), jnp.array(1.0), y0, budget=1, strategy=floor.LEAST, progress=False)
