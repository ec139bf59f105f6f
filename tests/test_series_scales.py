"""What the search reads off a record, on signals whose time scales and noise are known."""

import numpy as np
import pytest

from node_train.identification.least_squares import scales
from node_train.identification.readers import SeriesData
from node_train.identification.scaling import Scaling


def record(values, noise=0.0):
    rows = len(values)
    seen = values + np.random.default_rng(0).normal(0, noise * values.std(), rows)
    bounds, times = np.array([0, rows]), np.arange(rows, dtype=float)
    records = SeriesData(("",), bounds, times, seen[:, None], np.zeros((rows, 0)), ("y",), ())
    return records, Scaling.fit(records, log=False)


def wave(period, rows=20_000):
    return np.sin(2 * np.pi * np.arange(rows) / period)


@pytest.mark.parametrize("period", [20, 200, 2000])
def test_a_free_swing_opens_with_about_a_period_at_any_sampling_rate(period):
    assert 0.4 * period < scales.opening_rows(*record(wave(period), 0.01)) < 1.1 * period


def test_windows_are_shortened_only_where_the_output_bends_above_its_noise():
    position = wave(10_000) + 0.02 * wave(300)
    quiet, noisy = record(position, 1e-4), record(position, 0.2)
    assert scales.rows_of_a_bend(*quiet) < 300
    assert scales.rows_of_a_bend(*noisy) == scales.rows_of_a_swing(*noisy) > 4000


def test_noise_is_measured_across_gaps_and_is_not_mistaken_for_a_coarse_signal():
    records, scaling = record(wave(2000), 0.05)
    records.observed[500:3000] = np.nan
    assert scales.noise(records, scaling) == pytest.approx(0.05, rel=0.05)
    assert scales.noise(*record(wave(8), 0.05)) == 0
