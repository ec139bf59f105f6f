"""The search, on a made-up compiler and device."""

import dataclasses

import numpy as np
import pytest

from node_train.backend.compile_options import PLAIN, CompileOptions, SuitableOptions
from node_train.backend.footprint import WORKING, Footprint
from node_train.planning.search import search
from node_train.planning.sizing import Space, largest_fitting
from node_train.planning.timing import fastest, time_candidate
from node_train.strategies import Solve, Storage
from node_train.strategies.allowed import AllowedStrategies

MIB = 2**20
STATE, SAMPLES, WORKING_STATES = 2**14, 64, 20
STORAGES = {"stages": 3, "activations": 30, "checkpoint": 2}
SOLVE = Solve(
    max_steps=4096,
    adaptive=False,
    state_bytes=STATE,
    dense_jacobian_bytes=0,
    sized_by_max_steps=False,
    saved_states=0,
    throws=False,
    tolerance=None,
    storages=tuple((name, Storage(n * STATE, 0, (3, 0))) for name, n in STORAGES.items()),
    samples=SAMPLES,
    attempts=40,
    accepted=40,
)
AUTO = AllowedStrategies.of("auto")
SPACE = Space(AUTO, AUTO.groups[0], [SOLVE], SuitableOptions(), True, rough_bytes=64 * MIB)


def step_s(candidate):
    parts = SAMPLES / (candidate.samples_at_once or SAMPLES)
    return (1 + candidate.recomputation([SOLVE])) * parts**0.25


@dataclasses.dataclass
class Device:
    """It stores `error` times what a strategy estimates, and has only `real_bytes` in fact."""

    error: float = 1.0
    uncounted_bytes: int = 0
    real_bytes: int = 2**60
    seconds: object = step_s

    def __post_init__(self):
        self.compiled, self.times, self.failed, self.checked = [], {}, [], []

    def __contains__(self, candidate):
        return candidate in self.compiled

    def footprint(self, candidate):
        if candidate not in self:
            self.compiled.append(candidate)
        working = WORKING_STATES * STATE * (candidate.samples_at_once or SAMPLES)
        parts = {WORKING: working + int(self.error * candidate.store_bytes([SOLVE])), "batch": MIB}
        found = Footprint(parts, "cpu", 0, self.uncounted_bytes if self.checked else 0)
        return None if candidate in self.failed else found

    def check_peak(self, candidate):
        self.checked.append(candidate)

    def time(self, candidate):
        if self.footprint(candidate).predicted_bytes > self.real_bytes:
            self.failed.append(candidate)
        else:
            self.times[candidate] = self.seconds(candidate)
        return True

    def compile_times(self):
        return [10.0] * len(self.compiled)


@pytest.mark.parametrize("seed", range(40))
def test_the_winner_fits_with_its_real_peak_and_a_refusal_names_a_budget_that_works(seed):
    rng = np.random.default_rng(seed)
    error, uncounted = rng.uniform(0.5, 3), int(rng.choice([0, 9 * MIB]))
    limit = int(MIB * np.exp(rng.uniform(0, 7)))
    found = search(SPACE, device := Device(error, uncounted), limit)
    needed = device.footprint(found.candidate).needed_bytes
    assert found.fits == (needed <= limit) and device.checked and len(device.compiled) <= 16
    if not found.fits:
        assert search(SPACE, Device(error, uncounted), needed).fits


def test_more_memory_is_never_slower():
    def seconds(limit):
        return step_s(search(SPACE, Device(), limit * MIB).candidate)

    times = [seconds(limit) for limit in (8, 30, 60, 100, 400)]
    assert times == sorted(times, reverse=True) and times[-1] == 1


def test_a_short_run_with_memory_to_spare_compiles_once():
    search(dataclasses.replace(SPACE, calls=10), device := Device(), 2**34)
    assert [candidate.strategy.name for candidate in device.compiled] == ["stages"]


@pytest.mark.parametrize("limit", [1, 4 * MIB, 7 * MIB, 12 * MIB, 30 * MIB, 60 * MIB])
def test_a_refusal_or_a_tight_plan_takes_at_most_three_compilations(limit):
    every = CompileOptions.PRODUCTS | CompileOptions.CHANNELS_LAST
    options = SuitableOptions(every, every) if limit <= 4 * MIB else SuitableOptions()
    found = search(dataclasses.replace(SPACE, options=options, calls=1), device := Device(), limit)
    assert found.fits == (limit > 4 * MIB) and len(device.compiled) <= 3


def test_a_batch_is_split_only_when_it_has_to_be():
    assert search(SPACE, Device(), 12 * MIB).candidate.samples_at_once < SAMPLES
    assert search(SPACE, Device(), 80 * MIB).candidate.samples_at_once is None


@pytest.mark.parametrize(("option_s", "is_taken"), [(0.5, True), (0.95, False)])
def test_a_compile_option_is_taken_only_if_it_is_clearly_faster(option_s, is_taken):
    space = dataclasses.replace(SPACE, options=SuitableOptions(CompileOptions.COMMAND_BUFFERS))
    device = Device(seconds=lambda candidate: option_s if candidate.options else 1)
    assert (search(space, device, 2**34).candidate.options != PLAIN) == is_taken


def test_a_device_that_has_less_than_it_says_gets_a_plan_that_runs():
    found = search(SPACE, device := Device(real_bytes=30 * MIB), 2**34)
    assert device.failed and found.fits and found.candidate in device.times


def test_a_slow_first_call_on_a_gpu_does_not_cost_the_faster_candidate_its_win():
    calls, times = {"slow": iter([0.05] * 9), "fast": iter([0.4] + [0.01] * 9)}, {}
    for name in calls:
        times = time_candidate(name, times, lambda x, _: next(calls[x]), needs_warm_up=True)
    assert fastest(times) == "fast"


@pytest.mark.parametrize("seed", range(30))
def test_the_search_returns_only_what_it_measured_to_fit(seed):
    rng = np.random.default_rng(seed)
    sizes = 100 + np.arange(1000) * rng.uniform(0.5, 4) * rng.uniform(0.8, 1.2, 1000)
    limit, measured = rng.uniform(sizes[1], 1500), []
    found = largest_fitting(
        within=lambda room: int(np.clip(room, 1, 999)),
        estimate=lambda count: count,
        measure=lambda count: measured.append(count) or sizes[count],
        start=(1, sizes[1]),
        limit=limit,
    )
    assert found in measured and sizes[found] <= limit
    assert len(measured) <= 6
