"""Finding the rank that the others wait for."""

import math
import statistics
from collections import Counter
from dataclasses import replace

from lightning_dataperf.measure.records import SYNCING, Site
from lightning_dataperf.report.diagnosis import hotspots, statement
from lightning_dataperf.report.diagnosis.case import HEALTHY_FRACTION
from lightning_dataperf.report.schema import Finding, Rank, Report
from lightning_dataperf.util.log import duration

_SLOWER_LOAD = 1.3
_MIN_SYNC_GAP, _SIGMAS = 0.25, 4
_LISTED_RANKS = 8
_NO_WAIT = ("compute_bound", "slow_startup", "worker_memory", "slow_rank")


def summarise(report: Report, host: str, step_stacks: Counter[str | None]) -> Rank:
    return Rank(
        rank=report.rank,
        host=host,
        steps=sum(loop.steps for loop in report.loops.values()),
        wall_s=report.wall_s,
        data_s=report.data_s,
        load_s=sum(hotspots.total(hotspots.loading_sites(profile)) for profile in report.profiles.values()),
        startup_s=report.startup.total_s,
        cause=next((finding for finding in report.findings if finding.code not in _NO_WAIT), None),
        step_stacks=step_stacks.total(),
        sync_share=step_stacks[SYNCING] / (step_stacks.total() or 1),
        step_where=next((where for where, _ in step_stacks.most_common() if where not in (None, SYNCING)), None),
    )


def across(report: Report, ranks: list[Rank]) -> Report:
    """`report` with what the other ranks add. A rank that waits in a collective sees no wait for data."""
    ranks = sorted(ranks, key=lambda rank: rank.rank)
    own = [finding for finding in report.findings if "rank" not in finding.evidence]
    stepped = [rank for rank in ranks if rank.steps and rank.wall_s]
    finding = None
    if len(stepped) > 1:
        finding = _slow_loader(stepped) or _shared_cause(report, stepped) or _slow_step(report, stepped)
    if finding is None:
        return replace(report, ranks=ranks, findings=own or report.findings)
    finding = replace(finding, planned_lost_s=finding.lost_s * report.planned_scale)
    others = [each for each in own if each.code != "compute_bound"]
    return replace(report, ranks=ranks, findings=statement.ranked([finding, *others]))


def _slow_loader(ranks: list[Rank]) -> Finding | None:
    usual_wait_s = statistics.median_low(rank.data_s / rank.steps for rank in ranks)
    usual_load_s = statistics.median_low(rank.load_s / rank.steps for rank in ranks)
    # Of two equally slow loaders, one ends up with all the wait, since the other loads ahead during the all-reduce.
    slow = [
        rank
        for rank in ranks
        if rank.cause is not None
        and rank.data_s / rank.steps
        >= max(2 * usual_wait_s, usual_wait_s + HEALTHY_FRACTION * rank.wall_s / rank.steps)
        and (not rank.load_s or rank.load_s / rank.steps >= _SLOWER_LOAD * usual_load_s)
    ]
    if not slow:
        return None
    worst = max(slow, key=lambda rank: rank.data_s)
    assert worst.cause is not None
    numbers = [rank.rank for rank in slow]
    also = [str(number) for number in numbers if number != worst.rank]
    verdict = (
        f"The slow one is rank {worst.rank}, on {worst.host}: it waits {duration(worst.data_s / worst.steps)} a step "
        f"for data, and the others {duration(usual_wait_s)}."
    )
    others = f"Also slow: {', '.join(also[:_LISTED_RANKS])}{' and more' * (len(also) > _LISTED_RANKS)}. " * bool(also)
    return replace(
        worst.cause,
        code="slow_rank",
        message=f"{verdict} {others}{worst.cause.message}",
        verdict=verdict,
        detail=f"{others}{worst.cause.verdict or worst.cause.message} {worst.cause.detail}".rstrip(),
        advice="",
        speedup=None,
        lost_s=worst.data_s,
        max_gain_s=worst.data_s - usual_wait_s * worst.steps,
        evidence={"rank": worst.rank, "host": worst.host, "slow_ranks": numbers, "cause": worst.cause.code},
    )


def _shared_cause(report: Report, ranks: list[Rank]) -> Finding | None:
    """Another rank's cause, if all load equally slowly and this rank shows no wait of its own."""
    worst = max(ranks, key=lambda rank: rank.data_s)
    if worst.cause is None or any(rank.cause for rank in ranks if rank.rank == report.rank):
        return None
    shared, cause = f"The ranks load equally slowly, and the wait shows on rank {worst.rank}.", worst.cause
    words = {"message": f"{shared} {cause.message}", "detail": f"{shared} {cause.detail}".rstrip()}
    return replace(cause, evidence={**cause.evidence, "rank": worst.rank}, **words)  # type: ignore[arg-type]


def _slow_step(report: Report, ranks: list[Rank]) -> Finding | None:
    """A rank that is slow outside loading. Only for CPU runs: host stacks do not show a device's time."""
    if report.clock != "host" or any(rank.cause or not rank.step_stacks for rank in ranks):
        return None
    worst = min(ranks, key=lambda rank: rank.sync_share)
    usual = statistics.median_high(rank.sync_share for rank in ranks)
    noise = math.sqrt(0.5 / min(rank.step_stacks for rank in ranks))
    if (gap := usual - worst.sync_share) < max(_MIN_SYNC_GAP, _SIGMAS * noise):
        return None
    verdict = f"The slow one is rank {worst.rank}, on {worst.host}, and not because of data: its step is slow"
    detail = (
        f"The others spend {usual:.0%} of a step in the backward pass or a collective, and it {worst.sync_share:.0%}."
    )
    lost_s = gap * (worst.wall_s - worst.data_s)
    evidence = {"rank": worst.rank, "host": worst.host, "slow_ranks": [worst.rank], "cause": "step"}
    site = Site("step", worst.step_where)
    return statement.finding("slow_rank", verdict, site, detail, "", lost_s, stage=None, evidence=evidence)
