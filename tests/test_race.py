"""The timing of candidates, on scripted times."""

import types

from node_train.planning.race import Race


def test_a_slow_first_call_on_a_gpu_does_not_cost_the_faster_candidate_its_win():
    times = {"slow": iter([0.05] * 99), "fast": iter([0.4] + [0.01] * 99)}
    gpu = types.SimpleNamespace(platform="gpu", agreed_max=float, run=lambda x: next(times[x]))
    race = Race(gpu)
    for name in times:
        race.enter(name, name)
    assert race.winner() == "fast"
