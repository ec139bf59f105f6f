"""The examples, trained in full, learn what they set out to."""

import pytest
from helpers import lines

import node_train as nt
from examples import latent_ode, neural_cde, neural_sde


@pytest.mark.release
def test_the_latent_ode_logs_its_terms_and_beats_the_mean(tmp_path):
    scores = latent_ode.main(run_dir=tmp_path)
    assert scores["test_mse"] < 0.25 * scores["test_mse_of_mean"]
    last = lines(tmp_path / "steps.jsonl")[-1]
    assert sorted(last["metrics"]) == ["kl", "reconstruction"]
    assert sum(last["metrics"].values()) == pytest.approx(last["loss"], abs=1e-3)
    assert type(nt.load(tmp_path)).__name__ == "LatentOde"


@pytest.mark.release
def test_the_cde_classifies_new_irregular_series():
    assert neural_cde.main()["test_accuracy"] >= 0.95


@pytest.mark.release
def test_the_sde_recovers_the_stationary_variance():
    found = neural_sde.main()
    assert found["variance"] == pytest.approx(found["true_variance"], rel=0.1)
