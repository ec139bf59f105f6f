"""`node-train evaluate`, `predict` and `nt.load` on the runs of other experiments."""

import json
import re
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, ROOT

import node_train as nt
from node_train.cli import main
from node_train.cli.predict import _as_cells
from node_train.runs.snapshots import read, read_model

RNG = np.random.default_rng(0)


def evaluated(capsys, *keys):
    capsys.readouterr()
    main(["evaluate", *keys])
    return {k: float(x) for k, x in re.findall(r"^(\w+): (\S+)$", capsys.readouterr().out, re.M)}


@pytest.mark.wide
def test_a_field_is_scored_again_and_a_config_cannot_choose_what_is_run(tmp_path, capsys):
    main(["train", *QUICK, "steps=2", f"run_dir={tmp_path}"])
    stored = json.loads((tmp_path / "summary.json").read_text())["metrics"]
    assert evaluated(capsys, f"run_dir={tmp_path}") == pytest.approx(stored, rel=1e-3)
    assert evaluated(capsys, f"run_dir={tmp_path}", "solver.dt=2") != pytest.approx(
        stored, rel=1e-2
    )
    for key, message in {"data.path=a.npz": "reads no file", "snapshot=7": r"steps \[2\]"}.items():
        with pytest.raises(SystemExit, match=message):
            main(["evaluate", f"run_dir={tmp_path}", key])
    config = json.loads((tmp_path / "config.json").read_text())
    config["solver"]["solver"] = {"_target_": "os.getcwd"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=r"names the code 'os\.getcwd'"):
        main(["evaluate", f"run_dir={tmp_path}"])


@pytest.mark.wide
def test_a_classifier_keeps_its_labels_and_its_scaling_on_new_data(tmp_path, capsys):
    y = np.tile([3, 5, 9], 20)
    x = RNG.normal(size=(60, 6)) + y[:, None]
    np.savez(tmp_path / "a.npz", x=x, y=y)
    np.savez(tmp_path / "new.npz", x=x[y > 3], y=y[y > 3])
    keys = ["model=none", "solver=euler", "steps=30", f"run_dir={tmp_path}/run"]
    main(["train", "experiment=classify", f"data.path={tmp_path}/a.npz", *keys])
    model = nt.load(tmp_path / "run")
    exported = jax.export.export(jax.jit(jax.vmap(model)))(new := jnp.asarray(x[y > 3]))
    expected = -jax.nn.log_softmax(exported.call(new))[np.arange(40), np.tile([1, 2], 20)].mean()
    found = evaluated(capsys, keys[-1], f"data.path={tmp_path}/new.npz")
    assert found["test_loss"] == pytest.approx(float(expected), rel=1e-3)
    np.savez(tmp_path / "a.npz", x=x + 1, y=y)
    with pytest.raises(SystemExit, match="has changed since training"):
        main(["evaluate", keys[-1]])


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/stored").rglob("step-*.safetensors")), ids=lambda x: x.parts[-3]
)
def test_the_snapshots_of_earlier_releases_load(path, tmp_path):

    tensors, metadata = read(path)
    if "structure" not in metadata:
        with pytest.raises(ValueError, match="Load its run_dir"):
            nt.load(path)
        return
    with jax.enable_x64(any(x.dtype == np.float64 for x in tensors.values())):
        found, best = nt.load(shutil.copy(path, tmp_path)), nt.load(path.parents[1])
    assert type(found) is type(best)
    if read_model(path.parents[1])[1]["step"] == metadata["step"]:
        assert eqx.tree_equal(found, best)


TABLES = {
    "0,1\n1,2\n": pd.DataFrame([[1, 2]]),
    "a,'=b\n1,'=c\n": pd.DataFrame({"a": [1], "=b": ["=c"]}),
    "t,y\n0.5,3\n": pd.Series([3], pd.Index([0.5], name="t"), name="y"),
    "a,a\n1,2\n3,'@x\n": pd.DataFrame(
        [[3, "@x"]], columns=pd.MultiIndex.from_product([["a"], [1, 2]])
    ),
}


@pytest.mark.parametrize("expected", TABLES)
def test_predict_writes_any_table(expected):
    assert _as_cells(TABLES[expected]).to_csv(index=False, lineterminator="\n") == expected
