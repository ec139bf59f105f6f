import gc
import os

import jax
import pytest

from node_train.planning.targets import expect_no_card_without_driver

# Tests spend their time compiling, which these flags make faster. An XLA that does not know a flag
# aborts, hence the version.
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + OLD_EMITTERS)
gc.set_threshold(100_000)  # Speeds up tracing.
expect_no_card_without_driver()
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True)
def private_plan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_TRAIN_CACHE", str(tmp_path / "plan-cache"))


@pytest.fixture
def float64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def data_dir():
    folder = os.environ.get("NODE_TRAIN_DATA")
    if not folder:
        pytest.skip("set NODE_TRAIN_DATA to the folder of benchmark data (docs/results.md)")
    return folder
