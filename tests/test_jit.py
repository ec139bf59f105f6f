"""Steps that were written for plain diffrax, and take no adjoint."""

import concurrent.futures
import functools
import inspect

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import lines, train

import node_train as nt

Y0 = jnp.linspace(0.5, 1, 8)


@eqx.filter_jit
def library_decay(rate, y0, solver=None, **options):
    """As another package would have it."""
    term, solver = diffrax.ODETerm(lambda t, y, _: -rate * y), solver or diffrax.Euler()
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, y0, max_steps=16, **options).ys[0]


def slope(rate, y0, **options):
    return jax.grad(lambda rate: library_decay(rate, y0, **options).sum())(rate)


def exact_slope(rate, y0):
    return -((1 - 0.1 * rate) ** 9) * float(y0.sum())


def is_stock():
    return "checkpointed" in str(jax.make_jaxpr(slope)(0.5, Y0).jaxpr.pretty_print(name_stack=True))


def test_a_solve_inside_other_jitted_code_is_planned_and_all_other_code_gets_stock_diffrax():
    seen = [is_stock()]

    @nt.jit(budget="64MiB", steps=1, progress=False)
    def step(rate, y0):
        with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
            seen.append(other_thread.submit(is_stock).result())
        assert not is_stock()
        return slope(rate, y0)

    assert step.plan is None
    assert step(jnp.array(0.5), Y0) == pytest.approx(exact_slope(0.5, Y0), rel=1e-5)
    assert "left alone" not in str(step.plan)
    assert (step.plan.strategy, step.plan.solver_steps) == ("stages", 10)
    assert all([*seen, is_stock()]) and len(seen) > 1


def test_a_solve_that_names_its_count_is_left_alone_and_listed():
    def step(rate, y0):
        own = diffrax.RecursiveCheckpointAdjoint(3)
        planned = slope(rate, y0)
        return planned, slope(rate, y0[:2], adjoint=own)

    def line_of(function, text):
        source, first = inspect.getsourcelines(function)
        return first + next(n for n, line in enumerate(source) if text in line)

    plan = nt.plan(step, jnp.array(0.5), Y0, strategy="stages", progress=False)
    assert [solve.state_bytes for solve in plan.solves] == [Y0.nbytes]
    line = line_of(library_decay.__wrapped__, "diffeqsolve")
    assert f"left alone: {__file__}:{line}." in str(plan)
    assert plan.step(jnp.array(0.5), Y0)[1] == pytest.approx(exact_slope(0.5, Y0[:2]), rel=1e-5)


@pytest.mark.wide
def test_a_subclass_of_a_solver_is_planned():
    class Halved(diffrax.Euler):
        def step(self, terms, t0, t1, *rest):
            return super().step(terms, t0, (t0 + t1) / 2, *rest)

    step = nt.jit(slope, budget="64MiB", progress=False)
    found = step(jnp.array(1.0), Y0, solver=Halved())
    assert found == pytest.approx(exact_slope(0.5, Y0) / 2, rel=1e-5) and step.plan.solver_steps


def test_a_parameter_named_adjoint_gets_ours_only_if_it_has_no_value_or_none():
    def kind(x, adjoint=False):
        return "ours" if isinstance(adjoint, diffrax.AbstractAdjoint) else adjoint

    for step, args, expected in [
        (kind, (), False),
        (kind, (None,), "ours"),
        (kind, ("own",), "own"),
        (functools.partial(kind, adjoint="bound"), (), "bound"),
        (lambda x, **keywords: kind(x, **keywords), (), False),
        (lambda x, *, adjoint: kind(x, adjoint), (), "ours"),
        (lambda x, adjoint=None: kind(x, adjoint), (), "ours"),
    ]:
        assert nt.jit(step, progress=False)(Y0, *args) == expected
        assert nt.plan(step, Y0, *args, progress=False).step(Y0, *args) == expected


def test_a_step_with_no_solve_is_held_against_its_budget():
    def pairs(x):
        return jnp.sort(jnp.outer(x, x), axis=0)

    step = nt.jit(pairs, budget="6MiB", progress=False)
    np.testing.assert_array_equal(step(Y0), pairs(Y0))
    assert "no solve to plan" in str(step.plan)
    with pytest.raises(nt.BudgetError, match=r"float32\[2048, 2048\]"):
        step(jnp.ones(2048))


def test_keywords_static_values_shapes_and_methods_work_as_under_filter_jit():
    traces = []

    class Scaled(eqx.Module):
        factor: jax.Array

        @nt.jit(progress=False)
        def __call__(self, x, *, power=1, name="x"):
            traces.append(power)
            return {"value": self.factor * x**power, "name": name}

    scaled, x = Scaled(jnp.array(2)), jnp.arange(3)
    for _ in range(2):
        traces.clear()
        assert scaled(x, name="y", power=2)["value"].tolist() == [0, 2, 8]
        assert scaled(x=x[:2], name="z")["name"] == "z"
        assert scaled(x, power=2.0, name="y")["value"].dtype == jnp.float32
        assert scaled(x[:1], name="y", power=2)["value"].shape == (1,)
    assert not traces


