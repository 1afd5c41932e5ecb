"""A report, and a run in progress, as lines for a terminal."""

import datetime
from collections.abc import Sequence

from lightning_dataperf.core.log import duration, printable
from lightning_dataperf.core.report import Report
from lightning_dataperf.diagnosis.findings import data_is_fine, main_loop


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def summary(report: Report, path: str | None, tuned: bool, recent_fraction: dict[str, float]) -> str:
    """`recent_fraction` is each loop's data fraction over its latest steps."""
    ending = "" if report.status == "finished" else f" ({report.status})"
    worst = main_loop(report.loops)
    if worst is None:
        lines = [f"no step was completed{ending}."]
    else:
        loop = report.loops[worst]
        waited = f"{worst} waited for data {loop.data_fraction:.0%} of the time"
        lines = [f"{waited}, {duration(loop.data_s)} of {duration(loop.wall_s)}{ending}."]
        if tuned and worst in recent_fraction:
            lines[0] += f" In its latest steps: {recent_fraction[worst]:.0%}."
        lines += table([("", "steps", "step time", "data time", "p95", "max", "waiting", "samples/s"), *_rows(report)])
        lines += [f"{finding.message} {finding.advice}" for finding in report.findings]
        if not tuned and not data_is_fine(report.loops):
            lines.append("Add WorkerTuner() to the callbacks to load ahead with as many workers as help.")
    if path is not None:
        lines.append(f"Report: {printable(path)}")
    return "\n  ".join([f"[dataperf] {lines[0]}", *lines[1:]])


def _rows(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            name,
            str(loop.steps),
            *map(duration, (loop.step_time.mean_s, loop.data_time.mean_s, loop.data_time.p95_s, loop.data_time.max_s)),
            f"{loop.data_fraction:.0%}",
            f"{loop.samples_per_sec:.1f}",
        )
        for name, loop in report.loops.items()
    ]


def progress_line(
    loop: str, done: int, total: int | None, rates: list[float], means: dict[str, float], memory_bytes: int
) -> str:
    parts = [f"[dataperf] {loop} iter {done}" + (f"/{total}" if total else "")]
    if rates:
        parts.append("lr: " + " ".join(f"{rate:.3e}" for rate in dict.fromkeys(rates)))
    if total:
        parts.append(f"eta: {datetime.timedelta(seconds=round(max(total - done, 0) * means['step_time']))}")
    parts += [f"time: {means['step_time']:.4f}", f"data_time: {means['data_time']:.4f}"]
    return "  ".join([*parts, f"memory: {memory_bytes >> 20} MB"])
