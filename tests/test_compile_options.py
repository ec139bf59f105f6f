"""Other ways to compile a step give the answer of JAX's own."""

import functools
import importlib.util
import re
import time

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from helpers import decay_loss, decay_model, events, flat, relative_error, train

import node_train as nt
from benchmarks.harder_workloads import stiff
from node_train.backend import compile_options, lowering
from node_train.backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from node_train.backend.cpu import convolution
from node_train.planning import cache, planner, program, timing
from node_train.planning.program import Program
from node_train.planning.tracing import StepCounts, TracedStep
from node_train.strategies.allowed import AllowedStrategies
from node_train.strategies.candidate import Candidate

PRODUCTS = CompileOptions.PRODUCTS
has_kernels = pytest.mark.skipif(
    not compile_options._NEEDS_KERNELS, reason="this jax makes its own kernels"
)


def compiled_with(options, fn, *args):
    """The result, and the text of what was compiled."""
    lowered = lowering.lower(jax.jit(fn).trace(*args), options)
    compiled = lowered.compile(compile_options.xla_flags(options, "cpu", 1) or None)
    return compiled(*args), lowered.as_text()


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    dims, groups = 1 + seed % 3, int(rng.choice([1, 1, 2, 3]))

    def draw(low, high, *shape):
        return rng.integers(low, high + 1, (dims, *shape)).tolist()

    samples, channels, out = rng.integers(1, 4, 3)
    by_batch = rng.random() < 0.2
    signal = [samples * groups, channels] if by_batch else [samples, channels * groups]
    shapes = [[*signal, *draw(7, 9)], [out * groups, channels, *draw(1, 3)]]
    orders = [rng.permutation(dims + 2) for _ in range(3)]
    arrays = [
        rng.normal(size=shape).transpose(np.argsort(order))
        for shape, order in zip(shapes, orders, strict=False)
    ]
    numbers = jax.lax.ConvDimensionNumbers(*(tuple(order.tolist()) for order in orders))
    grouping = {"batch_group_count" if by_batch else "feature_group_count": groups}
    settings = (draw(1, 3), list(map(tuple, draw(-1, 2, 2))), draw(1, 2), draw(1, 2), numbers)
    return lambda x, w: jax.lax.conv_general_dilated(x, w, *settings, **grouping), arrays


