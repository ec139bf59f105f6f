"""Values, results, step counts and gradients equal stock diffrax's with no recomputation."""

import collections
import dataclasses
import functools
import os

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, flat, relative_error
from random_solves import DRAWS, MAX_STEPS, SOLVERS, Program, score

import node_train as nt

# NODE_TRAIN_PROGRAMS=N runs the first N programs in place of this sample.
PROGRAMS = int(os.environ.get("NODE_TRAIN_PROGRAMS", 0))
WIDER = [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in (1, 2, 3, 7))]
REFERENCE = diffrax.RecursiveCheckpointAdjoint(MAX_STEPS)
TOLERANCES = {
    ("float64", "float64"): 1e-7,
    ("float64", "float32"): 1e-5,
    ("float32", "float32"): 2e-4,
}
H = 1e-7


def compiled(program, adjoint):
    loss = functools.partial(program.loss, adjoint=adjoint)
    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


class Truth:
    """Stock diffrax on one program."""

    def __init__(self, program):
        self.program, self.reverse = program, compiled(program, REFERENCE)

        def slope(inputs, clock, way):
            loss = lambda inputs: program.loss(inputs, clock, diffrax.ForwardMode())[0]  # noqa: E731
            return jax.jvp(loss, (inputs,), (way,))[1]

        def difference(inputs, clock, way):
            # On the steps of the unmoved solve, since no adjoint differentiates the step sizes.
            copies = [jax.tree.map(lambda x, d, h=h: x + h * d, inputs, way) for h in (0, H, -H)]
            together = dataclasses.replace(program, has_copies=True)
            ys = together.solve(tuple(zip(*copies, strict=True)), clock, REFERENCE)["ys"]
            up, down = (
                score(jax.tree.map(lambda x, i=i: x[i], ys, is_leaf=lambda x: type(x) is tuple))
                for i in (1, 2)
            )
            return (up - down) / (2 * H)

        self.forward, self.difference = jax.jit(slope), jax.jit(difference)

    def check(self, found, inputs, clock):
        """Returns what the gradient could be compared with."""
        (_, outputs), gradient = found
        (_, expected), stock_gradient = self.reverse(inputs, clock)
        dtypes, size = self.program.dtypes, np.linalg.norm(flat(gradient))
        tolerance = TOLERANCES[dtypes]
        assert np.isfinite(size)
        if self.program.solver == "Dopri8" and self.program.is_adaptive:
            # Its error estimate is so small that rounding shows in the step sizes.
            tolerance = max(tolerance, 1e-5)
        if dtypes[0] == "float32" and self.program.is_adaptive:
            # Rounding moves two float32 programs' steps apart, and may flip one's acceptance.
            tolerance = 2e-2
            if not same(outputs["counts"], expected["counts"]):
                np.testing.assert_allclose(outputs["counts"][0], expected["counts"][0], atol=3)
                return "nothing, as float32 took other steps"
        for name in ("counts", "result"):
            assert same(outputs[name], expected[name]), name
        for name in ("ts", "ys"):
            for x, y in zip(*(jax.tree.leaves(o[name]) for o in (outputs, expected)), strict=True):
                np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)
        program = self.program
        # Stock reverse mode counts the cotangent of times that a batch shares once for each sample.
        overcounts = program.is_timed and program.batching in ("states", "nested")
        if np.isfinite(flat(stock_gradient)).all() and not overcounts:
            assert np.linalg.norm(flat(gradient) - flat(stock_gradient)) <= tolerance * size
            return "stock reverse mode"

        way = jax.tree.map(jax.numpy.cos, inputs)
        slope, bound = flat(gradient) @ flat(way), size * np.linalg.norm(flat(way))
        has_differences = program.terms == "ode" and not (program.event or program.is_timed)
        has_differences &= program.solver in SOLVERS and program.save != "dense"
        if dtypes == ("float64", "float64") and has_differences:
            assert abs(slope - self.difference(inputs, clock, way)) <= 1e-5 * bound
            return "finite differences"
        # Differences need float64 and a plain ODE.
        # Forward mode drops a rejected step's NaN, so it is exact too.
        assert abs(slope - self.forward(inputs, clock, way)) <= tolerance * bound
        return "stock forward mode"


