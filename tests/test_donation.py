"""On a card, training overwrites its state. Here the CPU is told that it is one."""

import gc
import threading

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, decay_batch, decay_loss, events, flat, losses, train

import node_train as nt
from node_train.adjoints.step_limit import StepLimitAdjoint
from node_train.backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from node_train.planning.executable import Executable
from node_train.planning.program import Program
from node_train.training import backup, devices, run_memory, runner
from node_train.training.batches import Inputs
from node_train.training.state import TrainState

MODEL = nt.zoo.mlp_field(2, key=KEY, width=8, depth=2)
FIRST_WEIGHTS = flat(MODEL)


@pytest.fixture
def as_card(monkeypatch):
    """Call it to make the runs that follow behave as on a card."""
    start = devices.Devices.__init__

    def as_accelerator(self, *args):
        start(self, *args)
        self.is_accelerator = True

    def switch():
        monkeypatch.setattr(devices.Devices, "__init__", as_accelerator)
        monkeypatch.setattr(run_memory, "_LEAST_DONATED_BYTES", 0)
        # The host's copy is then several calls old when it is needed.
        monkeypatch.setattr(backup, "_COPY_SHARE", 1e-9)

    return switch


def fail_after_consuming(monkeypatch, step, message):
    call, failed = Executable.__call__, []

    def consuming(self, *args):
        result = call(self, *args)
        is_update = isinstance(args[-1], Inputs) and isinstance(result, tuple)
        if is_update and not failed and int(np.asarray(args[-1].control)[0, 0, 0]) == step:
            assert backup.is_lost(args[0])
            failed.append(step)
            raise jax.errors.JaxRuntimeError(message)
        return result

    monkeypatch.setattr(Executable, "__call__", consuming)
    return failed


@pytest.mark.wide
def test_skips_validation_on_step_and_resuming_give_what_they_do_without(tmp_path, as_card):
    def batches(step):
        return decay_batch(step) * (np.nan if step == 3 else 1)

    def measure(model, y0):
        # Training makes this worse, so the best model is an early one.
        return {"loss": -decay_loss(model, y0, adjoint=None)[0]}

    seen = []
    trainable = jax.tree.map(lambda x: eqx.is_array(x) and x.shape != (8, 8), MODEL)
    keys = {"model": MODEL, "batches": batches, "trainable": trainable, "validate_every": 2}
    keys["validation"] = nt.Evaluation(measure, decay_batch(99))
    expected = train(tmp_path / "kept", 8, **keys)
    as_card()
    train(tmp_path / "donated", 4, on_step=lambda row, model: seen.append(model), **keys)
    found = train(tmp_path / "donated", 8, resume=True, **keys)

    assert found.plan.parts["outputs"] < expected.plan.parts["outputs"] / 2
    assert found.plan.host_bytes > 0 and "snapshot buffers" not in found.plan.parts
    assert losses(tmp_path / "donated") == losses(tmp_path / "kept")
    assert found.summary["best_step"] == 2
    for model in (found.model, nt.load(tmp_path / "donated"), seen[1], seen[2]):
        np.testing.assert_array_equal(flat(model), flat(expected.model))
    np.testing.assert_array_equal(flat(found.optimizer_state), flat(expected.optimizer_state))
    np.testing.assert_array_equal(flat(MODEL), FIRST_WEIGHTS)


@pytest.mark.wide
def test_a_state_that_is_lost_with_the_memory_is_computed_again(tmp_path, as_card, monkeypatch):
    keys = {"model": MODEL, "batches": lambda step: np.tile(decay_batch(step), (512, 1))}
    expected = train(steps=7, **keys)
    as_card()
    failed = fail_after_consuming(monkeypatch, 5, "RESOURCE_EXHAUSTED")
    found = train(tmp_path, 7, **keys)
    assert failed and len(events(tmp_path, "out_of_memory")) == 1 and len(losses(tmp_path)) == 7
    np.testing.assert_allclose(flat(found.model), flat(expected.model), atol=1e-5)


@pytest.mark.wide
def test_the_last_good_state_is_saved_after_any_other_failure(tmp_path, as_card, monkeypatch):
    expected = train(steps=4, model=MODEL)
    as_card()
    fail_after_consuming(monkeypatch, 5, "INTERNAL: a check in the loss failed")
    with pytest.raises(jax.errors.JaxRuntimeError, match="a check in the loss"):
        train(tmp_path, 7, model=MODEL)
    np.testing.assert_array_equal(flat(nt.load(tmp_path)), flat(expected.model))


@pytest.mark.wide
def test_an_update_that_ran_into_max_steps_is_made_again(as_card):
    def loss(model, y0, *, adjoint):
        def field(t, y, args):
            return 9 * y[::-1] * jnp.array([1.0, -1]) + model(t, y)

        keys = {"solver": diffrax.Bosh3(), "rtol": 1e-3, "max_steps": 16, "throw": False}
        solution = nt.solve(field, y0, [0, 1], batched=True, adjoint=adjoint, **keys)
        return jnp.mean(solution.ys**2), solution

    keys = {"model": MODEL, "loss": loss, "max_steps_ceiling": 256, "optimizer": optax.sgd(0.1)}
    as_card()
    found = train(steps=1, **keys)
    assert found.summary["skipped_steps"] == 0 and found.plan.max_steps > 16

    def roomy(model):
        return loss(
            model,
            decay_batch(1),
            adjoint=StepLimitAdjoint(nt.adjoints.CheckpointAdjoint(), least=256),
        )[0]

    change = -0.1 * flat(eqx.filter_jit(eqx.filter_grad(roomy))(MODEL))
    np.testing.assert_allclose(flat(found.model) - FIRST_WEIGHTS, change, atol=1e-4)


