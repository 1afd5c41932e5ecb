"""A report, or a comparison of reports, as lines for a terminal."""

from collections.abc import Sequence

from lightning_dataperf.report.diagnosis.comparison import ComparedRow
from lightning_dataperf.report.render import tables
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import duration, printable, table


def summary(report: Report, path: str | None, recent_fraction: dict[str, float]) -> str:
    """What a run prints as it ends. `recent_fraction` is each loop's data fraction over its latest steps."""
    lines = [tables.headline(report)]
    if report.tuned and (worst := report.main_loop) in recent_fraction:
        lines[0] += f" In its latest steps: {recent_fraction[worst]:.0%}."
    if report.loops:
        lines += table(tables.loops(report).rows)
    lines += _findings(report)
    if unsampled := tables.unsampled_startup(report):
        lines.append(unsampled)
    if path is not None:
        lines.append(f"Report: {printable(path)}")
    return "\n  ".join([f"[dataperf] {printable(lines[0])}", *lines[1:]])


def whole(report: Report, notes: Sequence[str] = ()) -> str:
    """A saved run: the verdict, then the evidence."""
    parts = [[printable(tables.headline(report)), *map(printable, notes)], _findings(report)]
    for section in (tables.loops(report), *tables.details(report)):
        if len(section.rows) > 1:
            parts.append([printable(section.title), *(f"  {line}" for line in table(section.rows, section.left))])
    if unsampled := tables.unsampled_startup(report):
        parts.append([unsampled])
    return "\n\n".join("\n".join(part) for part in parts if part)


def comparison(names: Sequence[str], rows: Sequence[ComparedRow], notes: Sequence[str]) -> str:
    cells = [["", *names], *([row.label, *(_cell(row, run) for run in range(len(names)))] for row in rows)]
    return "\n".join([*table(cells, left=range(len(names) + 1)), "", *map(printable, notes)])


def _cell(row: ComparedRow, run: int) -> str:
    if (value := row.values[run]) is None:
        return "-"
    shown = {"s": duration, "share": "{:.0%}".format, "rate": "{:.1f}".format}[row.unit](value)
    change = f" ({value / base - 1:+.0%})" if run and row.unit != "share" and (base := row.values[0]) else ""
    return f"{shown}{change} {row.verdicts.get(run, '')}".rstrip()


def _findings(report: Report) -> list[str]:
    lines = []
    for finding in report.findings:
        if finding.code == "compute_bound":
            lines.append(f"{finding.code}: {finding.message} {finding.advice}")
        else:
            lines += [f"{finding.code}: {finding.message}", f"  Next: {finding.advice} {tables.gain(report, finding)}"]
    return [printable(line).rstrip() for line in lines]