def check_program(program, seed):
    """Returns how often each kind of reference was used."""
    truth, evidence = Truth(program), collections.Counter()
    for adjoint in program.adjoints:
        ours = compiled(program, adjoint)
        for number, kind in enumerate(DRAWS * 2):
            inputs, clock = program.arrays(kind, np.random.default_rng([seed, number]))
            print(program, adjoint, kind)
            with jax.numpy_dtype_promotion("standard" if program.is_complex else "strict"):
                found = ours(inputs, clock)
            evidence[truth.check(found, inputs, clock)] += 1
    assert evidence["nothing, as float32 took other steps"] <= evidence.total() / 2
    return dict(evidence)


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore:.*is not marked as converging")
@pytest.mark.parametrize("seed", range(PROGRAMS) if PROGRAMS else WIDER)
def test_controls_events_steps_and_times_match_stock_diffrax(seed, float64, record_property):
    record_property("evidence", check_program(Program.draw_wider(seed), seed))


def sample(quick, wide, count):
    marks = dict.fromkeys(wide, pytest.mark.wide) | dict.fromkeys(quick, ())
    seeds = [pytest.param(n, marks=marks.get(n, pytest.mark.release)) for n in range(count)]
    return range(PROGRAMS) if PROGRAMS else seeds


@pytest.mark.filterwarnings("ignore:.*is not marked as converging", "ignore:Complex dtype")
@pytest.mark.parametrize("seed", sample([5], [0, 9], 11))
def test_other_solvers_and_dense_output_match_stock_diffrax(seed, float64, record_property):
    record_property("evidence", check_program(Program.draw_other_solver(seed), seed))


@pytest.mark.filterwarnings("ignore:.*is not marked as converging", "ignore:Complex dtype")
@pytest.mark.parametrize("seed", sample([], [0], 12))
def test_a_batch_that_narrows_matches_stock_diffrax(seed, float64, record_property):
    record_property("evidence", check_program(Program.draw_uneven(seed), seed))


@pytest.mark.parametrize(
    "adjoint",
    [
        nt.adjoints.ReplayAdjoint("stages", 3, 2, 9),
        pytest.param(nt.adjoints.CheckpointAdjoint(3), marks=pytest.mark.release),
    ],
    ids=["stages", "checkpoint"],
)
def test_the_default_solve_has_stock_diffraxs_gradient_on_the_steps_that_it_took(adjoint):
    """Adaptive and in float32, where two programs need not choose the same steps."""
    field = nt.zoo.mlp_field(2, key=KEY, width=8, depth=1)
    y0, most = 3 * jax.random.normal(KEY, (4, 2)), 64

    def rate(field):
        return lambda t, y, _: 9 * field(t, y) - y**3

    def ours(field):
        options = {"saveat": diffrax.SaveAt(steps=True), "max_steps": most, "adjoint": adjoint}
        solution = nt.solve(rate(field), y0, [0, 1], batched=True, throw=False, **options)
        ends = solution.ys[jnp.arange(4), solution.stats["num_accepted_steps"] - 1]
        return jnp.sin(ends).sum(), solution

    def on_steps(field, y, ts):
        def step(y, times):
            term, solver = diffrax.ODETerm(rate(field)), diffrax.Tsit5()
            state = solver.init(term, *times, y, None)
            return solver.step(term, *times, y, None, state, True)[0], None

        return jnp.sin(jax.lax.scan(step, y, (jnp.append(0.0, ts[:-1]), ts))[0]).sum()

    found, solution = eqx.filter_jit(eqx.filter_grad(ours, has_aux=True))(field)
    assert solution.stats["num_rejected_steps"].sum() > 0 and (solution.ts == 1).any(axis=1).all()
    stock = eqx.filter_grad(lambda f, ts: jax.vmap(on_steps, (None, 0, 0))(f, y0, ts).sum())
    assert relative_error(found, eqx.filter_jit(stock)(field, jnp.minimum(solution.ts, 1))) < 1e-4
