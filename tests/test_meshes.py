"""Gradients under `jax.shard_map` and on a `jax.make_mesh` mesh, where stock diffrax fails."""

import diffrax
import jax
import numpy as np
import pytest
from helpers import relative_error
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import node_train as nt

WHOLE, SHARED = PartitionSpec(), PartitionSpec("i")
WEIGHTS, Y0 = np.float32([0.5, -2]), np.linspace(-1, 1, 12, dtype="f").reshape(6, 2)


def loss(weights, y0, solver):
    def end(y):
        term = diffrax.ODETerm(lambda t, y, _: weights * y)
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.01, y, max_steps=128, throw=False).ys

    return jax.vmap(end)(y0).sum()


EXACT = np.exp(WEIGHTS) * Y0.sum(axis=0)
SOLVERS = [diffrax.Heun(), pytest.param(diffrax.ReversibleHeun(), marks=pytest.mark.wide)]


def gradient(step, axis_type):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(axis_type,))
    args = jax.device_put((WEIGHTS, Y0), (NamedSharding(mesh, WHOLE), NamedSharding(mesh, SHARED)))
    with jax.set_mesh(mesh):
        step = nt.jit(step, budget="64MiB", steps=1, progress=False)
        # A result has to be usable on the mesh, and as the next call's argument.
        return np.asarray(step(args[0] + 0 * step(*args), args[1]))


@pytest.mark.parametrize("solver", SOLVERS, ids=["replayed", "checkpointed"])
def test_a_batch_on_explicit_axes_gives_one_devices_gradient(solver):
    found = gradient(lambda w, y0: jax.grad(loss)(w, y0, solver), AxisType.Explicit)
    assert relative_error(found, EXACT) < 1e-3


def mapped(solver, **options):
    def share(weights, y0):
        return jax.lax.psum(loss(weights, y0, solver), "i")

    def step(weights, y0):
        specs = {"in_specs": (WHOLE, SHARED), "out_specs": WHOLE}
        return jax.grad(jax.shard_map(share, **specs, **options))(weights, y0)

    return step


@pytest.mark.parametrize("solver", SOLVERS, ids=["replayed", "checkpointed"])
@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.wide)]
)
def test_a_gradient_around_shard_map_is_one_devices(solver, axis_type):
    assert relative_error(gradient(mapped(solver, check_vma=False), axis_type), EXACT) < 1e-3


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_what_cannot_be_traced_is_refused_with_the_remedy(axis_type):
    with pytest.raises(ValueError, match=r"^Pass check_vma=False"):
        gradient(mapped(diffrax.Heun()), axis_type)


def test_a_step_that_needs_its_explicit_axes_is_refused_with_the_remedy():
    def step(weights, y0):
        return jax.grad(loss)(weights, jax.sharding.reshard(y0, SHARED), diffrax.Heun())

    with pytest.raises(ValueError, match=r"^Make the mesh .*AxisType\.Auto"):
        gradient(step, AxisType.Explicit)