@pytest.mark.parametrize(
    "seed", [*range(9), *(pytest.param(n, marks=pytest.mark.release) for n in range(9, 36))]
)
def test_a_convolution_and_its_gradients_are_the_same_as_products(seed, float64):
    convolve, arrays = random_convolution(seed)

    def with_gradients(*arrays):
        out, pull = jax.vjp(convolve, *arrays)
        return out, *pull(jnp.sin(out))

    found, text = compiled_with(CompileOptions.PRODUCTS, with_gradients, *arrays)
    assert "stablehlo.convolution" not in text
    for x, expected in zip(found, jax.jit(with_gradients)(*arrays), strict=True):
        np.testing.assert_allclose(x, expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("as_products", [False, True])
def test_a_convolution_and_its_gradients_are_the_same_with_channels_last(
    seed, as_products, float64
):
    convolve, arrays = random_convolution(seed)
    options, rng = CompileOptions.CHANNELS_LAST, np.random.default_rng(seed)
    if as_products:
        options |= CompileOptions.PRODUCTS
        arrays = rng.normal(size=(3, 5, 7, 6)), rng.normal(size=(6, 5, *rng.integers(1, 5, 2)))
        padding = rng.integers(-1, 4, (2, 2)).tolist()
        convolve = lambda x, w: jax.lax.conv(x, w, (1, 1), padding)  # noqa: E731

    def with_gradients(*arrays):
        out, pull = jax.vjp(convolve, *arrays)
        return out, *pull(jnp.sin(out))

    found, text = compiled_with(options, with_gradients, *arrays)
    layouts = re.findall(r"dim_numbers = (\[.*?\])x", text)
    assert bool(layouts) != as_products and all(re.fullmatch(r"\[b, .*f\]", x) for x in layouts)
    for x, expected in zip(found, jax.jit(with_gradients)(*arrays), strict=True):
        np.testing.assert_allclose(x, expected, atol=1e-10)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", [[(0, 0), (-2, 2)], [(1, -1), (0, 0)], [(2, 2), (4, 0)]])
def test_channels_last_is_right_for_lopsided_padding_in_float32(padding, stride):
    """Only in float32 does XLA hand a convolution to its library."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 8, 6, 6)), rng.normal(size=(8, 8, 3, 3))

    def with_gradients(own, rest, *arrays):
        def convolve(x, w):
            x = jax.lax.pad(x, 0.0, [(0, 0, 0)] * 2 + [(*sides, 0) for sides in rest])
            return jax.lax.conv(x, w, (stride, stride), own)

        out, pull = jax.vjp(convolve, *arrays)
        return out, *pull(jnp.ones_like(out).cumsum(-1))

    none = [(0, 0)] * 2
    found, _ = compiled_with(
        CompileOptions.CHANNELS_LAST, lambda *xs: with_gradients(padding, none, *xs), x, w
    )
    expected = jax.jit(lambda *xs: with_gradients(none, padding, *xs))(x, w)
    assert max(map(relative_error, found, expected)) < 1e-5


def test_a_transposed_convolution_is_the_same_as_products():
    layer = eqx.nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1, groups=2, key=jr.key(0))
    x = jr.normal(jr.key(1), (4, 5, 6))
    found, text = compiled_with(CompileOptions.PRODUCTS, lambda x: layer(x), x)
    assert "stablehlo.convolution" not in text
    np.testing.assert_allclose(found, layer(x), atol=1e-5)


@pytest.mark.parametrize(("dtype", "taps"), [("bfloat16", 3), ("int32", 3), ("float32", 100)])
def test_what_products_cannot_do_exactly_or_in_few_copies_is_left_alone(dtype, taps):
    x, w = jnp.ones((1, 2, 300), dtype), jnp.ones((1, 2, taps), dtype)
    found, text = compiled_with(
        CompileOptions.PRODUCTS, lambda x, w: jax.lax.conv(x, w, (1,), "VALID"), x, w
    )
    assert "stablehlo.convolution" in text and (found == 2 * taps).all()


@has_kernels
@pytest.mark.parametrize(
    ("operation", "is_kernel"),
    [
        (jnp.tanh, True),
        (lambda x: x + jr.normal(jr.key(0), x.shape), True),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.cos(x), x), True),
        (jnp.sort, False),
        (lambda x: jnp.fft.fft(x).real, False),
        (lambda x: x.at[jnp.array([1, 1])].add(1.0), False),
        (lambda x: jnp.linalg.solve(2 * jnp.eye(len(x)), x), False),
        (lambda x: functools.reduce(lambda x, _: jnp.eye(4) @ x, range(99), x), False),
        (lambda x: eqx.error_if(x, x[0] > 99, "large"), False),
    ],
)
def test_only_loops_that_xla_can_take_become_one_kernel(operation, is_kernel):
    def loop(x):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, operation(s[1])), (0, x))

    x = jnp.array([0.3, -1.0, 0.1, 2.0])
    found, text = compiled_with(CompileOptions.ONE_KERNEL, loop, x)
    assert text.count("xla_cpu_small_call") == is_kernel
    np.testing.assert_allclose(found[1], loop(x)[1], rtol=1e-5)


def convolved(layer, y0, *, adjoint):
    def loss(layer):
        options = {"dt": 0.25, "solver": diffrax.Heun(), "adjoint": adjoint}
        return nt.solve(lambda t, y, _: jnp.tanh(layer(y)), y0, [0, 1], **options).ys.var()

    return eqx.filter_grad(loss)(layer)


ARGS = (eqx.nn.Conv2d(2, 2, 3, padding=1, key=jr.key(0)), jr.normal(jr.key(1), (2, 48, 48)))


@pytest.mark.parametrize("products_s", [0.4, 4.0])
def test_timing_decides_the_options_and_the_gradient_is_stock_diffraxs(products_s, monkeypatch):
    def seconds(_, executable, calls=1):
        return 1.0 if " convolution(" in executable.compiled.as_text() else products_s

    monkeypatch.setattr(Program, "least_s", seconds)
    # With no library, XLA's own convolution shows by name in what it compiles.
    monkeypatch.setattr(program, "xla_flags", lambda *_: {compile_options._LIBRARY: ""})
    monkeypatch.setattr(nt.strategies.replay.Activations, "candidates", lambda *_: iter(()))
    found = nt.plan(convolved, *ARGS, steps=10**4, progress=False)
    assert ("products" in found.to_json()["adjoint"].get("form", ())) == (products_s < 1)
    assert ("compiled with convolutions as matrix products" in str(found)) == (products_s < 1)
    assert "checkpoint (" not in str(found)
    expected = eqx.filter_jit(convolved)(*ARGS, adjoint=diffrax.RecursiveCheckpointAdjoint())
    assert relative_error(found.step(*ARGS), expected) < 1e-5


@pytest.mark.wide
def test_an_option_that_changes_the_results_is_dropped_however_fast_it_is(monkeypatch):
    right = convolution.convolve
    monkeypatch.setattr(convolution, "convolve", lambda *xs, **keys: 1.1 * right(*xs, **keys))
    monkeypatch.setattr(Program, "least_s", lambda _, x, n=1: 2.0 - (PRODUCTS in x.options))
    monkeypatch.setattr(nt.strategies.replay.Activations, "candidates", lambda *_: iter(()))
    found = nt.plan(convolved, *ARGS, steps=10**4, progress=False)
    assert 'With "convolutions as matrix products" the step gave other results' in str(found)
    expected = eqx.filter_jit(convolved)(*ARGS, adjoint=diffrax.RecursiveCheckpointAdjoint())
    assert relative_error(found.step(*ARGS), expected) < 1e-5


@pytest.mark.newest
def test_the_gradient_of_a_stiff_solve_is_the_same_with_all_its_compile_options():
    """XLA's `xla_cpu_copy_insertion_use_region_analysis` makes it wrong by 8% on jax 0.12.1."""
    workload = stiff()
    args = (workload.model, workload.y0)
    found = nt.plan(workload.gradient, *args, strategy="activations", steps=1, progress=False)
    assert found.candidate.options != PLAIN
    expected = eqx.filter_jit(workload.gradient)(
        *args, adjoint=diffrax.RecursiveCheckpointAdjoint()
    )
    assert relative_error(found.step(*args), expected) < 1e-3


def test_a_step_is_planned_without_options_if_jax_cannot_lower_with_them(monkeypatch):
    monkeypatch.setattr(lowering, "_usual_rule", lambda primitive: {}[primitive])
    monkeypatch.setattr(lowering, "_rewrite_for", lambda *_: None)
    found = nt.plan(convolved, *ARGS, strategy="stages", progress=False)
    assert found.candidate.options == PLAIN and "no compile options" in str(found)


@pytest.mark.release
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs targets")
def test_a_step_compiles_for_an_h100_with_its_loops_in_command_buffers():
    def step(y0, *, adjoint):
        return jax.grad(lambda y0: decay_loss(decay_model(), y0, adjoint=adjoint)[0].sum())(y0)

    strategy = Candidate(nt.strategies.replay.Stages(4, 2, 12), CompileOptions.COMMAND_BUFFERS)
    found = nt.plan(step, jnp.ones((8, 2)), strategy=strategy, target="h100", budget="1GiB")
    assert "compiled with loops in command buffers" in str(found)


@pytest.mark.parametrize(("shape", "is_own"), [((4096, 2), True), ((2, 4096), False)])
def test_only_long_sums_in_a_loop_go_to_the_library(shape, is_own):
    def loop(x):
        x = jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x + x.sum(1, keepdims=True), x)
        return x.sum()

    found = SuitableOptions.of(jax.make_jaxpr(loop)(jnp.ones(shape)).jaxpr, "cpu", False)
    assert (CompileOptions.OWN_REDUCTIONS in found.likeliest) == is_own


