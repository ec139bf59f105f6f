"""Each diagnosis appears on a real run that has its fault, and none on a healthy one."""

import dataclasses
import html.parser
import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import train

import node_train as nt
from node_train.report import write_report
from node_train.report.diagnoses import diagnose
from node_train.report.run import Run


def loss(model, batch, *, adjoint):
    def one(y0, rate, jumps):
        def field(t, y, _):
            square_wave = jumps * jnp.sign(jnp.sin(20 * t))
            return (
                rate * y[::-1] * jnp.array([[1.0], [-1]]) + model["gain"] * jnp.sin(y) + square_wave
            )

        options = {"rtol": model["tolerance"], "atol": model["tolerance"], "throw": False}
        return nt.solve(field, y0, [0, 1], solver=diffrax.Bosh3(), adjoint=adjoint, **options)

    solution = jax.vmap(one)(*batch)
    return jnp.mean(solution.ys**2), solution


def run(folder, *, width=1024, rate=lambda step: 4, jumps=0, tolerance=1e-4, wait_s=0, **options):
    def batches(step):
        time.sleep(wait_s)
        ones = np.ones(4)
        return np.ones((4, 2, width)), rate(step) * ones, jumps * ones

    model = {"gain": jnp.array(0.1), "tolerance": tolerance}
    train(folder, 16, model=model, loss=loss, batches=batches, optimizer=optax.sgd(1e-4), **options)
    return Run.read(folder)


FAULTS = {
    "Waiting for data": {"wait_s": 0.1, "width": 8},  # A slow step would hide the wait.
    "Recomputation": {"strategy": nt.adjoints.ReplayAdjoint("stages", 1, 1, 1), "width": 8},
    "Rising step counts": {"rate": lambda step: 2 + step},
    "Many rejected steps": {"jumps": 20, "rate": lambda step: 1},
    "One hard sample": {"rate": lambda step: np.array([1, 1, 40, 1]), "strategy": "checkpoint"},
    "Loose tolerances": {"tolerance": 0.5, "rate": lambda step: 1, "width": 2**15},
}


@pytest.mark.wide_cases(
    "Rising step counts", "Many rejected steps", "One hard sample", "Loose tolerances"
)
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named(cause, tmp_path):
    assert cause in [finding.cause for finding in diagnose(run(tmp_path, **FAULTS[cause]))]


def test_tf32_is_named_only_on_a_card_and_only_if_it_was_asked_for(tmp_path):
    with jax.default_matmul_precision("tensorfloat32"):
        found = run(tmp_path, width=8, rate=lambda step: 20)

    def is_named(**changes):
        altered = dataclasses.replace(found, plan=dataclasses.replace(found.plan, **changes))
        return "TF32 products" in [finding.cause for finding in diagnose(altered)]

    assert is_named(device="NVIDIA H100") and not is_named()
    assert not is_named(device="NVIDIA H100", matmul_precision=None)


@pytest.mark.wide
def test_dispatch_overhead_is_named_until_updates_share_a_call(tmp_path):
    def trivial(rate, y0, *, adjoint):
        options = {"dt": 1.0, "solver": diffrax.Euler(), "saveat": diffrax.SaveAt(t1=True)}
        solution = nt.solve(
            lambda t, y, _: rate * y, y0, [0, 1], adjoint=adjoint, throw=False, **options
        )
        return solution.ys[0] ** 2, solution

    def causes(updates):
        folder, keys = tmp_path / str(updates), {"model": jnp.ones(()), "batches": [np.ones(2)]}
        train(folder, 200, loss=trivial, updates_per_call=updates, **keys)
        return [finding.cause for finding in diagnose(Run.read(folder))]

    assert "Dispatch overhead" in causes(1) and "Dispatch overhead" not in causes(25)


@pytest.mark.wide
def test_a_healthy_run_has_no_findings_and_its_page_keeps_names_as_text(tmp_path):
    name, folder = "<script>alert('$x^$')</script>", tmp_path / "<b>run"
    healthy = run(folder, width=2**13, config={"note": name})

    def causes(compile_s):
        summary = dataclasses.replace(healthy.summary, compile_s=compile_s)
        return [
            finding.cause for finding in diagnose(dataclasses.replace(healthy, summary=summary))
        ]

    assert causes(2.0) == [] and causes(600.0) == ["Compilation"]
    parts = healthy.time_parts()
    assert sum(s for part, s in parts.items() if "derived" in part) == pytest.approx(
        healthy.steps.step_s.sum()
    )

    tags, sources, text = [], [], []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append(tag)
            sources.extend(value for key, value in attrs if key in ("src", "href"))

        def handle_data(self, data):
            text.append(data)

    Reader().feed(write_report(folder)[0].read_text())
    assert not {"script", "b"} & set(tags) and name in "".join(text)
    assert len(sources) == len(list(folder.glob("plots/*.png"))) == 7
    assert all(source.startswith("data:image/png") for source in sources)
