"""Runs side by side: which changes from the first exceed the noise, and which of those are regressions."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.schema import Report

TOLERANCE = 0.1
_SIGMAS = 3
_BLOCKS = 20
_STARTUP_NOISE_S, _STARTUP_NOISE = 2.0, 0.25
_P95_SIGMAS = 1.645


class ComparedValue(NamedTuple):
    """One run's figure and its relative change. `verdict` is "better" or "WORSE" if that exceeds the noise."""

    value: float
    unit: str
    change: float | None = None
    verdict: str = ""


class ComparedRow(NamedTuple):
    """One figure in each of the runs. `gates` says whether "WORSE" in this row is a regression."""

    label: str
    cells: list[ComparedValue | None]
    gates: bool = True


class _LoopMeans(NamedTuple):
    """A loop's means after its first batch, which is start-up, with their standard errors."""

    step_s: float
    step_error_s: float
    data_s: float
    data_error_s: float
    batch_size: float


def compare(reports: Sequence[Report], tolerance: float = TOLERANCE) -> list[ComparedRow]:
    rows = []
    for name in dict.fromkeys(name for report in reports for name, loop in report.loops.items() if loop.steps):
        loops = [report.loops.get(name) for report in reports]
        rows += _loop_rows(name, [_loop_means(loop) if loop and loop.steps else None for loop in loops], tolerance)
    return rows + _startup_rows(reports, tolerance)


def regressions(rows: Sequence[ComparedRow]) -> list[tuple[str, int]]:
    """Each one's label, and the position of its run."""
    cells = ((row.label, number, cell) for row in rows if row.gates for number, cell in enumerate(row.cells))
    return [(label, number) for label, number, cell in cells if cell and cell.verdict == "WORSE"]


def _loop_rows(name: str, runs: list[_LoopMeans | None], tolerance: float) -> list[ComparedRow]:
    base = runs[0]
    # A larger batch takes longer and is no regression. Then the time for each sample decides.
    resized = any(not math.isclose(_batch_size_ratio(base, means), 1, rel_tol=0.05) for means in runs if base and means)
    columns = [_column(means, base if number else None, resized, tolerance) for number, means in enumerate(runs)]
    gates = {"step time": not resized, "data time": not resized, "waiting": False}
    if any(means and means.batch_size for means in runs):
        gates["samples/s"] = resized
    return [ComparedRow(f"{name} {label}", [each.get(label) for each in columns], gates[label]) for label in gates]


def _column(
    means: _LoopMeans | None, base: _LoopMeans | None, resized: bool, tolerance: float
) -> dict[str, ComparedValue]:
    if means is None:
        return {}
    step, data = ComparedValue(means.step_s, "s"), ComparedValue(means.data_s, "s")
    waiting = ComparedValue(means.data_s / (means.step_s or 1), "share")
    rate = ComparedValue(means.batch_size / (means.step_s or 1), "rate")
    if base is not None:
        ratio, floor_s = _batch_size_ratio(base, means), tolerance * base.step_s
        step_noise_s = max(_SIGMAS * math.hypot(base.step_error_s, means.step_error_s / ratio), floor_s)
        data_noise_s = max(_SIGMAS * math.hypot(base.data_error_s, means.data_error_s), floor_s)
        verdict = _verdict(means.step_s / ratio - base.step_s, step_noise_s)
        step = _changed(step, base.step_s, "" if resized else verdict)
        data = _changed(data, base.data_s, "" if resized else _verdict(means.data_s - base.data_s, data_noise_s))
        rate = _changed(rate, base.batch_size / (base.step_s or 1), verdict)
    return {"step time": step, "data time": data, "waiting": waiting, "samples/s": rate}


def _startup_rows(reports: Sequence[Report], tolerance: float) -> list[ComparedRow]:
    """Imports depend on the page cache far more than on the code, so they are shown but never a regression."""
    if not any(report.startup.total_s for report in reports):
        return []
    totals = [report.startup.total_s for report in reports]
    own = [max(report.startup.total_s - report.startup.phases.get("imports", 0.0), 0.0) for report in reports]
    alike = len({"imports" in report.startup.phases for report in reports}) == 1
    noise_s = max(_STARTUP_NOISE_S, max(_STARTUP_NOISE, tolerance) * own[0])
    whole = ComparedRow(
        "start-up",
        [ComparedValue(totals[0], "s"), *(_changed(ComparedValue(each, "s"), totals[0], "") for each in totals[1:])],
    )
    later = (_changed(ComparedValue(each, "s"), own[0], _verdict(each - own[0], noise_s)) for each in own[1:])
    return [whole, ComparedRow("start-up after imports", [ComparedValue(own[0], "s"), *later])] if alike else [whole]


def _loop_means(loop: LoopReport) -> _LoopMeans:
    timeline = loop.timeline
    usual_s = (loop.data_s - loop.first_batch_s) / (loop.steps - 1) if loop.steps > 1 else math.inf
    extra_s = max(loop.first_batch_s - usual_s, 0.0)
    errors = []
    for totals, spread in ((timeline.step_s, loop.step_time), (timeline.data_s, loop.data_time)):
        bins = [total_s / timeline.steps_per_bin for total_s in totals[1 : loop.steps // timeline.steps_per_bin]]
        from_quantiles_s = max(spread.p95_s - spread.p50_s, 0.0) / _P95_SIGMAS / math.sqrt(loop.steps)
        errors.append(standard_error(bins) if len(bins) >= 4 else from_quantiles_s)
    step_s, data_s = (max(total_s - extra_s, 0.0) / loop.steps for total_s in (loop.wall_s, loop.data_s))
    return _LoopMeans(step_s, errors[0], data_s, errors[1], loop.samples / loop.steps)


def standard_error(values: Sequence[float]) -> float:
    """The standard error of the mean, from differences between neighbouring blocks, which ignores a trend."""
    count = min(len(values), _BLOCKS)
    blocks = [
        statistics.fmean(values[len(values) * part // count : len(values) * (part + 1) // count])
        for part in range(count)
    ]
    return math.sqrt(statistics.fmean((new - old) ** 2 for old, new in itertools.pairwise(blocks)) / 2 / count)


def _batch_size_ratio(base: _LoopMeans, means: _LoopMeans) -> float:
    return means.batch_size / base.batch_size if means.batch_size and base.batch_size else 1.0


def _verdict(slower_s: float, noise_s: float) -> str:
    return "" if abs(slower_s) <= noise_s else "WORSE" if slower_s > 0 else "better"


def _changed(cell: ComparedValue, before: float, verdict: str) -> ComparedValue:
    return cell._replace(change=cell.value / before - 1 if before else None, verdict=verdict)
