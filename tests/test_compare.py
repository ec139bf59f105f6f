"""`nt.compare`, and the distance that it reports."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import node_train as nt
from node_train.planning.device import Device
from node_train.planning.distance import distance

RATE, Y0 = jnp.array(0.5), jnp.ones(4096)


def end(rate, y0, **options):
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y0, rate, **options).ys.sum()


def test_the_table_shows_the_difference_that_the_continuous_adjoint_makes():
    step = nt.jit(jax.grad(end))
    found = nt.compare(step, RATE, Y0, strategy="continuous", progress=False)
    # Euler's own gradient has the factor 0.875**3, and solving backwards gives another.
    continuous = float(jax.grad(end)(RATE, Y0, adjoint=diffrax.BacksolveAdjoint()))
    assert found.difference == pytest.approx(abs(continuous / (-4096 * 0.875**3) - 1), rel=1e-2)
    # Stock diffrax keeps 90 checkpoints.
    assert found.planned_bytes < 90 * Y0.nbytes < found.stock_bytes
    assert 0 < found.planned_s < 1 and 0 < found.stock_s < 1
    assert f"differ by {found.difference:.1e}" in str(found)


@pytest.mark.wide
def test_stock_diffrax_is_not_run_if_it_cannot_trace_the_step_or_does_not_fit(monkeypatch):
    found = nt.compare(jax.jacfwd(end), RATE, Y0, progress=False)
    assert (found.stock_s, found.difference) == (None, None) and "cannot trace" in str(found)
    monkeypatch.setattr(Device, "free_bytes", lambda self: 2**24)
    found = nt.compare(jax.grad(end), RATE, jnp.ones(2**16), strategy="stages", progress=False)
    assert found.stock_s is None and found.stock_bytes > 2**24 and "not fit" in str(found)


@pytest.mark.parametrize(
    ("found", "expected", "apart"),
    [
        ([1e9, np.array([3.0, 4.5])], [1e9, np.array([3.0, 4.0])], 0.1),
        ([np.array([np.nan, np.inf, 1j])], [np.array([np.nan, np.inf, 2j])], 0.5),
        ([0.0, "name"], [0.0, "name"], 0),
        ([np.nan], [1.0], np.inf),
        ([1.0], [np.nan], np.inf),
        ([1.0], [0.0], np.inf),
        ([np.ones(2)], [np.ones(3)], np.inf),
        ({"a": 1.0}, {"b": 1.0}, np.inf),
    ],
)
def test_the_distance_is_that_of_the_worst_leaf(found, expected, apart):
    assert distance(found, expected) == pytest.approx(apart)
