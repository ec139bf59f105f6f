import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from node_train.solvers import sparse_divergence
from node_train.zoo.grid import reaction_diffusion


def dense_divergence(field, t, y, args):
    flat, unflatten = ravel_pytree(y)
    jacobian = jax.jacfwd(lambda v: ravel_pytree(field(t, unflatten(v), args))[0])(flat)
    return field(t, y, args), jnp.trace(jacobian)


@pytest.fixture
def grid():
    return reaction_diffusion(2, key=jax.random.key(0), diffusion=0.5)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_divergence_and_its_gradient_equal_the_dense_ones(float64, grid, mode):
    ys = np.random.default_rng(0).normal(size=(3, 5, 6, 2))
    sparse = sparse_divergence(grid, ys[0], mode=mode)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def run(inputs, divergence):
        field, ys = inputs
        slopes, traces = jax.vmap(lambda y: divergence(field, 0.0, y, None))(ys)
        return jnp.sum(traces**2), (slopes, traces)

    found, truth = (ravel_pytree(run((grid, ys), d))[0] for d in (sparse, dense_divergence))
    np.testing.assert_allclose(found, truth, rtol=1e-10, atol=1e-10)
    assert sparse.passes <= 6


@pytest.mark.parametrize("shape", [(4, 5, 2), (1, 2, 2)])
def test_the_grid_knows_its_exact_pattern(grid, shape):
    jacobian = jax.jit(jax.jacfwd(lambda y: grid(0.0, y, None)))(jnp.ones(shape))
    expected = np.nonzero(np.reshape(jacobian, (np.prod(shape), -1)))
    np.testing.assert_array_equal(grid.sparsity(shape), expected)


def chain(t, y, coupling):
    u = y["u"]
    return {"u": jnp.sin(u) + t * coupling * jnp.roll(u, 2) ** 2, "v": y["v"] * u[0]}


def test_a_detected_pattern_holds_for_weights_that_were_zero_when_it_was_built():
    example = {"u": jnp.zeros(12), "v": jnp.zeros(())}
    divergence = sparse_divergence(chain, example, args=jnp.zeros(12))
    y = {"u": jnp.linspace(1.0, 2.0, 12), "v": jnp.array(3.0)}
    _, trace = eqx.filter_jit(divergence)(chain, 1.0, y, jnp.ones(12))
    np.testing.assert_allclose(trace, np.cos(y["u"]).sum() + y["u"][0], rtol=1e-5)
    assert divergence.passes <= 3


def test_a_pattern_that_misses_one_entry_is_caught(grid):
    y = jnp.zeros((5, 6, 2))
    rows, columns = grid.sparsity(y.shape)
    # Between the two channels of a cell: the weakest coupling there is.
    keep = ~((rows == 20) & (columns == 21))
    with pytest.raises(ValueError, match="misses nonzeros"):
        sparse_divergence(grid, y, (rows[keep], columns[keep]))


def test_a_field_without_coupling_takes_one_pass():
    divergence = sparse_divergence(lambda t, y, args: y**2, jnp.ones(3))
    assert divergence.passes == 1
    assert divergence(lambda t, y, args: y**2, 0.0, jnp.arange(3.0), None)[1] == 6
    with pytest.raises(ValueError, match="built for 3 states"):
        divergence(lambda t, y, args: y, 0.0, jnp.ones((2, 3)), None)


@pytest.mark.parametrize("pattern", [([0, 3], [0, 1]), ([0], [0, 1]), np.eye(3, dtype=bool)])
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(ValueError, match=r"must be \(rows, columns\)"):
        sparse_divergence(lambda t, y, args: y, jnp.ones(3), pattern)