def test_a_static_number_that_keeps_changing_is_warned_of_and_a_tracer_is_refused():
    step = nt.jit(lambda x, count: x + len(range(count)), progress=False)
    with pytest.warns(UserWarning, match="`count` is 4.*as an array"):
        assert [int(step(jnp.array(1), n)) for n in range(5)] == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match=r"Move nt\.jit to the outermost"):
        jax.jit(step)(1, 2)
    assert nt.jit(lambda x: step(x, 9), progress=False)(jnp.array(1)) == 10


def test_equinox_is_as_it_was_outside_a_planned_step():
    def wrong_tree(x):
        return eqx.filter_closure_convert(lambda tree: tree["a"], {"a": x})({"b": x})

    nt.jit(lambda x: x, progress=False)(Y0)
    spec = jax.sharding.PartitionSpec("i")
    on_mesh = {
        "mesh": jax.sharding.Mesh(jax.devices(), ("i",)),
        "in_specs": spec,
        "out_specs": spec,
    }
    with pytest.raises(ValueError, match="Closure-converted"):
        jax.shard_map(wrong_tree, check_vma=False, **on_mesh)(Y0)


def until(rate, end, **options):
    term = diffrax.ODETerm(lambda t, y, _: -rate * y)
    return diffrax.diffeqsolve(
        term, diffrax.Euler(), 0, end, 1 / 64, Y0.repeat(32), **options
    ).ys.mean()


def test_the_plan_follows_solves_that_grow_and_is_that_of_the_latest_call():
    step, rate = nt.jit(jax.grad(until), steps=1, progress=False), jnp.array(0.125)
    step(rate, jnp.array(1 / 16))
    first = step.plan
    assert first.solver_steps == 4 and first is step.plan
    for _ in range(2):
        found = float(step(rate, jnp.array(8.0)))
        assert found == pytest.approx(-0.75 * 8 * (1 - 2**-9) ** 511, rel=1e-4)
    assert (step.plan.solver_steps, step.plan.recomputation) == (512, 0)
    assert any(x.source.startswith(__file__) for x in step.plan.largest_buffers)


def test_a_step_with_no_gradient_compiles_once_and_stores_nothing():
    step = nt.jit(until, budget="4MiB", progress=False)
    assert float(step(jnp.array(0.0), 1.0)) == pytest.approx(0.75)
    plan = step.plan
    assert (plan.compilations, plan.checkpoints, plan.parts["checkpoints"]) == (1, 0, 0)
    assert "nothing is stored" in str(plan) and "window" not in str(plan)
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"^The maximum number of solver steps"):
        nt.jit(until, progress=False)(jnp.array(0.0), 1.0, max_steps=2)


def test_an_example_that_fails_says_so_before_any_candidate_is_compiled(capsys):
    with pytest.raises(eqx.EquinoxRuntimeError, match=r"test_jit\.py.*maximum number of solver"):
        nt.jit(jax.grad(until))(jnp.array(1.0), 1.0, max_steps=2)
    assert "plan: compiling" not in capsys.readouterr().err


def test_lower_takes_shapes_alone_and_gives_a_program_that_runs():
    step = nt.jit(slope, budget="64MiB", steps=1, progress=False)
    lowered = step.lower(jax.ShapeDtypeStruct((), np.float32), y0=jax.eval_shape(lambda: Y0))
    compiled = lowered.compile()
    assert "stablehlo.while" in lowered.as_text() and step.plan is None
    assert compiled.compiled.memory_analysis().argument_size_in_bytes == 4 + Y0.nbytes
    assert float(compiled(jnp.float32(0.5), y0=Y0)) == pytest.approx(exact_slope(0.5, Y0), rel=1e-5)


@pytest.mark.wide
def test_a_solve_in_equinoxs_loop_is_not_listed_as_left_alone():
    def loss(rate):
        again = lambda y: 1 + library_decay(rate, y)  # noqa: E731
        return eqx.internal.while_loop(
            lambda y: y < 2, again, 1.0, max_steps=4, kind="checkpointed"
        )

    plan = nt.plan(jax.grad(loss), jnp.array(0.5), steps=1, progress=False)
    assert plan.solver_steps == 10 and "left alone" not in str(plan)


def test_fit_takes_a_loss_with_no_adjoint_and_no_solution(tmp_path):
    def loss(rate, y0):
        return library_decay(rate, y0).sum()

    keys = {"model": jnp.array(0.5), "batches": [Y0], "optimizer": optax.sgd(0.1)}
    result = train(tmp_path, 1, loss=loss, **keys)
    assert result.plan.strategy == "stages"
    assert result.model == pytest.approx(0.5 - 0.1 * exact_slope(0.5, Y0), rel=1e-5)
    (row,) = lines(tmp_path / "steps.jsonl")
    assert row["solver_steps_max"] is None
    assert row["gradient_norm"] == pytest.approx(-exact_slope(0.5, Y0), rel=1e-5)
    with pytest.raises(ValueError, match="throw=False, so the loss must return"):
        train(loss=lambda rate, y0: library_decay(rate, y0, throw=False).sum(), **keys)
