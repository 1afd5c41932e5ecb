"""One attempt's stages, or several attempts', as a page."""

from collections.abc import Sequence

from lightning_dataperf.report.render import layout
from lightning_dataperf.report.render.tables import Section
from lightning_dataperf.stages.comparison import StageComparison
from lightning_dataperf.stages.report import all_notes, fps_cells, sections
from lightning_dataperf.stages.rows import TOTAL, Attempt, StageRow, total
from lightning_dataperf.util.log import duration

_LEGEND = {"compute": "time in matmul and convolution", "wait": "time in other ops"}
_NOTE = "The totals have a scale of their own."
_MAX_OPS = 20


def attempt(one: Attempt) -> str:
    longest = max(one.rows, key=lambda row: row.time_s)
    title = f"{fps_cells(one.total)[-1]} FPS; the longest stage is {longest.stage}"
    parts = [layout.verdict(title, [], all_notes(one))]
    for section, rows in zip(sections(one), one.phases().values(), strict=True):
        parts.append(layout.section(section._replace(legend=_LEGEND, bars=_bars([*rows, total(rows)]), note=_NOTE)))
    ops = [(row.stage, op) for row in one.rows for op in row.ops]
    cells = [["stage", "op", "time", "calls", "dtype", "shapes"]] + [
        [stage, op.op[:60], duration(op.time_s), f"{op.calls:g}", op.dtype, op.shapes]
        for stage, op in sorted(ops, key=lambda each: -each[1].time_s)[:_MAX_OPS]
    ]
    parts.append(layout.section(Section("ops", "The longest ops of the forward pass", cells, (0, 1, 4, 5))))
    return layout.document(one.name, parts)


def comparison(whole: StageComparison) -> str:
    first, *others = whole.verdicts()
    body = [f"<p>{layout.prose(line)}</p>" for line in [first] * (", at " in first) + others]
    parts = [layout.verdict(first.partition(", at ")[0].rstrip("."), body, whole.notes)]
    for phase in whole.first.phases():
        rows = [each.get(name) for each in whole.by_stage(phase).values() for name in whole.attempts]
        section = Section(phase, f"The {phase} pass", whole.table(phase), (0, 1, 8), _LEGEND, _bars(rows), _NOTE)
        parts.append(layout.section(section))
    return layout.document(", ".join(whole.attempts), parts)


def _bars(rows: Sequence[StageRow | None]) -> list[tuple[float, ...]]:
    """Time for each frame. The totals have a scale of their own, or they would dwarf the stages."""
    longest: dict[bool, float] = {}
    for row in filter(None, rows):
        longest[row.stage == TOTAL] = max(longest.get(row.stage == TOTAL, 1e-12), 1 / row.fps_all)
    return [
        tuple(1 / fps / longest[row.stage == TOTAL] for fps in (row.fps_matmul_conv, row.fps_other)) if row else ()
        for row in rows
    ]
