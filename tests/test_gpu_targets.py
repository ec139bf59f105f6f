"""What XLA makes of the description of a GPU that is not here."""

import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest

from node_train.backend.compile_options import CompileOptions, xla_flags
from node_train.backend.gpu import targets as gpu_targets


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs targets")
def test_a_target_takes_a_loop_into_a_command_buffer(tmp_path):
    def loop(x):
        return jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x + jnp.exp(x), x)

    flags = xla_flags(CompileOptions.COMMAND_BUFFERS, "gpu", 1)
    flags |= {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1}
    with gpu_targets.compiling_for("h100"):
        jax.jit(loop).lower(*gpu_targets.load("h100").place([jnp.ones(8)])).compile(flags)
    listings = (path.read_text() for path in tmp_path.glob("*thunk_sequence*.txt"))
    (final,) = [text for text in listings if "kCommandBuffer" in text]
    assert "kWhile" in final and re.findall(r"^\d+: (k\w+)", final, re.M) == ["kCommandBuffer"]
