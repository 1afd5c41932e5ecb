"""Runs side by side: which changes from the first exceed the noise, and which of those are regressions."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.schema import Report

TOLERANCE = 0.1
_SIGMAS = 3
_BLOCKS = 20
_PLAIN_FACTOR = 2
_STARTUP_NOISE_S, _STARTUP_NOISE = 2.0, 0.25
_P95_SIGMAS = 1.645


class ComparedRow(NamedTuple):
    """One figure in each of the runs, which is `None` in a run that lacks it."""

    label: str
    unit: str
    values: Sequence[float | None]
    verdicts: Mapping[int, str] = {}
    """By the run's position: "better" or "WORSE", where its change from the first run exceeds the noise."""
    gates: bool = True
    """Whether "WORSE" in this row is a regression."""


class _LoopMeans(NamedTuple):
    """A loop's means after its first batch, which is start-up, with their standard errors."""

    step_s: float
    step_error_s: float
    data_s: float
    data_error_s: float
    batch_size: float
    least_step_s: float
    """The mean step with the slowest one left out."""


def compare(reports: Sequence[Report], tolerance: float = TOLERANCE) -> list[ComparedRow]:
    rows = []
    for name in dict.fromkeys(name for report in reports for name, loop in report.loops.items() if loop.steps):
        loops = [report.loops.get(name) for report in reports]
        rows += _loop_rows(name, [_loop_means(loop) if loop and loop.steps else None for loop in loops], tolerance)
    return rows + _startup_rows(reports, tolerance)


def regressions(rows: Sequence[ComparedRow]) -> list[tuple[str, int]]:
    """Each one's label, and the position of its run."""
    return [(row.label, run) for row in rows if row.gates for run in row.verdicts if row.verdicts[run] == "WORSE"]


def _loop_rows(name: str, runs: list[_LoopMeans | None], tolerance: float) -> list[ComparedRow]:
    base, step, data, resized = runs[0], {}, {}, False
    for number, means in enumerate(runs):
        if base and means:
            ratio = means.batch_size / base.batch_size if means.batch_size and base.batch_size else 1.0
            resized |= not math.isclose(ratio, 1, rel_tol=0.05)
            step_noise_s = _SIGMAS * math.hypot(base.step_error_s, means.step_error_s / ratio)
            # Workers deliver in bursts, which in a short run look like more noise than any change could exceed.
            for slow, quick, factor in ((means, base, ratio), (base, means, 1 / ratio)):
                if slow.least_step_s > _PLAIN_FACTOR * factor * (quick.step_s + _SIGMAS * quick.step_error_s) > 0:
                    step_noise_s = 0.0
            data_noise_s = _SIGMAS * math.hypot(base.data_error_s, means.data_error_s)
            step[number] = _verdict(means.step_s / ratio - base.step_s, max(step_noise_s, tolerance * base.step_s))
            data[number] = _verdict(means.data_s - base.data_s, max(data_noise_s, tolerance * base.step_s))

    def row(label: str, unit: str, figure: Callable[[_LoopMeans], float], verdicts: dict[int, str]) -> ComparedRow:
        return ComparedRow(f"{name} {label}", unit, [means and figure(means) for means in runs], verdicts)

    # A larger batch takes longer and is no regression. Then the samples per second decide.
    rows = [
        row("step time", "s", lambda means: means.step_s, {} if resized else step),
        row("data time", "s", lambda means: means.data_s, {} if resized else data),
        row("waiting", "share", lambda means: means.data_s / (means.step_s or 1), {}),
    ]
    if any(means and means.batch_size for means in runs):
        rate = row("samples/s", "rate", lambda means: means.batch_size / (means.step_s or 1), step)
        rows.append(rate._replace(gates=resized))
    return rows


def _startup_rows(reports: Sequence[Report], tolerance: float) -> list[ComparedRow]:
    """Imports depend on the page cache far more than on the code, so they are shown but never a regression."""
    if not any(report.startup.total_s for report in reports):
        return []
    rows = [ComparedRow("start-up", "s", [report.startup.total_s for report in reports])]
    if len({"imports" in report.startup.phases for report in reports}) == 1:
        own = [max(report.startup.total_s - report.startup.phases.get("imports", 0.0), 0.0) for report in reports]
        noise_s = max(_STARTUP_NOISE_S, max(_STARTUP_NOISE, tolerance) * own[0])
        verdicts = {number: _verdict(each - own[0], noise_s) for number, each in enumerate(own)}
        rows.append(ComparedRow("start-up after imports", "s", own, verdicts))
    return rows


def _loop_means(loop: LoopReport) -> _LoopMeans:
    timeline, errors = loop.timeline, []
    for totals, spread in ((timeline.step_s, loop.step_time), (timeline.data_s, loop.data_time)):
        bins = [total_s / timeline.steps_per_bin for total_s in totals[1 : loop.steps // timeline.steps_per_bin]]
        from_quantiles_s = max(spread.p95_s - spread.p50_s, 0.0) / _P95_SIGMAS / math.sqrt(loop.steps)
        errors.append(standard_error(bins) if len(bins) >= 4 else from_quantiles_s)
    step_s, data_s = (max(total_s - loop.startup_wait_s, 0.0) / loop.steps for total_s in (loop.wall_s, loop.data_s))
    quicker = sorted(timeline.step_s[1 : loop.steps // timeline.steps_per_bin])[:-1]
    least_s = statistics.fmean(quicker or [0.0]) / timeline.steps_per_bin
    return _LoopMeans(step_s, errors[0], data_s, errors[1], loop.samples / loop.steps, least_s)


def standard_error(values: Sequence[float]) -> float:
    """The standard error of the mean, from differences between neighbouring blocks, which ignores a trend."""
    blocks = block_means(values, min(len(values), _BLOCKS))
    return math.sqrt(statistics.fmean((new - old) ** 2 for old, new in itertools.pairwise(blocks)) / 2 / len(blocks))


def block_means(values: Sequence[float], blocks: int) -> list[float]:
    edges = [len(values) * part // blocks for part in range(blocks + 1)]
    return [statistics.fmean(values[start:end]) for start, end in itertools.pairwise(edges)]


def _verdict(slower_s: float, noise_s: float) -> str:
    return "" if abs(slower_s) <= noise_s else "WORSE" if slower_s > 0 else "better"
