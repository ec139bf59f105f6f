"""A device that runs out of memory in each phase, and a card's meter. Both are made up."""

import time
import types

import jax
import numpy as np
import pytest
from helpers import decay_batch, decay_loss, decay_model, events, flat, train

import node_train as nt
from node_train.backend import compile_options
from node_train.backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from node_train.backend.gpu.memory import GpuMemory
from node_train.planning.executable import Executable
from node_train.planning.program import Program
from node_train.training.batches import Inputs


def fail_first(monkeypatch, owner, name, when=lambda *args: True, message="RESOURCE_EXHAUSTED"):
    """Makes the first such call of a method raise, and returns the list of those that did."""
    real, failed = getattr(owner, name), []

    def method(*args, **keywords):
        if not failed and when(*args):
            failed.append(args)
            raise jax.errors.JaxRuntimeError(message)
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, method)
    return failed


def plan(**keys):
    def step(model, y0, *, adjoint):
        return jax.grad(lambda y0: decay_loss(model, y0, adjoint=adjoint)[0].mean())(y0)

    args = (decay_model(), decay_batch(0))
    return nt.plan(step, *args, progress=False, **keys), args


def is_candidate(program, traced, *options):
    """Only the search passes flags."""
    return len(options) > 1


def test_a_candidate_that_cannot_be_compiled_gives_way_to_another(monkeypatch):
    fail_first(monkeypatch, Program, "compile", is_candidate)
    found, args = plan(steps=1)
    assert "ran out of memory in compiling stages" in str(found)
    assert np.isfinite(found.step(*args)).all()


def test_a_candidate_that_cannot_be_timed_gives_way_to_another(monkeypatch):
    failed = fail_first(monkeypatch, Program, "least_s", lambda _, executable, *calls: bool(calls))
    found, _ = plan(steps=1)
    assert "ran out of memory in timing stages" in str(found)
    assert found.step.compiled is not failed[0][1].compiled


def test_steps_that_cannot_be_counted_are_left_uncounted(monkeypatch):
    fail_first(monkeypatch, Program, "call")
    assert plan(strategy="stages")[0].solver_steps is None


@pytest.mark.wide
def test_if_nothing_compiles_the_refusal_says_that_the_need_is_unknown(monkeypatch):
    fail_first(monkeypatch, Program, "compile", is_candidate)
    with pytest.raises(nt.BudgetError, match="its need is not known"):
        plan(strategy=nt.adjoints.CheckpointAdjoint(2))


def test_other_runtime_errors_are_not_taken_for_a_lack_of_memory(monkeypatch):
    def fail(program, traced, *options):
        if is_candidate(program, traced, *options):
            raise jax.errors.JaxRuntimeError("INTERNAL: no such kernel")
        return compile(program, traced, *options)

    compile = Program.compile
    monkeypatch.setattr(Program, "compile", fail)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such kernel"):
        plan(strategy="stages")


@pytest.mark.parametrize("is_first", [True, False])
def test_an_option_that_xla_refuses_costs_only_the_candidates_that_have_it(is_first, monkeypatch):
    option = CompileOptions.OWN_REDUCTIONS
    suitable = SuitableOptions(option, option if is_first else PLAIN)
    monkeypatch.setattr(SuitableOptions, "of", lambda *_: suitable)
    monkeypatch.setitem(compile_options._FLAGS, option, {"xla_cpu_scheduler_type": "UNKNOWN"})
    found, args = plan()
    assert found.candidate.options == PLAIN and "XLA failed (INVALID_ARGUMENT" in str(found)
    assert np.isfinite(found.step(*args)).all()


@pytest.mark.wide
@pytest.mark.parametrize("phase", ["compiling", "scoring"])
def test_evaluation_goes_on_in_smaller_pieces(phase, tmp_path, monkeypatch):
    pieces = []

    def measure(model, y0):
        pieces.append(len(y0))
        return {"loss": decay_loss(model, y0, adjoint=None)[0]}

    if phase == "compiling":
        fail_first(monkeypatch, Program, "compile", lambda *_: bool(pieces))
    else:
        fail_first(monkeypatch, Executable, "__call__", lambda *x: not isinstance(x[-1], Inputs))
    data = decay_batch(99)
    result = train(tmp_path, 2, validation=nt.Evaluation(measure, data))
    assert pieces == [8, 4] and result.summary["status"] == "finished"
    expected = float(decay_loss(result.model, data, adjoint=None)[0].mean())
    assert result.summary["metrics"]["validation_loss"] == pytest.approx(expected, rel=1e-5)
    assert len(events(tmp_path, "out_of_memory")) == (phase == "scoring")
    assert np.isfinite(flat(result.model)).all()


def test_a_cards_meter_keeps_planning_apart_from_training():
    stats = {"peak_bytes_in_use": 900, "bytes_in_use": 10}
    meter = GpuMemory([types.SimpleNamespace(memory_stats=lambda: stats)])
    meter.measure_from_here(10)
    assert (meter.planning_peak_bytes, meter.peak_bytes()) == (900, None)

    def step():
        stats["bytes_in_use"] = 300
        time.sleep(0.2)
        stats["bytes_in_use"] = 10

    meter.run(step, is_warm_up=True)
    assert meter.peak_bytes() == 300
    stats["peak_bytes_in_use"] = 950
    meter.pause()
    stats["peak_bytes_in_use"] = 2000
    meter.measure_from_here(10)
    assert (meter.planning_peak_bytes, meter.peak_bytes()) == (2000, 950)
