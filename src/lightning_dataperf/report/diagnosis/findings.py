"""A report's findings, from its timings and profiles."""

from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.diagnosis import causes
from lightning_dataperf.report.diagnosis.advice import HEALTHY_FRACTION, LoopCase
from lightning_dataperf.report.diagnosis.startup import slow_startup
from lightning_dataperf.report.schema import Finding, Report

_MIN_SECONDARY_SHARE = 0.15


def main_loop(loops: dict[str, LoopReport]) -> str | None:
    """The loop that lost the most time to data."""
    return max(loops, key=lambda name: loops[name].data_s, default=None)


def findings(report: Report) -> list[Finding]:
    """Largest loss first."""
    cases = [LoopCase(name, report) for name, loop in report.loops.items() if loop.steps]
    wait_s = sum(map(causes.recurring_wait_s, cases))
    wall_s = report.wall_s - report.data_s + wait_s
    found = slow_startup(report) + [finding for case in cases for finding in causes.worker_memory(case)]
    if wait_s >= HEALTHY_FRACTION * wall_s > 0:
        waits = sorted((finding for case in cases for finding in causes.causes(case)), key=lambda each: -each.lost_s)
        least_s = max(_MIN_SECONDARY_SHARE * wait_s, HEALTHY_FRACTION / 2 * wall_s)
        found += waits[:1] + [finding for finding in waits[1:] if finding.lost_s >= least_s]
    elif cases:
        found.append(_healthy(wait_s, wall_s))
    return sorted(found, key=lambda finding: -finding.lost_s)


def _healthy(wait_s: float, wall_s: float) -> Finding:
    message = (
        f"Data is not the bottleneck: once under way, the run waits for it {wait_s / (wall_s or 1):.0%} of the time."
    )
    return Finding("compute_bound", message, "Speed up the model, not the loader.", evidence={"wait_s": wait_s})
