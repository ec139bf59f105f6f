"""What XLA's CPU library takes beyond the compiler's figures, against real process memory."""

import contextlib
import sys

import diffrax
import jax
import jax.numpy as jnp
import pytest

import node_train as nt
from node_train.planning.cpu_peak import PeakMeter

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
    with contextlib.closing(PeakMeter(jax.devices()[:1])) as meter:
        jax.block_until_ready(plan.step(*arrays))
        meter.rebase(sum(array.nbytes for array in arrays))
        jax.block_until_ready(plan.step(*arrays))
        assert meter.peak_bytes() <= plan.predicted_bytes + plan.margin_bytes
    assert plan.margin_bytes < 4 * 2**20 + 1.2 * plan.predicted_bytes
