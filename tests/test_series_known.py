import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from node_train.zoo.known import cascaded_tanks, known_field, lotka_volterra

KEY = jax.random.key(0)
RATES = {"prey_birth": 0.5, "predation": 0.03, "predator_death": 0.8, "predator_growth": 0.02}
TANKS = {
    "pump": 0.04,
    "upper_drain": 0.05,
    "lower_fill": 0.06,
    "lower_drain": 0.07,
    "lower_linear": 1e-9,
    "spill": 0.01,
    "upper_full": 10,
    "lower_full": 6,
}


def run(field, y0, end, u=None):
    rate = jax.jit(lambda y: field(0.0, y, u))
    return solve_ivp(lambda t, y: rate(jnp.array(y)), (0, end), y0, rtol=1e-6).y


def test_lotka_volterra_keeps_its_conserved_quantity():
    field = known_field(2, key=KEY, equations=lotka_volterra, constants=RATES)
    prey, predator = run(field, [30.0, 4.0], 12)
    conserved = 0.02 * prey - 0.8 * np.log(prey) + 0.03 * predator - 0.5 * np.log(predator)
    assert np.ptp(prey) > 30
    assert np.ptp(conserved) < 1e-4


@pytest.mark.parametrize(
    ("voltage", "levels"), [(2.5, [(0.06 / 0.07) ** 2 * 4, 4]), (6.0, [6, 10])]
)
def test_tanks_settle_where_flows_balance_or_at_the_brim(voltage, levels):
    field = known_field(2, key=KEY, inputs=1, equations=cascaded_tanks, constants=TANKS)
    settled = run(field, [1.0, 1.0], 2000, jnp.array([voltage]))[:, -1]
    np.testing.assert_allclose(settled, levels, rtol=1e-3)


def test_the_learned_term_and_every_constant_get_a_gradient():
    field = known_field(2, key=KEY, equations=lotka_volterra, constants=RATES, width=4)
    grads = eqx.filter_grad(lambda f: f(0.0, jnp.array([3.0, 2.0])).sum())(field)
    # In order of name, each the size of its term in the equations.
    np.testing.assert_allclose(grads.changes, [-0.18, -1.6, 0.12, 1.5], rtol=1e-5)
    assert any(leaf.any() for leaf in jax.tree.leaves(grads.term))


@pytest.mark.parametrize(
    ("size", "constants", "message"),
    [
        (3, RATES, r"lotka_volterra does not work with 3 state"),
        (2, RATES | {"typo": 1}, "typo"),
        (2, RATES | {"predation": 0}, "predation starts at 0"),
    ],
)
def test_equations_that_do_not_fit_are_refused_when_built(size, constants, message):
    with pytest.raises(ValueError, match=message):
        known_field(size, key=KEY, equations=lotka_volterra, constants=constants)
