import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.measure.stats import Durations, Interval, LoopStats

TIMES = st.lists(st.floats(0, 1e5), min_size=1, max_size=200)


@given(TIMES, st.sampled_from([0.5, 0.95]))
def test_quantiles_are_within_one_percent_and_totals_exact(times, share):
    durations = Durations()
    durations.extend(times[:1])
    if times[1:]:
        durations.extend(times[1:])
    exact = sorted(times)[math.ceil(share * len(times)) - 1]
    assert durations.quantile(share) == pytest.approx(exact, rel=0.01, abs=1e-8)
    assert (durations.total_s, durations.spread().max_s) == (pytest.approx(sum(times)), max(times))


@given(TIMES, st.integers(1, 20))
def test_no_step_falls_between_two_readings(times, every):
    stats, read_s = LoopStats(), 0.0
    interval = Interval(stats)
    for number, seconds in enumerate(times, 1):
        stats.add(seconds, seconds + 1, 1, False)
        if number % every == 0 or number == len(times):
            read_s += interval.steps * interval.read()["data_time"]
    assert read_s == pytest.approx(sum(times))
