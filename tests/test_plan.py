import importlib.util
import subprocess
import sys
import types

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

import node_train as nt
from node_train.backend.gpu import targets as gpu_targets
from node_train.planning import budget as budgets

MIB = 2**20
RATE, STATE = jnp.array(0.5), np.linspace(0, 1, 2**16, dtype=np.float32)


def end(rate, y0, adjoint, **options):
    options = {"dt": 0.025, "solver": diffrax.Heun(), "max_steps": 128} | options
    return nt.solve(
        lambda t, y, a: jnp.sin(a * y), y0, [0, 1], args=rate, adjoint=adjoint, **options
    ).ys[-1]


def step(rate, y0, *, adjoint):
    return jax.grad(lambda rate: end(rate, y0, adjoint).mean())(rate)


def plan(fn=step, *args, **options):
    return nt.plan(fn, *(args or (RATE, STATE)), progress=False, **options)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (1000, 1000),
        (2e9, 2 * 10**9),
        ("8GiB", 8 * 2**30),
        (" 500 mb ", 5 * 10**8),
        ("1.5KiB", 1536),
        ("50%", 500),
        ("auto", 900),
    ],
)
def test_budgets_are_read_as_written(text, size):
    assert budgets.parse_budget(text, lambda: 1000) == size


@pytest.mark.parametrize(
    "text", [0, -5, 0.5, True, None, "", "8G", "lots", "0%", "150%", "1,5GB", float("nan")]
)
def test_a_bad_budget_is_refused_before_the_step_is_traced(text):
    with pytest.raises(ValueError, match="Cannot read the budget"):
        plan(lambda x, *, adjoint: pytest.fail("traced"), RATE, budget=text)


def test_free_memory_on_a_gpu_is_what_its_allocator_has_left():
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 900, "bytes_in_use": 200})
    assert budgets.free_bytes(gpu) == 700


@pytest.mark.wide
def test_the_minimum_works_and_every_budget_gives_the_same_gradient():
    with pytest.raises(
        nt.BudgetError, match=r"needs at least .* Largest parts: working memory"
    ) as refused:
        plan(budget=1000)
    least = refused.value.minimum_bytes
    # Where a measured peak sets the least budget, that has room for the next to come out higher.
    with pytest.raises(nt.BudgetError):
        plan(budget=least - MIB)
    expected = jax.jit(lambda: step(RATE, STATE, adjoint=diffrax.RecursiveCheckpointAdjoint(128)))()
    plans = [plan(budget=size, steps=1) for size in (least, least + 3 * MIB, 256 * MIB)]
    for found in plans:
        assert found.predicted_bytes + found.margin_bytes <= found.budget_bytes
        assert relative_error(found.step(RATE, STATE), expected) < 1e-5
    assert plans[0].recomputation > plans[1].recomputation > plans[2].recomputation == 0
    assert "Warning" in str(plans[0]) and "Warning" not in str(plans[2])


@pytest.mark.newest
def test_the_count_covers_the_steps_taken_and_not_all_that_would_fit():
    ample, tight = (plan(budget=size, strategy="checkpoint") for size in ("1GiB", "16MiB"))
    assert isinstance(ample.adjoint, diffrax.RecursiveCheckpointAdjoint)
    assert (ample.max_steps, ample.solver_steps, ample.checkpoints) == (128, 40, 40)
    assert 4 < tight.checkpoints < 40 and tight.compilations <= 4
    assert tight.predicted_bytes <= 16 * MIB


def test_a_batch_and_a_second_solve_count_against_the_budget():
    def two(rate, y0, *, adjoint):
        def loss(rate):
            ends = jax.vmap(lambda y: end(rate, y, adjoint))(y0)
            return end(rate, ends[0], adjoint, max_steps=300, dt=0.01).mean() + ends.mean()

        return jax.grad(loss)(rate)

    found = plan(two, RATE, STATE.reshape(4, -1), budget="12MiB", strategy="stages")
    memory = found.step.compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes <= 12 * MIB
    assert [(s.samples, s.attempts) for s in found.solves] == [(4, 40), (1, 100)]