@pytest.mark.parametrize(("channels", "is_timed"), [(3, False), (12, True), (64, True)])
def test_products_are_taken_untimed_only_for_very_few_channels(channels, is_timed):
    layer = eqx.nn.Conv2d(channels, 64, 3, key=jr.key(0))
    jaxpr = jax.make_jaxpr(lambda x: layer(x))(jnp.ones((channels, 16, 16))).jaxpr
    found = SuitableOptions.of(jaxpr, "cpu", False)
    assert (CompileOptions.PRODUCTS in found.rivals(found.likeliest, thorough=False)) == is_timed
    assert CompileOptions.PRODUCTS in found.rivals(found.likeliest, thorough=True)


@pytest.mark.wide
def test_on_fixed_steps_a_slow_field_is_worth_storing_the_activations_of(monkeypatch):
    def step(field, y0, *, adjoint):
        def loss(field):
            options = {"dt": 0.01, "solver": diffrax.Euler(), "batched": True, "adjoint": adjoint}
            return nt.solve(field, y0, [0, 1], **options).ys.var()

        return eqx.filter_grad(loss)(field)

    monkeypatch.setattr(Program, "least_s", lambda *_: 1.0)
    field = nt.zoo.mlp_field(2, key=jr.key(0))
    assert "activations (" in str(nt.plan(step, field, jnp.ones((64, 2)), progress=False))


