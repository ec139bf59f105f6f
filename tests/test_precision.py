"""Adaptive and implicit solves ask for full float32 products unless the user has chosen."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers import KEY

from node_train.adjoints import CheckpointAdjoint, ReplayAdjoint
from node_train.adjoints.closure import equations
from node_train.solvers import KrylovKvaerno

ADJOINTS = [ReplayAdjoint("stages", 2, 2, 4), CheckpointAdjoint(2)]


def precisions(adjoint, controller, solver=diffrax.Bosh3()):
    """Of the matrix products in the gradient of a plain `diffeqsolve`, by a telltale width."""

    def loss(mlp):
        term = diffrax.ODETerm(lambda t, y, _: mlp(y))
        keys = {"stepsize_controller": controller, "adjoint": adjoint}
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, jnp.ones(2), **keys).ys.sum()

    traced = eqx.filter_make_jaxpr(eqx.filter_grad(loss))(eqx.nn.MLP(2, 2, 13, 1, key=KEY))[0]
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    ours = [e for e in products if any(13 in v.aval.shape for v in e.invars)]
    return {e.params["precision"] and e.params["precision"][0] for e in ours}


@pytest.mark.wide_cases("adjoint1")
@pytest.mark.parametrize("adjoint", ADJOINTS)
def test_only_adaptive_solves_default_to_full_precision(adjoint):
    adaptive = diffrax.PIDController(1e-4, 1e-6)
    assert precisions(adjoint, adaptive) == {jax.lax.Precision.HIGHEST}
    assert precisions(adjoint, diffrax.ConstantStepSize()) == {None}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(adjoint, adaptive) == {jax.lax.Precision.HIGH}


def test_an_implicit_solver_gets_it_on_fixed_steps_too():
    solver = diffrax.ImplicitEuler(diffrax.VeryChord(1e-3, 1e-3))
    found = precisions(CheckpointAdjoint(2), diffrax.ConstantStepSize(), solver)
    assert found == {jax.lax.Precision.HIGHEST}


def test_krylov_kvaerno_gets_it_under_diffraxs_own_adjoint():
    solver = KrylovKvaerno(rtol=1e-3, atol=1e-3)
    found = precisions(diffrax.RecursiveCheckpointAdjoint(2), diffrax.ConstantStepSize(), solver)
    assert found == {jax.lax.Precision.HIGHEST}
