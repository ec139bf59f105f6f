"""Budgets against the real memory of a process, with the optimised code that users run."""

import contextlib
import json
import os
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT

import node_train as nt
from node_train.backend.cpu.memory import CpuMemory

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="measures a Linux CPU"
)


def kernel_gradient(images, cotangent):
    def convolve(kernel):
        return jax.lax.conv(images, kernel, (1, 1), "SAME")

    return jax.vjp(convolve, jnp.ones((32, 32, 3, 3)))[1](cotangent)


CALLS = {
    "fused sum": (lambda x: jax.nn.logsumexp(x, axis=1), [(128, 50_000)]),
    "convolution": (kernel_gradient, [(8, 32, 112, 112)] * 2),
    "long product": (lambda a, b: a @ b.T, [(16, 200_000), (27, 200_000)]),
    "transposed product": (lambda a, b: a.T @ b, [(4096, 512), (4096, 512)]),
}


@pytest.mark.wide_cases("convolution", "long product", "transposed product")
@pytest.mark.parametrize("name", CALLS)
def test_the_margin_covers_the_librarys_scratch_space(name):
    call, shapes = CALLS[name]

    def step(*arrays, adjoint):
        solution = nt.solve(lambda t, y, _: -y, 1.0, [0, 1], dt=0.5, adjoint=adjoint)
        return call(*arrays), solution.ys

    arrays = [jnp.ones(shape) for shape in shapes]
    adjoint = diffrax.RecursiveCheckpointAdjoint(2)
    plan = nt.plan(step, *arrays, budget="1GiB", strategy=adjoint, progress=False)
    with contextlib.closing(CpuMemory(2**30)) as meter:
        jax.block_until_ready(plan.step(*arrays))
        meter.measure_from_here(sum(array.nbytes for array in arrays))
        jax.block_until_ready(plan.step(*arrays))
        assert meter.peak_bytes() <= plan.predicted_bytes + plan.margin_bytes
    assert plan.margin_bytes < 4 * 2**20 + 1.2 * plan.predicted_bytes


def in_fresh_process(code, *arguments):
    usual = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    output = subprocess.check_output(command, cwd=ROOT, env=usual | {"JAX_PLATFORMS": "cpu"})
    return json.loads(output.splitlines()[-1])


LEAST_PLAN = """
import json, diffrax, jax, jax.numpy as jnp, node_train as nt
from benchmarks.measure import peak_growth_bytes

def step(rate, y0, *, adjoint):
    def loss(rate):
        # A prime length, for which the transform takes several copies of its own.
        field = lambda t, y, _: rate * jnp.fft.irfft(jnp.fft.rfft(y)[:9], len(y))
        options = {"dt": 1.0, "solver": diffrax.Euler(), "throw": False, "adjoint": adjoint}
        return nt.solve(field, y0, [0, 1], saveat=diffrax.SaveAt(t1=True), **options).ys.mean()
    return jax.grad(loss)(rate)

args = jnp.array(0.5), jnp.ones(200_003)
keys = {"strategy": nt.adjoints.ReplayAdjoint("stages", 2, 1, 1), "progress": False}
try:
    nt.plan(step, *args, budget=1, **keys)
except nt.BudgetError as error:
    plan = nt.plan(step, *args, budget=error.minimum_bytes, **keys)
peak = args[1].nbytes + peak_growth_bytes(lambda: [plan.step(*args) for _ in range(5)])
print(json.dumps([plan.predicted_bytes, peak, plan.budget_bytes]))
"""


def test_the_least_budget_covers_scratch_space_that_no_estimate_knows():
    predicted, peak, budget = in_fresh_process(LEAST_PLAN)
    assert predicted + 4 * 2**20 < peak <= budget < 1.5 * peak


DEFERRED = """
import functools, json, jax, node_train as nt
from benchmarks.against_scan import gradient_of, problem, solved
from benchmarks.measure import peak_growth_bytes

step, args = gradient_of(functools.partial(solved, 400)), problem(8, 64, 512)
# One call cannot pay for tuning, so the first candidate wins whatever the machine's timings.
plan = nt.plan(step, *args, budget="24MiB", steps=1, progress=False)
held = sum(x.nbytes for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
peak = held + peak_growth_bytes(lambda: plan.step(*args))
print(json.dumps([str(plan.candidate), plan.predicted_bytes, peak, plan.budget_bytes]))
"""


@pytest.mark.wide
def test_deferred_products_keep_to_a_budget_that_they_fill():
    candidate, predicted, peak, budget = in_fresh_process(DEFERRED)
    assert "deferred" in candidate and budget / 2 < predicted and peak <= budget


