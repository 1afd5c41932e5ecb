"""One attempt's stages, or several attempts', as a page."""

from collections.abc import Sequence

from lightning_dataperf.report.render import charts, layout
from lightning_dataperf.report.render.charts import text
from lightning_dataperf.report.render.tables import Section
from lightning_dataperf.stages import tables
from lightning_dataperf.stages.rows import TOTAL, Attempt, StageRow, total
from lightning_dataperf.stages.tables import SideBySide
from lightning_dataperf.util.log import duration

_LEGEND = charts.legend(("compute", "time in matmul and convolution"), ("wait", "time in other ops"))
_LEGEND += '<p class="faint">The totals have a scale of their own.</p>'
_MOST_OPS = 20


def attempt(one: Attempt) -> str:
    longest = max(one.rows, key=lambda row: row.time_s)
    title = f"{tables.fps(one.total.fps_all)} FPS; the longest stage is {longest.stage}"
    parts = [_verdict(title, [], tables.attempt_notes(one))]
    for phase, rows in one.phases().items():
        section = Section(tables.attempt_title(one, phase), tables.attempt_table(rows), (0, 6))
        parts.append(layout.section(phase, section, _LEGEND, _bars([*rows, total(rows)])))
    ops = [(row.stage, op) for row in one.rows for op in row.ops]
    cells = [["stage", "op", "time", "calls", "dtype", "shapes"]] + [
        [stage, op.op[:60], duration(op.time_s), f"{op.calls:g}", op.dtype, op.shapes]
        for stage, op in sorted(ops, key=lambda each: -each[1].time_s)[:_MOST_OPS]
    ]
    parts.append(layout.section("ops", Section("The longest ops of the forward pass", cells, (0, 1, 4, 5))))
    return layout.document(one.name, parts)


def comparison(whole: SideBySide) -> str:
    first, *others = whole.verdicts()
    parts = [_verdict(first.partition(", at ")[0].rstrip("."), [first] * (", at " in first) + others, whole.notes())]
    for phase in whole.first.phases():
        rows = [each.get(name) for each in whole.by_stage(phase).values() for name in whole.attempts()]
        section = Section(f"The {phase} pass", whole.table(phase), (0, 1, 8))
        parts.append(layout.section(phase, section, _LEGEND, _bars(rows)))
    return layout.document(", ".join(whole.attempts()), parts)


def _verdict(title: str, lines: Sequence[str], notes: Sequence[str]) -> str:
    said = [f"<p>{text(line)}</p>" for line in lines] + [f'<p class="faint">{layout.prose(note)}</p>' for note in notes]
    return f'<section id="verdict"><h1>{text(title)}</h1>{"".join(said)}</section>'


def _bars(rows: Sequence[StageRow | None]) -> list[str]:
    """Time for each frame. The totals have a scale of their own, or they would dwarf the stages."""
    longest: dict[bool, float] = {}
    for row in filter(None, rows):
        longest[row.stage == TOTAL] = max(longest.get(row.stage == TOTAL, 1e-12), 1 / row.fps_all)
    return [
        charts.bar(
            ("compute", 1 / row.fps_matmul_conv / longest[row.stage == TOTAL]),
            ("wait", 1 / row.fps_other / longest[row.stage == TOTAL]),
        )
        if row
        else ""
        for row in rows
    ]
