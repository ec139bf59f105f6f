"""What holds a step's memory, and how large a batch fits."""

import inspect
import re
import types

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, decay_model, has_targets

import node_train as nt
from node_train.planning.largest import largest_within
from node_train.planning.peak import Peak
from node_train.planning.program import Program
from node_train.planning.tracing import TracedStep
from node_train.training.dry_run import dry_run

MIB = 2**20


def ends(field, y0):
    options = {"dt": 0.1, "solver": diffrax.Euler(), "batched": True, "throw": False}
    return nt.solve(field, y0, [0, 1], **options).ys[:, -1]


@eqx.filter_grad
def all_pairs(field, y0):
    y = ends(field, y0)
    return jnp.linalg.norm(jnp.exp(y @ y.T) @ y)


@eqx.filter_grad
def squares(field, y0):
    return jnp.mean(ends(field, y0) ** 2)


def place(function, text):
    source, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(source) if text in line)}"


@pytest.mark.parametrize(
    "target", [None, pytest.param("h100", marks=[has_targets, pytest.mark.wide])]
)
def test_the_largest_buffers_have_their_shapes_and_lines_and_add_up_to_the_compilers_figure(target):
    args, keys = (decay_model(), jnp.ones((1024, 2))), {"strategy": "stages", "progress": False}
    plan = nt.plan(all_pairs, *args, target=target, **keys)
    first, line = plan.largest_buffers[0], place(all_pairs.__wrapped__, "jnp.exp")
    assert first[:4] == (4 * MIB, (1024, 1024), "float32", line)
    assert "float32[1024, 1024]" in str(plan)
    total = sum(buffer.bytes for buffer in plan.largest_buffers)
    assert total == max(plan.to_json()["memory_profile"])
    assert total == pytest.approx(plan.predicted_bytes - plan.parts["code"], rel=0.1)
    assert {"y0", "field.net.layers[0].weight"} < {buffer.name for buffer in plan.largest_buffers}


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"\(%", "(f32[]{:T(1)} %"), ("file_name_id", "file_id"), ("index=", "place="), ("%", "")],
)
def test_a_program_text_in_another_format_costs_only_the_list(pattern, replacement):
    def peak(text):
        compiled = types.SimpleNamespace(as_text=lambda: text)
        return Peak.of(types.SimpleNamespace(compiled=compiled, array_names=["x"]), [], "here:1")

    def counted(x):
        return jax.lax.fori_loop(0, x[0].astype(int), lambda _, x: jnp.sin(x), x)

    text = jax.jit(counted).lower(jnp.ones(8)).compile().as_text()
    assert peak(text).buffers and peak(re.sub(pattern, replacement, text)) == Peak([], [])


def test_what_a_solve_stores_is_traced_to_the_line_of_the_solve():
    plan = nt.plan(squares, decay_model(), jnp.ones((1024, 2)), strategy="stages", progress=False)
    first = plan.largest_buffers[0]
    assert first.shape[0] == 11 and first.source == place(ends, "nt.solve")


@pytest.mark.parametrize("seed", range(40))
def test_the_search_for_a_size_is_close_and_quick(seed):
    rng, asked = np.random.default_rng(seed), []
    slope, curve = 10 ** rng.uniform(1, 6), 10 ** rng.uniform(-1, 2) * (seed % 3 == 0)
    limit = 10 ** rng.uniform(6.7, 10)

    def need(size):
        asked.append(size)
        return 3 * MIB + slope * size + curve * size**2

    found = largest_within(need, limit, int(rng.integers(1, 512)))
    assert len(asked) <= 7 and found in asked
    assert need(found) <= limit < need(1.03 * found + 1)


@pytest.mark.wide
@pytest.mark.parametrize("split", [False, True])
def test_the_largest_batch_is_planned_and_a_little_more_is_not(split):
    field, budget = decay_model(512), 6 * MIB
    found = nt.largest_batch(squares, field, jnp.ones((256, 2)), budget=budget, split=split)
    assert (found > 10_000) == split

    def plan(samples):
        shape = jax.ShapeDtypeStruct((samples, 2), jnp.float32)
        strategy = "stages" if split else nt.adjoints.ReplayAdjoint("stages", 1, 1, 1)
        return nt.plan(squares, field, shape, budget=budget, strategy=strategy, progress=False)

    assert plan(found).predicted_bytes < budget
    with pytest.raises(nt.BudgetError):
        plan(int(1.15 * found))


def test_a_batch_may_be_several_arguments_before_a_key():
    def step(weights, starts, ends, key):
        return weights * (jnp.tanh(starts) - ends)[:, :3].sum(0) + jax.random.normal(key, (3,))

    args = jnp.ones(3), jnp.ones((3, 256)), jnp.ones((3, 256)), jax.random.PRNGKey(0)
    assert nt.largest_batch(step, *args, budget=23 * MIB) == pytest.approx(10**4, rel=0.05)


def test_a_batch_whose_compilation_runs_out_of_memory_is_too_large(monkeypatch):
    def compile_(self, traced, *rest):
        if traced.output_leaves[0].shape[0] > 1000:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while autotuning")
        return usual(self, traced, *rest)

    usual = Program.compile
    monkeypatch.setattr(Program, "compile", compile_)
    assert 500 < nt.largest_batch(jnp.sin, jnp.ones((400, 256)), budget=23 * MIB) <= 1000


def test_the_largest_batch_needs_a_batch_and_room_for_one_sample():
    assert nt.largest_batch(jnp.sin, jnp.ones((3, 256)), budget=23 * MIB) == pytest.approx(
        10**4, rel=0.04
    )
    with pytest.raises(nt.BudgetError):
        nt.largest_batch(jnp.sin, jnp.ones((3, MIB)), budget=8 * MIB)
    with pytest.raises(ValueError, match="one length of their first axis"):
        nt.largest_batch(lambda x: x, (jnp.ones(2), jnp.ones(3)))


@has_targets
@pytest.mark.wide
def test_a_plan_for_a_target_counts_the_steps_of_a_large_batch_on_a_few_samples(monkeypatch):
    counted, solved = TracedStep.counted, []

    def noted(step, limit_bytes):
        solved.append(step.solves[0].samples)
        return counted(step, limit_bytes)

    monkeypatch.setattr(TracedStep, "counted", noted)
    field, batch = nt.zoo.mlp_field(2, key=KEY, width=512), np.ones((2**14, 2), np.float32)

    def loss(field, y0):
        return nt.solve(field, y0, [0, 1], dt=0.125, batched=True).ys[:, -1].sum()

    keys = {"steps": 1, "budget": "16GiB", "options": nt.FitOptions(progress=False)}
    dry = dry_run(field, loss, optax.sgd(0.1), [batch], **keys, last_step=1, target="h100")
    plan = dry.run_plan.plan
    assert solved[0] < len(batch) / 4
    assert (plan.solves[0].samples, plan.solver_steps) == (len(batch), 8)
