import pytest
from contracts import private_uses


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("from jax._src.core import Var", ["_src"]),
        ("import equinox.internal as eqxi", ["internal"]),
        ("from diffrax import _heuristics", ["_heuristics"]),
        ("adjoint._loop()", ["_loop"]),
        ("self._own, state._replace(y=1), type(x).__name__", []),
    ],
)
def test_the_contract_sees_private_api(source, names):
    assert [name for _, name in private_uses(source)] == names
