"""Every network of the zoo reads a condition that it was built for, and refuses any other."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from test_zoo import MODELS, make, shaken

from node_train import zoo

# These take a vector as `inputs`, a path or edges.
DRIVEN = (
    "second_order_field",
    "driven_field",
    "corrected_linear_field",
    "known_field",
    "neural_cde",
    "graph_field",
)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in DRIVEN])
def test_a_label_or_a_vector_changes_the_field_and_is_never_dropped(name):
    (size, options, _, _), (plain, y, _) = MODELS[name], make(name)
    with pytest.raises(ValueError, match="reads none"):
        jax.eval_shape(plain.__call__, 0.3, y, 1)
    pairs = {"classes": jnp.array([0, 2]), "conditions": jnp.eye(3)[:2]}
    for kind, conditions in pairs.items():
        model = getattr(zoo, name)(size, key=KEY, width=4, **options, **{kind: 3})
        model = shaken(model) if name == "residual_field" else model
        first, second = jax.jit(jax.vmap(lambda c, net=model: net(0.3, y, c)))(conditions)
        assert np.abs(first - second).max() > 1e-5
        with pytest.raises(ValueError, match="as `args`"):
            jax.eval_shape(model.__call__, 0.3, y, None)


def test_a_driven_field_refuses_inputs_that_it_has_no_room_for():
    with pytest.raises(ValueError, match="inputs="):
        zoo.driven_field(2, key=KEY)(0.0, jnp.ones(2), jnp.ones(1))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_refused_or_if_traced_gives_nan(label):
    field = zoo.mlp_field(2, key=KEY, classes=3)
    with pytest.raises(ValueError, match="from 0 to 2"):
        field(0.0, jnp.ones(2), label)
    assert np.isnan(jax.jit(lambda label: field(0.0, jnp.ones(2), label))(label)).all()


@pytest.mark.parametrize(("size", "depth"), [(1, 0), (3, 1), (12, 3)])
def test_ot_flows_closed_forms_are_those_of_autodiff(size, depth, float64):
    model = zoo.ot_potential(size, key=KEY, width=5, depth=depth, classes=2)
    model = eqx.tree_at(lambda model: model.linear, model, jnp.arange(size + 1.0))

    @eqx.filter_jit
    def both(model, y):
        trace = jnp.trace(jax.hessian(model.value, 1)(0.3, y, 1))
        return model.with_trace(0.3, y, 1), (jax.grad(model.value, 1)(0.3, y, 1), trace)

    for found, expected in zip(*both(model, jax.random.normal(KEY, (size,))), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