@pytest.mark.wide
def test_closed_over_arrays_count():
    table = jnp.arange(2.0**21)

    def closing(rate, *, adjoint):
        return step(rate, table[(rate * 100).astype(int)], adjoint=adjoint)

    with pytest.raises(nt.BudgetError, match="shrink the largest part: closed-over arrays"):
        plan(closing, RATE, budget="6MiB", checkpoints=2)


def test_donation_is_opt_in_and_planning_spares_the_callers_arrays():
    def update(rate, y0, *, adjoint):
        return y0 + step(rate, y0[:2], adjoint=adjoint)

    state = jnp.asarray(STATE)
    kept, donated = (plan(update, RATE, state, strategy="stages", donate=d) for d in ((), (1,)))
    assert kept.predicted_bytes - donated.predicted_bytes == pytest.approx(state.nbytes, rel=0.05)
    np.testing.assert_array_equal(kept.step(RATE, state), donated.step(RATE, state.copy()))


def test_auto_times_its_candidates_once_and_then_remembers(capsys):
    first = nt.plan(step, RATE, STATE[:8], budget="64MiB")
    assert "takes" in capsys.readouterr().err and "Timed:" in str(first)
    again = plan(step, RATE, STATE[:8], budget="64MiB")
    assert again.adjoint == first.adjoint and "remembered" in str(again)
    assert again.compilations == 2 < first.compilations <= 6


def test_what_only_checkpoints_can_do_is_named_in_the_plan():
    def step(rate, *, adjoint):
        def loss(rate):
            saveat = diffrax.SaveAt(t1=True, solver_state=True)
            options = {"saveat": saveat, "dt": 0.1, "adjoint": adjoint}
            return nt.solve(lambda t, y, a: -a * y, 1.0, [0, 0.5], args=rate, **options).ys[0]

        return jax.grad(loss)(rate)

    found = plan(step, RATE)
    assert found.strategy == "checkpoint" and "state" in found.notes[0]
    assert found.step(RATE) == pytest.approx(-0.5 * np.exp(-0.25), rel=1e-4)


@pytest.mark.wide
def test_a_dense_jacobian_is_blamed_and_the_remedy_named():
    def implicit(rate, y0, *, adjoint):
        options = {"solver": diffrax.Kvaerno3(), "dt": None}
        return end(rate, y0, adjoint, **options)

    with pytest.raises(nt.BudgetError, match=r"dense Jacobians of 4.0 MiB.*KrylovKvaerno"):
        plan(implicit, RATE, STATE[:1024], budget="4MiB")


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda rate: 0, {}, "too many positional arguments"),
        (step, {"strategy": "fast"}, "Unknown strategy 'fast'"),
        (step, {"checkpoints": 0}, "whole number from 1"),
        (step, {"target": "voodoo2"}, "Unknown target"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(fn, **options)


@pytest.mark.wide
@pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the targets extra"
)
def test_a_captured_description_plans_for_a_card_that_is_not_here(tmp_path):
    card = types.SimpleNamespace(
        compute_capability="8.6",
        device_kind="Some card",
        core_count=82,
        shared_memory_per_block_optin=101_376,
        memory_stats=lambda: {"bytes_limit": 18 * 2**30},
    )
    (tmp_path / "target.txt").write_text(gpu_targets.capture(card))
    found = plan(budget="50%", target=str(tmp_path / "target.txt"))
    assert (found.device, found.budget_bytes) == ("Some card", 9 * 2**30)
    assert found.predicted_bytes > 40 * STATE.nbytes and "compile-time estimate" in str(found)


def test_importing_the_package_starts_no_backend_and_no_hydra():
    code = (
        "import sys, jax, node_train; assert 'hydra' not in sys.modules;"
        # This is refused once a backend has started.
        "jax.config.update('jax_num_cpu_devices', 3)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.wide
def test_a_numpy_argument_and_its_copy_both_count_on_a_cpu():
    def step(y0, *, adjoint):
        def loss(y0):
            return nt.solve(lambda t, y, args: -y, y0, [0, 1], adjoint=adjoint).ys.sum()

        return jax.grad(loss)(y0)

    y0 = np.ones(1000, np.float32)
    host, device = (nt.plan(step, x, checkpoints=2) for x in (y0, jnp.array(y0)))
    assert host.predicted_bytes - device.predicted_bytes == y0.nbytes
