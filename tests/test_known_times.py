"""Save times that follow from constants need no check at run time, however they were made."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt
from node_train.backend.constants import known_value

INTEGRATOR = nt.Integrator(diffrax.Euler(), dt=0.25, max_steps=16)
CLOSED_OVER = jnp.arange(5.0)
TIMES = {
    "arange": lambda: 0.25 * jnp.arange(5),
    "linspace": lambda: jnp.linspace(0, 1, 5),
    "closed over": lambda: CLOSED_OVER / 4,
    "split": lambda: jnp.split(jnp.arange(-5, 5) / 4, 2)[1],
}


def rollout(y0, ts):
    return INTEGRATOR(lambda t, y, _: -y, y0, ts).ys


@pytest.mark.parametrize("name", TIMES)
def test_a_gradient_on_such_times_can_be_exported_and_is_right(name):
    def loss(starts):
        ts = TIMES[name]()
        np.testing.assert_allclose(known_value(ts), np.arange(5) / 4)
        return jax.lax.map(lambda pair: jax.vmap(rollout, (0, None))(pair, ts), starts).sum()

    exported = jax.export.export(jax.jit(jax.grad(loss)))(starts := jnp.ones((3, 2)))
    np.testing.assert_allclose(exported.call(starts), sum(0.75**n for n in range(5)), rtol=1e-6)


@pytest.mark.parametrize("is_argument", [False, True])
def test_times_that_are_out_of_order_are_still_refused(is_argument):
    def step(ts):
        assert (known_value(2 * ts) is None) and known_value(jnp.ones(2) + 1) is not None
        return rollout(1.0, ts if is_argument else jnp.array([0, 3, 1, 4]) / 4)

    with pytest.raises(Exception, match="increasing or decreasing"):
        jax.jit(step)(jnp.array([0, 0.75, 0.25, 1])).block_until_ready()