@pytest.mark.release
def test_a_resume_holds_no_more_on_the_device_than_a_fresh_run(tmp_path, as_card, monkeypatch):
    def measure(model, y0):
        return {"loss": decay_loss(model, y0, adjoint=None)[0]}

    def copies():
        gc.collect()
        return len({x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (8, 8)})

    def counting(self, tree):
        counts.append(copies())
        placed = replicate(self, tree)
        counts.append(copies())
        return placed

    keys = {"model": MODEL, "validation": nt.Evaluation(measure, decay_batch(99))}
    as_card()
    train(tmp_path, 2, **keys)
    counts, before, replicate = [], copies(), devices.Devices.replicate
    monkeypatch.setattr(devices.Devices, "replicate", counting)
    train(tmp_path, 2, resume=True, **keys)
    # The weights and Adam's two moments, with neither the fresh state nor the best model.
    assert [count - before for count in counts[:2]] == [0, 3]


@pytest.mark.wide
def test_a_lost_state_is_computed_from_the_batches_as_they_were(as_card, monkeypatch):
    """The host's batches are kept, and a loader may have filled its array again since."""
    buffer = np.zeros((8, 2), np.float32)

    def batches(step):
        buffer[:] = decay_batch(step)
        return buffer

    expected = train(steps=7, model=MODEL, batches=lambda step: batches(step).copy())
    as_card()
    monkeypatch.setattr(runner.Runner, "_shrink", lambda *_: None)
    failed = fail_after_consuming(monkeypatch, 5, "RESOURCE_EXHAUSTED")
    found = train(steps=7, model=MODEL, batches=batches)
    assert failed
    np.testing.assert_allclose(flat(found.model), flat(expected.model), atol=1e-6)


def test_a_batch_reaches_the_card_only_between_calls(as_card, monkeypatch):
    share_out, threads = devices.Devices.share_out, []

    def noting(self, tree):
        threads.append(threading.current_thread())
        return share_out(self, tree)

    as_card()
    monkeypatch.setattr(devices.Devices, "share_out", noting)
    found = train(steps=4, model=MODEL)
    assert len(threads) >= 4 and set(threads) == {threading.current_thread()}
    assert "prefetched batches" not in found.plan.parts


def test_a_batch_that_finds_no_room_makes_the_plan_smaller(as_card, monkeypatch):
    placed, shrunk = Inputs.placed, []

    def crowded(self, devices):
        if self.steps[0] == 3 and not shrunk:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return placed(self, devices)

    as_card()
    monkeypatch.setattr(Inputs, "placed", crowded)
    monkeypatch.setattr(runner.Runner, "_shrink", lambda *_: shrunk.append(True))
    assert train(steps=4, model=MODEL).summary["status"] == "finished" and shrunk


@pytest.mark.wide
def test_a_command_buffer_that_cannot_be_captured_ends_no_run(tmp_path, as_card, monkeypatch):
    buffers, compile, call = CompileOptions.COMMAND_BUFFERS, Program.compile, Executable.__call__
    captured = []

    def noting(program, traced, options=PLAIN, *more):
        executable = compile(program, traced, options, *more)
        captured.extend([executable.compiled] * (buffers in options))
        return executable

    def capturing(self, *args):
        result = call(self, *args)
        # Only the update of the first shape can be captured.
        is_first = isinstance(result, tuple) and args[-1].samples == 8
        if self.compiled in captured and not is_first:
            raise jax.errors.JaxRuntimeError("INTERNAL: stream capture failed")
        return result

    def measure(model, y0):
        return {"loss": decay_loss(model, y0, adjoint=None)[0]}

    keys = {"model": MODEL, "strategy": "stages", "validate_every": 1}
    keys["validation"] = nt.Evaluation(measure, decay_batch(99))
    keys["batches"] = [decay_batch(1), decay_batch(2), decay_batch(3)[:4]]
    train(tmp_path / "plain", 3, **keys)
    as_card()
    monkeypatch.setattr(SuitableOptions, "of", lambda *_: SuitableOptions(buffers, buffers))
    monkeypatch.setattr(Program, "compile", noting)
    monkeypatch.setattr(Executable, "__call__", capturing)
    found = train(tmp_path / "card", 3, **keys)
    assert "stream capture failed" in str(events(tmp_path / "card", "plan"))
    assert found.plan.candidate.options == PLAIN
    np.testing.assert_allclose(losses(tmp_path / "card"), losses(tmp_path / "plain"), rtol=1e-5)


def test_only_time_or_large_batches_make_the_host_copy_the_state_again(monkeypatch):
    monkeypatch.setattr(backup, "_COPY_SHARE", 1e-12)
    kept, state = backup.HostBackup(), TrainState([jnp.ones(2)], [], [], [], [])
    for batch_bytes, expected in [(8, 500), (2**29, 1)]:
        for _ in range(500):
            kept.before_call(state)
            kept.after_call(Inputs(np.broadcast_to(np.int8(0), batch_bytes), np.zeros(0), ""))
        assert len(kept.calls) == expected
