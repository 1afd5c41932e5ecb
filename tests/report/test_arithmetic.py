"""The arithmetic behind findings and comparisons, with no run."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_dataperf.measure.records import Profile, Site, Workers
from lightning_dataperf.measure.sampling.worker_usage import MemoryReading, steady_growth
from lightning_dataperf.measure.stats import MAX_BINS, LoopStats
from lightning_dataperf.report.diagnosis import comparison
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.diagnosis.wording import DOING
from lightning_dataperf.report.schema import Report
from tests import reports

seconds = st.just(0.0) | st.floats(1e-6, 10)
sites = st.builds(
    Site,
    st.sampled_from(list(DOING)),
    st.sampled_from([None, "a.py:1 f", "a.py:2 f", "b.py:1 g"]),
    in_worker=st.booleans(),
    starts_epoch=st.booleans(),
    **dict.fromkeys(("cpu_s", "blocked_s", "queued_s"), seconds),
)
workers = st.builds(Workers, st.integers(0, 8), st.integers(0, 40), seconds, st.integers(1, 8), st.booleans())


@given(st.lists(st.tuples(seconds, seconds, st.booleans()), min_size=1, max_size=40), st.lists(sites), workers)
def test_findings_never_explain_more_than_the_wait_and_survive_saving(steps, sites, workers):
    stats = LoopStats()
    for number, (data_s, compute_s, starts) in enumerate(steps):
        stats.add(data_s, data_s + compute_s, 1, starts or not number)
    report = Report({"train": stats.report()}, profiles={"train": Profile(100, sites, workers=workers)}, cores=2.0)
    report.findings.extend(findings(report))
    assert report.findings
    assert sum(finding.lost_s for finding in report.findings) <= report.data_s * 1.0001
    assert all(0 <= finding.max_gain_s <= report.data_s * 1.0001 for finding in report.findings)
    assert msgspec.convert(report.to_dict(), Report) == report


@given(st.integers(1, 3000))
def test_the_timeline_is_bounded_and_loses_no_time(steps):
    loop = reports.loop(steps=steps)
    bins = len(loop.timeline.step_s)
    assert bins <= MAX_BINS and (bins - 1) * loop.timeline.steps_per_bin < steps <= bins * loop.timeline.steps_per_bin
    assert (sum(loop.timeline.data_s), sum(loop.timeline.step_s)) == pytest.approx((loop.data_s, loop.wall_s), abs=1e-3)


@pytest.mark.parametrize(("steps", "jitter"), [(20, 0.3), (200, 1.0)])
def test_noise_alone_is_rarely_a_regression_and_a_threefold_step_nearly_always_is(steps, jitter):
    def regresses(seed, **change):
        runs = [reports.report(steps=steps, jitter=jitter, seed=seed + 1000)]
        runs.append(reports.report(steps=steps, jitter=jitter, seed=seed, **change))
        return bool(comparison.regressions(comparison.compare(runs)))

    assert sum(regresses(seed) for seed in range(100)) <= 2
    assert sum(regresses(seed, compute_s=0.28) for seed in range(100)) >= 98


@pytest.mark.parametrize(
    ("megabytes", "growth"),
    [([10, 90, 170, 250], 240), ([10, 400, 400, 400], 0), ([10, 200, 20, 250, 400], 0), ([10, 20, 30, 40], 0), ([], 0)],
    ids=["steady", "one buffer", "comes and goes", "small", "unread"],
)
def test_only_steady_growth_of_memory_counts(megabytes, growth):
    assert steady_growth([MemoryReading(size << 20, size << 20, work_s) for work_s, size in enumerate(megabytes)]) == (
        growth << 20,
        0,
    )


def test_a_line_that_queues_as_it_wakes_is_not_short_of_cpu():
    line = ("data.py:9 __getitem__", "time.sleep")
    sites = [Site("read", *line, blocked_s=2.0), Site("transform", *line, cpu_s=0.1, queued_s=2.9)]
    report = reports.report(data_s=0.5)
    report.profiles["train"] = Profile(stacks=100, sites=sites)
    assert [(each.code, each.stage, round(each.share, 2)) for each in findings(report)] == [("io_bound", "read", 0.98)]


def test_sampling_rests_once_the_wait_has_gone_and_wakes_if_it_returns():
    stats, seen = LoopStats(), []
    for data_s in (1.0, 0.0, 1.0):
        for _ in range(150):
            stats.add(data_s, data_s + 0.01, 1, False)
        seen.append(stats.wait_matters())
    assert seen == [True, False, True]
