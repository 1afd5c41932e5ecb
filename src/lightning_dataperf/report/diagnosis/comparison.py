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


class Cell(NamedTuple):
    value: float
    unit: str
    change: float | None = None
    verdict: str = ""
    """"better" or "WORSE" if the change exceeds the noise."""


class Row(NamedTuple):
    label: str
    cells: list[Cell | None]
    gates: bool = True
    """Whether "WORSE" here is a regression."""


class _Pace(NamedTuple):
    """A loop's means after its first batch, which is start-up, with their standard errors."""

    step_s: float
    step_error_s: float
    data_s: float
    data_error_s: float
    batch_size: float


def compare(reports: Sequence[Report], tolerance: float = TOLERANCE) -> list[Row]:
    rows = []
    for name in dict.fromkeys(name for report in reports for name, loop in report.loops.items() if loop.steps):
        loops = [report.loops.get(name) for report in reports]
        rows += _loop_rows(name, [_pace(loop) if loop and loop.steps else None for loop in loops], tolerance)
    return rows + _startup_rows(reports, tolerance)


def regressions(rows: Sequence[Row]) -> list[tuple[str, int]]:
    """Each one's label, and the position of its run."""
    cells = ((row.label, number, cell) for row in rows if row.gates for number, cell in enumerate(row.cells))
    return [(label, number) for label, number, cell in cells if cell and cell.verdict == "WORSE"]


def _loop_rows(name: str, paces: list[_Pace | None], tolerance: float) -> list[Row]:
    base = paces[0]
    # A larger batch takes longer and is no regression. Then the time for each sample decides.
    resized = base is not None and any(
        pace and not math.isclose(_growth(base, pace), 1, rel_tol=0.05) for pace in paces
    )
    step, data, waiting, rate = (
        Row(f"{name} step time", [], not resized),
        Row(f"{name} data time", [], not resized),
        Row(f"{name} waiting", [], False),
        Row(f"{name} samples/s", [], resized),
    )
    for number, pace in enumerate(paces):
        if pace is None:
            for row in (step, data, waiting, rate):
                row.cells.append(None)
            continue
        cells = [
            Cell(pace.step_s, "s"),
            Cell(pace.data_s, "s"),
            Cell(pace.data_s / (pace.step_s or 1), "share"),
            Cell(pace.batch_size / (pace.step_s or 1), "rate"),
        ]
        if number and base is not None:
            growth, floor_s = _growth(base, pace), tolerance * base.step_s
            step_noise_s = max(_SIGMAS * math.hypot(base.step_error_s, pace.step_error_s / growth), floor_s)
            data_noise_s = max(_SIGMAS * math.hypot(base.data_error_s, pace.data_error_s), floor_s)
            verdict = _verdict(pace.step_s / growth - base.step_s, step_noise_s)
            cells[0] = _changed(cells[0], base.step_s, "" if resized else verdict)
            cells[1] = _changed(
                cells[1], base.data_s, "" if resized else _verdict(pace.data_s - base.data_s, data_noise_s)
            )
            cells[3] = _changed(cells[3], base.batch_size / (base.step_s or 1), verdict)
        for row, cell in zip((step, data, waiting, rate), cells, strict=True):
            row.cells.append(cell)
    return [step, data, waiting, rate] if any(pace and pace.batch_size for pace in paces) else [step, data, waiting]


def _startup_rows(reports: Sequence[Report], tolerance: float) -> list[Row]:
    """Imports depend on the page cache far more than on the code, so they are shown and not judged."""
    if not any(report.startup.total_s for report in reports):
        return []
    totals = [report.startup.total_s for report in reports]
    own = [max(report.startup.total_s - report.startup.phases.get("imports", 0.0), 0.0) for report in reports]
    alike = len({"imports" in report.startup.phases for report in reports}) == 1
    noise_s = max(_STARTUP_NOISE_S, max(_STARTUP_NOISE, tolerance) * own[0])
    whole = Row("start-up", [Cell(totals[0], "s"), *(_changed(Cell(each, "s"), totals[0], "") for each in totals[1:])])
    later = (_changed(Cell(each, "s"), own[0], _verdict(each - own[0], noise_s)) for each in own[1:])
    return [whole, Row("start-up after imports", [Cell(own[0], "s"), *later])] if alike else [whole]


def _pace(loop: LoopReport) -> _Pace:
    timeline = loop.timeline
    extra_s = (
        max(loop.first_batch_s - (loop.data_s - loop.first_batch_s) / (loop.steps - 1), 0.0) if loop.steps > 1 else 0.0
    )
    errors = []
    for totals, spread in ((timeline.step_s, loop.step_time), (timeline.data_s, loop.data_time)):
        means = [total_s / timeline.steps_per_bin for total_s in totals[1 : loop.steps // timeline.steps_per_bin]]
        from_quantiles_s = max(spread.p95_s - spread.p50_s, 0.0) / _P95_SIGMAS / math.sqrt(loop.steps)
        errors.append(standard_error(means) if len(means) >= 4 else from_quantiles_s)
    step_s, data_s = (max(total_s - extra_s, 0.0) / loop.steps for total_s in (loop.wall_s, loop.data_s))
    return _Pace(step_s, errors[0], data_s, errors[1], loop.samples / loop.steps)


def standard_error(values: Sequence[float]) -> float:
    """Of the mean. From differences between neighbouring blocks, so that a trend does not count as noise."""
    count = min(len(values), _BLOCKS)
    blocks = [
        statistics.fmean(values[len(values) * part // count : len(values) * (part + 1) // count])
        for part in range(count)
    ]
    return math.sqrt(statistics.fmean((new - old) ** 2 for old, new in itertools.pairwise(blocks)) / 2 / count)


def _growth(base: _Pace, pace: _Pace) -> float:
    return pace.batch_size / base.batch_size if pace.batch_size and base.batch_size else 1.0


def _verdict(slower_s: float, noise_s: float) -> str:
    return "" if abs(slower_s) <= noise_s else "WORSE" if slower_s > 0 else "better"


def _changed(cell: Cell, before: float, verdict: str) -> Cell:
    return cell._replace(change=cell.value / before - 1 if before else None, verdict=verdict)
