import gc
import os
import shutil
import tempfile

import jax
import pytest

# Tests spend their time compiling, which these flags make faster. An XLA that does not know a flag
# aborts, hence the version.
OLD_EMITTERS = " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + OLD_EMITTERS)
gc.set_threshold(100_000)  # Speeds up tracing.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)


def pytest_configure(config):
    """Many tests compile the same step, so the workers and their commands share the results."""
    # Tiny fits on made-up data draw cautions, which pytest lists. Other warnings are errors.
    config.addinivalue_line("filterwarnings", "default::node_train.cautions.Caution")
    if not hasattr(config, "workerinput"):
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    # JAX locks the folder only if it has a size to keep to.
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(2**31)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_compilation_cache_max_size", 2**31)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        cases = item.get_closest_marker("wide_cases")
        if cases and item.callspec.id.startswith(cases.args):
            item.add_marker("wide")


@pytest.fixture(autouse=True)
def plan_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NODE_TRAIN_CACHE", str(folder := tmp_path_factory.mktemp("plans")))
    return folder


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
