"""`nt.load` gives the function that was trained, and runs nothing that a file merely names."""

import importlib
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import node_train as nt
from node_train.cli import main
from node_train.runs import checksums, snapshots, structure, trust
from node_train.tasks import Integrator

CODE = """
import pathlib
from shutil import rmtree

import equinox as eqx
import jax

pathlib.Path(__file__).with_name("imported").touch()
GAIN = 2.0

def helper(x):
    return x + 1

def scaled(factor):
    return lambda x: factor * x

def named(x, power=2):
    return GAIN * helper(x) ** power

class Net(eqx.Module):
    weight: jax.Array

    def inner(self, x):
        return self.weight - x

    def __call__(self, x):
        return self.inner(x)

anonymous = lambda x: x / 4
closure = scaled(3.0)
jitted = jax.jit(lambda x: x % 5)
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes the module `mine`, and forgets that it has been imported, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(code=CODE):
        (tmp_path / "mine.py").write_text(code)
        sys.modules.pop("mine", None)
        module = importlib.import_module("mine")
        (tmp_path / "imported").unlink()
        return module

    yield write
    sys.modules.pop("mine", None)


def store_description(folder, described):
    facts = {"step": 1, "structure": described, "random_keys": []}
    snapshots.write(folder / snapshots.MODEL_FILE, {}, facts)


def test_own_code_is_imported_only_once_it_is_trusted(tmp_path, write_module):
    mine = write_module()
    snapshots.write_model(tmp_path, (mine.Net(jnp.array(5.0)), mine.named), 1)
    del sys.modules["mine"]
    for trusted in (), ["min"], ["other"]:
        with pytest.raises(ValueError, match=r"trust=\[.*'mine:Net', 'mine:named'\]"):
            nt.load(tmp_path, trust=trusted)
    assert not (tmp_path / "imported").exists()
    for trusted in ["mine:Net", "mine:named"], ["mine"], "mine":
        net, named = nt.load(tmp_path, trust=trusted)
        assert (net(1.0), named(1.0)) == (4, 8)


@pytest.mark.parametrize(
    "described",
    [
        {"function": "numpy:save"},
        {"function": "jax.numpy:save"},
        {"function": "jax.numpy:load"},
        {"function": "equinox:tree_serialise_leaves"},
        {"function": "node_train.runs.folder:write_atomically"},
        {"function": "node_train.tasks.series:build"},
        {"function": "node_train.tasks.task:Path"},
        {"function": "mine:rmtree"},
        {"namedtuple": "os:stat_result", "items": []},
        {"dict": [["key", {"list": [{"module": "this:s", "fields": {}}]}]]},
        {"module": "equinox.nn:Lambda", "fields": {"fn": {"function": "builtins:print"}}},
    ],
    ids=str,
)
def test_other_code_is_refused_wherever_it_is_named(described, tmp_path, write_module):
    write_module()
    store_description(tmp_path, described)
    with pytest.raises(ValueError, match="If you know the code and trust it"):
        nt.load(tmp_path, trust=["mine"])


def test_a_float64_model_is_never_rounded(tmp_path):
    model = {"weight": np.array([1 + 1e-12])}
    snapshots.write_model(tmp_path, model, 1)
    for like in (None, model):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            nt.load(tmp_path, like=like)
    with jax.enable_x64(True):
        assert nt.load(tmp_path)["weight"].item() == 1 + 1e-12


def test_a_file_cannot_give_a_class_a_method(tmp_path):
    fields = {"predict": {"function": "jax.nn:relu"}}
    store_description(tmp_path, {"module": "equinox.nn:Identity", "fields": fields})
    with pytest.raises(ValueError, match="a field 'predict'"):
        nt.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("anonymous", "x / 4", "x * 4"),
        ("closure", "scaled(3.0)", "scaled(4.0)"),
        ("jitted", "x % 5", "x % 6"),
        ("named", "** power", "* power"),
        ("named", "power=2", "power=3"),
        ("named", "GAIN = 2.0", "GAIN = 3.0"),
        ("named", "x + 1", "x + 2"),
        ("Net", "self.weight - x", "self.weight + x"),
    ],
)
def test_code_that_has_changed_is_refused(name, old, new, tmp_path, write_module):
    trained = getattr(write_module(), name)
    trained = trained(jnp.array(5.0)) if name == "Net" else trained
    snapshots.write_model(tmp_path, trained, 1)
    more = CODE.replace("    def inner", "    def added(self): ...\n    def inner")
    write_module(f"# Neither a comment nor other code matters.\nweight = 1\n{more}")
    assert nt.load(tmp_path, trust=["mine"])(7.0) == trained(7.0)
    write_module(CODE.replace(old, new))
    with pytest.raises(ValueError, match=rf"mine:{name} may not be .*like=model"):
        nt.load(tmp_path, trust=["mine"])


def test_another_python_goes_by_the_source(tmp_path, write_module, monkeypatch):
    snapshots.write_model(tmp_path, write_module().named, 1)
    monkeypatch.setattr(checksums, "_PYTHON", "cpython-399")
    assert nt.load(tmp_path, trust=["mine"])(1.0) == 8
    write_module(CODE.replace("** power", "* power * 2"))
    with pytest.raises(ValueError, match="may not be"):
        nt.load(tmp_path, trust=["mine"])


def test_without_checksums_only_a_function_of_that_very_name_is_taken(tmp_path, write_module):
    write_module()
    store_description(tmp_path, {"function": "mine:named"})
    assert nt.load(tmp_path, trust=["mine"])(1.0) == 8
    store_description(tmp_path, {"function": "mine:anonymous"})
    with pytest.raises(ValueError, match="like=model"):
        nt.load(tmp_path, trust=["mine"])


def test_the_usual_layers_activations_and_solvers_need_no_trust():
    def layers():
        return [
            eqx.nn.MLP(2, 2, 2, 1, key=KEY),
            eqx.nn.Conv2d(1, 1, 1, key=KEY),
            eqx.nn.GRUCell(1, 1, key=KEY),
            eqx.nn.MultiheadAttention(1, 2, key=KEY),
            eqx.nn.Sequential([eqx.nn.MaxPool2d(2), eqx.nn.AvgPool1d(2), eqx.nn.LayerNorm(2)]),
            eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch"),
            eqx.Partial(jax.nn.leaky_relu, negative_slope=0.2),
        ]

    functions = [jnp.tanh, jnp.sin, jnp.abs, jnp.square, jnp.exp, jnp.float32, jax.lax.erf]
    functions += [jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.silu, jax.nn.identity]
    functions += [nt.zoo.lotka_volterra, nt.zoo.known.dose_in_gut]
    solvers = [diffrax.Dopri8(), diffrax.Kvaerno5(), diffrax.KenCarp4(), diffrax.ImplicitEuler()]
    solvers += [nt.solvers.KrylovKvaerno(), nt.solvers.SplitKenCarp()]
    solvers += [nt.adjoints.Reversible(diffrax.Midpoint()), diffrax.PIDController(1e-3, 1e-6)]
    shapes = eqx.filter_eval_shape(layers)
    arrays = jax.tree.map(lambda x: np.zeros(1) if hasattr(x, "shape") else x, shapes)
    paths = structure.named_code(structure.describe([arrays, functions, solvers, Integrator()]))
    assert len(paths) > 30 and [path for path in paths if not trust.is_known_safe(path)] == []


def test_predict_takes_what_to_trust(tmp_path, write_module, monkeypatch):
    method = (
        "    def predict(self, data):\n"
        "        import pandas\n"
        "        return pandas.DataFrame({'y': [float(self(1.0))]})\n\n"
    )
    mine = write_module(CODE.replace("    def inner", f"{method}    def inner"))
    snapshots.write_model(tmp_path, mine.Net(jnp.array(5.0)), 1)
    monkeypatch.chdir(tmp_path)
    words = ["predict", "run_dir=.", "data.path=rows.csv", "output=out.csv"]
    with pytest.raises(SystemExit, match=r"'trust=\[mine:Net\]' to node-train predict"):
        main(words)
    main([*words, "trust=[mine:Net]"])
    assert (tmp_path / "out.csv").read_text().split() == ["y", "4.0"]


@pytest.mark.parametrize("verb", ["predict", "report"])
def test_opening_a_run_imports_nothing_from_the_current_folder(verb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([verb, "run_dir=."])
    assert str(tmp_path) not in sys.path
