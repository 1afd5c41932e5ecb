"""From the recorded evidence of each planted cause, the first finding must be the right one."""

from dataclasses import replace

import pytest

from lightning_dataperf.report.diagnosis import ranks
from lightning_dataperf.report.diagnosis.findings import findings as diagnosed
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Finding, Rank
from tests import planted, reports
from tests.report.runs import JOBS, PHASES, recorded, recordings


def test_every_run_is_recorded():
    assert list(recordings()) == list(JOBS)


@pytest.mark.parametrize("name", planted.CAUSES)
def test_the_first_finding_is_the_planted_cause(name):
    case, report = planted.CAUSES[name], recorded(name)
    first = report.findings[0]
    assert (first.code, first.stage, first.call) == (case.code, case.stage or first.stage, case.call or first.call)
    assert (first.advice[: len(case.advice) or None], bool(first.evidence)) == (case.advice, True)
    shown = text.summary(report, None, {})
    assert all(
        part in " ".join(shown.split()) for part in (first.verdict, first.detail, first.advice, first.where or "")
    )
    assert max(map(len, [*shown.splitlines(), *text.whole(report, "dataperf.json").splitlines()])) <= 120
    if case.culprit:
        assert first.where.split()[1] == case.where.split()[1]
        assert 0 < first.max_gain_s <= report.data_s + report.startup.total_s
    if case.code == "slow_samples":
        assert sorted(first.evidence["indices"][:4]) == list(planted.SLOW_INDICES)
    losses = [finding.lost_s for finding in report.findings]
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("name", planted.HEALTHY)
def test_a_healthy_run_gets_one_finding_that_says_so(name):
    assert [finding.code for finding in recorded(name).findings] == ["compute_bound"]


def test_two_causes_come_largest_first():
    report = recorded("two causes")
    assert [finding.code for finding in report.findings] == ["io_bound", "cpu_bound"]
    assert sum(finding.lost_s for finding in report.findings) <= report.data_s


@pytest.mark.parametrize(
    ("name", "code", "said"),
    [
        ("slow first reads", "io_bound", "Only the first epoch waits"),
        ("a heavier second part", "slowing_down", "in the first quarter"),
        ("a subset, in stock workers", "slow_samples", "Indices: "),
        ("a subset, in our workers", "slow_samples", "Indices: "),
        ("40 PNGs in a cache", "cpu_bound", "A cache was still filling"),
    ],
)
def test_with_nothing_of_ours_to_offer_there_is_evidence_and_no_advice(name, code, said):
    first = recorded(name).findings[0]
    assert (first.code, first.advice, first.speedup) == (code, "", None) and said in first.detail


def test_growth_over_a_worker_s_first_few_batches_is_no_finding():
    report = recorded("a list that workers copy")
    profile = report.profiles["train"]
    restarted = replace(profile.workers, started=report.loops["train"].steps // 2)
    report.profiles["train"] = replace(profile, workers=restarted)
    assert "worker_memory" not in [each.code for each in diagnosed(report)]


def test_a_list_that_workers_copy_is_told_from_one_that_grows():
    findings = recorded("a list that workers copy").findings
    assert "pages of the main process" in next(each.detail for each in findings if each.code == "worker_memory")


@pytest.mark.parametrize("phase", PHASES)
def test_a_slow_phase_of_start_up_is_named_with_its_function(phase):
    first = recorded(f"slow {phase}").findings[0]
    assert (first.code, first.evidence["phase"], first.call) == ("slow_startup", phase, "time.sleep")
    assert first.where.endswith(" dawdle") and first.evidence["cpu_s"] < first.evidence["wall_s"] / 2


READING = Finding("io_bound", "It reads.", "Add workers.", "data.py:1 read", lost_s=8.0)


def rank(number, data_s=0.0, load_s=0.0, sync_share=0.5):
    cause = READING if data_s > 1 else None
    return Rank(number, "node", 100, 10.0, data_s, load_s, 1.0, cause, 1000, sync_share, f"train.py:{number} step")


@pytest.mark.parametrize(
    ("both", "expected"),
    [
        ([rank(0), rank(1, 8.0, 8.0)], [("slow_rank", 1, "data.py:1 read")]),
        ([rank(0, sync_share=0.05), rank(1, sync_share=0.9)], [("slow_rank", 0, "train.py:0 step")]),
        ([rank(0, 0.1, 8.0), rank(1, 8.0, 8.2)], [("io_bound", 1, "data.py:1 read")]),
        ([rank(0, 8.0, 8.0), rank(1, 7.0, 7.5)], []),
        ([rank(0, sync_share=0.4), rank(1, sync_share=0.55)], []),
    ],
    ids=["a slow loader", "a slow step", "the wait shows on one", "equally slow", "equally quick"],
)
def test_the_slow_rank_is_named_and_equal_ranks_are_not(both, expected):
    found = ranks.across(reports.report(), both).findings
    assert [(each.code, each.evidence["rank"], each.where) for each in found] == expected