def test_on_a_gpu_only_short_steps_start_with_command_buffers():
    found = SuitableOptions.of(jax.make_jaxpr(jnp.sin)(1.0).jaxpr, "gpu", False)
    assert found.likeliest == PLAIN
    assert found.rivals(PLAIN, thorough=False) == [CompileOptions.COMMAND_BUFFERS]
    step = TracedStep.of(Program(convolved, ARGS), auto := AllowedStrategies.of("auto"))
    step.program.device.platform, (solve,) = "gpu", step.solves
    for samples, first in (1, CompileOptions.COMMAND_BUFFERS), (4096, PLAIN):
        counts = StepCounts([solve.mapped(samples, has_own_times=False)], forward_s=1.0)
        assert planner._space(step.program, auto, step, counts, 10, True).first.options == first


@pytest.mark.wide
def test_the_baseline_is_compiled_as_jit_would():
    assert nt.plan(convolved, *ARGS, strategy="diffrax", progress=False).candidate.options == PLAIN


@pytest.mark.wide
def test_a_resumed_run_keeps_its_options_whatever_is_likeliest_now(tmp_path, monkeypatch):
    whole = train(tmp_path, 4, snapshot_every=2)
    (tmp_path / "snapshots/step-000000004.safetensors").unlink()
    usual = SuitableOptions.of
    monkeypatch.setattr(SuitableOptions, "of", lambda *args: SuitableOptions(usual(*args).possible))
    resumed = train(tmp_path, 4, snapshot_every=2, resume=True)
    assert events(tmp_path, "plan")[-1]["step"] == 2
    assert resumed.plan.candidate.options == whole.plan.candidate.options != PLAIN
    np.testing.assert_array_equal(flat(resumed.model), flat(whole.model))


@pytest.mark.parametrize(("was_busy", "days", "is_kept"), [(0, 2, 1), (1, 2, 0), (0, 40, 0)])
def test_a_choice_expires_and_sooner_if_the_machine_was_busy(was_busy, days, is_kept, monkeypatch):
    cache.remember(["key"], {"strategy": "stages"}, was_busy=was_busy)
    assert cache.recall(["key"]) == {"strategy": "stages"}
    later = time.time() + days * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert (cache.recall(["key"]) is not None) == is_kept


@pytest.mark.parametrize("others_share", [0.05, 0.9])
def test_other_processes_make_a_machine_busy(others_share, monkeypatch):
    cores = timing.psutil.cpu_count()
    monkeypatch.setattr(timing, "_others_cpu_s", lambda: others_share * cores * time.perf_counter())
    load = timing.MachineLoad()
    time.sleep(0.05)
    assert load.is_high() == (others_share > 0.5)
