"""What XLA's CPU libraries take beyond the compiler's figures, against real process memory."""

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
from node_train.backend.cpu_memory import CpuMemory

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


FRESH_PROCESS = """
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
peak = args[1].nbytes + peak_growth_bytes(lambda: plan.step(*args))
print(json.dumps([plan.predicted_bytes, peak, plan.budget_bytes]))
"""


def test_the_least_budget_covers_scratch_space_that_no_estimate_knows():
    usual = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-c", FRESH_PROCESS]
    output = subprocess.check_output(command, cwd=ROOT, env=usual | {"JAX_PLATFORMS": "cpu"})
    predicted, peak, budget = json.loads(output)
    assert predicted + 4 * 2**20 < peak <= budget < 1.5 * peak