UNSEEN = """
import json, sys, diffrax, jax, jax.numpy as jnp, node_train as nt
from benchmarks.measure import peak_growth_bytes

def end(rate, y0, field=lambda y: y, **options):
    options |= {"dt": 1.0, "solver": diffrax.Euler(), "saveat": diffrax.SaveAt(t1=True)}
    return nt.solve(lambda t, y, _: rate * field(y), y0, [0, 1], throw=False, **options).ys[0]

def smooth(y):
    return jnp.fft.irfft(jnp.fft.rfft(y)[:9], len(y))

def in_a_branch(rate, y0, is_due):
    median = lambda y: jnp.median(jnp.abs(y[:1400, None] - y[:1400]))
    return jax.grad(lambda r: end(r, y0[:2]).sum())(rate), jax.lax.cond(is_due, median, jnp.max, y0)

def least(plan):
    try:
        return plan(1)
    except nt.BudgetError as error:
        return plan(error.minimum_bytes)

rate, y0, keys = jnp.array(0.5), jnp.ones(200_003), {"strategy": "stages", "progress": False}
if sys.argv[1] == "branch":
    plan = least(lambda n: nt.plan(in_a_branch, rate, y0, jnp.array(False), budget=n, **keys))
    budget, call = plan.budget_bytes, lambda: plan.step(rate, y0, jnp.array(True))
elif sys.argv[1] == "one solve":
    def gradient(budget):
        loss = lambda rate, y0: end(rate, y0, smooth, budget=budget).sum()
        return budget, jax.jit(jax.grad(loss)).lower(rate, y0).compile()
    budget, compiled = least(gradient)
    call = lambda: compiled(rate, y0)
else:
    def loss(kernel, audio):
        return jax.lax.conv(end(kernel[0, 0, 0], audio), kernel, (3,), "SAME").var()
    args, budget = (jnp.ones((6, 6, 201)), jnp.ones((8, 6, 9000))), 96 * 2**20
    plan = nt.plan(jax.grad(loss), *args, budget=budget, **keys)
    call = lambda: plan.step(*args)
print(json.dumps([peak_growth_bytes(call), budget]))
"""


@pytest.mark.wide
@pytest.mark.parametrize("where", ["branch", "one solve", "strided convolution"])
def test_the_budget_covers_scratch_space_that_planning_does_not_see_in_a_run(where, monkeypatch):
    if where == "one solve":
        # No plan runs this program, so malloc would keep freed blocks and blur the peak both ways.
        monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    peak, budget = in_fresh_process(UNSEEN, where)
    # The convolution fits by taking no scratch space, and the others by having room for theirs.
    assert peak <= budget and (peak > 2**22 or where == "strided convolution")


FIT = """
import json, sys
sys.path.append("tests")
import numpy as np
from benchmarks.measure import resident_bytes
from helpers import decay_model, train

resident = []
result = train(
    steps=12,
    model=decay_model(1024),
    batches=[np.random.default_rng(0).normal(size=(1024, 2))],
    budget=sys.argv[1],
    on_step=lambda *_: resident.append((resident_bytes(), resident_bytes("VmHWM"))),
)
plan, growth = result.plan, resident[-1][1] - min(now for now, _ in resident)
print(json.dumps([plan.predicted_bytes, plan.candidate.samples_at_once, growth, result.summary]))
"""


@pytest.mark.wide
def test_a_tight_run_splits_its_solve_and_stays_inside():
    predicted, samples, growth, summary = in_fresh_process(FIT, "10MiB")
    assert samples < 1024 and 0.5 * predicted < growth <= 10 * 2**20
    assert 0.5 * predicted < summary["peak_bytes"] <= 10 * 2**20


@pytest.mark.wide
def test_with_memory_to_spare_the_peak_of_a_step_is_still_near_its_prediction():
    predicted, *_, summary = in_fresh_process(FIT, "4GiB")
    assert summary["warmup_peak_bytes"] == pytest.approx(predicted, rel=0.3)


LEAST_SQUARES = """
import json, sys
import numpy as np
from benchmarks.measure import resident_bytes
from node_train.cli import main
from node_train.identification.least_squares.history import History

u = np.random.default_rng(0).normal(size=6000).repeat(2)
y = np.convolve(u, 0.9 ** np.arange(99))[: len(u)]
np.savetxt(f"{sys.argv[1]}/data.csv", np.c_[u, y], delimiter=",", header="u,y", comments="")
resident, iteration = [], History.iteration
def watched(*arguments):
    resident.append((resident_bytes(), resident_bytes("VmHWM")))
    iteration(*arguments)
History.iteration = watched
keys = "data.dt=1 data.inputs=[u] data.observed=[y] model.width=0 task.hidden=1 budget=20MiB"
folders = f"data.path={sys.argv[1]}/data.csv", f"run_dir={sys.argv[1]}/run"
main(["train", "experiment=series", *keys.split(), *folders])
print(resident[-1][1] - min(now for now, _ in resident))
"""


@pytest.mark.wide
def test_least_squares_stays_inside_its_budget(tmp_path):
    assert 0 < in_fresh_process(LEAST_SQUARES, tmp_path) <= 20 * 2**20
