"""A report, or a comparison of reports, as lines for a terminal."""

import os
import shutil
import textwrap
from collections.abc import Sequence

from lightning_dataperf.report.diagnosis.comparison import ComparedRow
from lightning_dataperf.report.render import sentences, tables
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import duration, printable, table

_MIN_COLUMNS, _MAX_COLUMNS = 60, 120
_MIN_LAST_COLUMN = 24


def summary(report: Report, path: str | None, recent_fraction: dict[str, float], notes: Sequence[str] = ()) -> str:
    """What a run prints as it ends. `recent_fraction` is each loop's data fraction over its latest steps."""
    headline = sentences.headline(report)
    if report.tuned and (worst := report.main_loop) in recent_fraction:
        headline += f" In its latest steps: {recent_fraction[worst]:.0%}."
    lines = _wrapped(headline, "[dataperf] ")
    if report.loops:
        lines += _table(tables.loops(report))
    lines += _findings(report, "  ")
    if costs := tables.costs(report):
        lines += _wrapped(f"{costs.title}:", "  ") + _table(costs)
    for note in filter(None, (sentences.planned(report), sentences.unsampled_startup(report), *notes)):
        lines += _wrapped(note, "  ")
    return "\n".join(lines + ([] if path is None else _path("Report", path, "  ")))


def whole(report: Report, path: str, notes: Sequence[str] = ()) -> str:
    """A saved run: the verdict, then the evidence."""
    top = _wrapped(sentences.headline(report)) + _path("Report", path)
    top += [line for label, value in sentences.origin(report) for line in _wrapped(value, f"{label}: ")]
    parts = [top + [line for note in notes for line in _wrapped(note)]]
    parts.append(_findings(report) + _wrapped(sentences.planned(report) or ""))
    for section in (tables.loops(report), *tables.details(report)):
        if len(section.rows) > 1:
            parts.append(_wrapped(section.title) + _table(section))
    parts.append(_wrapped(sentences.unsampled_startup(report) or ""))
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


def _findings(report: Report, indent: str = "") -> list[str]:
    lines = []
    for finding in report.findings:
        lines += _wrapped(f"{finding.code}: {finding.verdict or finding.message}", indent, f"{indent}  ")
        for label, parts in sentences.parts(report, finding):
            for number, part in enumerate(parts):
                lines += _wrapped(part, f"{indent}  {'' if number else label + ':':10}")
    return lines


def _columns() -> int:
    return min(max(shutil.get_terminal_size((_MAX_COLUMNS, 0)).columns, _MIN_COLUMNS), _MAX_COLUMNS)


def _wrapped(words: str, first: str = "", later: str | None = None, columns: int = 0) -> list[str]:
    """`first` and `later` begin the lines. By default the later ones are indented to match."""
    later = " " * len(first) if later is None else later
    options = {"initial_indent": first, "subsequent_indent": later, "break_on_hyphens": False}
    return textwrap.TextWrapper(columns or _columns(), **options).wrap(printable(words))  # type: ignore[arg-type]


def _path(label: str, path: str, indent: str = "") -> list[str]:
    """A path is for copying, so it is shortened before it is broken, and a narrow terminal may fold it itself."""
    if len(f"{indent}{label}: {path}") > _MAX_COLUMNS:
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return _wrapped(path, f"{indent}{label}: ", indent, _MAX_COLUMNS)


def _table(section: tables.Section) -> list[str]:
    """The last column wraps within itself, or goes beneath its row if the others leave it no room."""
    lines = [f"  {line}" for line in table(section.rows, section.left)]
    if max(map(len, lines)) <= _columns():
        return lines
    heads = table([row[:-1] for row in section.rows], section.left)
    start, fitted = max(map(len, heads)) + 4, []
    for head, row in zip(heads, section.rows, strict=True):
        if start + _MIN_LAST_COLUMN <= _columns():
            fitted += _wrapped(row[-1], f"  {head}".ljust(start)) or [f"  {head}"]
        else:
            fitted += _wrapped(head, "  ") + _wrapped(row[-1], "      ")
    return fitted
