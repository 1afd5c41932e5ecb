"""The tables and sentences of attempts, as plain strings, for the terminal and the page alike."""

import math
from typing import NamedTuple

from lightning_dataperf.stages.changes import AttemptOutcome, OutputCorrelation, StageChange, stage_order
from lightning_dataperf.stages.rows import TOTAL, Attempt, StageRow, total
from lightning_dataperf.util.log import count, duration, printable, table

_OVERHEAD_TO_MENTION = 1.1
_LARGE_CHANGE = 0.3


def fps(rate: float) -> str:
    return "-" if math.isinf(rate) else f"{rate:,.0f}" if rate >= 99.95 else f"{rate:#.3g}"


def attempt_table(rows: list[StageRow]) -> list[list[str]]:
    whole = total(rows)
    cells = [["stage", "FPS matmul/conv", "FPS other", "FPS all", "time", "share", "longest op"]]
    for row in (*rows, whole):
        by_name: dict[str, float] = {}
        for op in row.ops:
            by_name[op.op] = by_name.get(op.op, 0.0) + op.time_s
        longest = max(by_name, key=by_name.__getitem__, default="")
        rates = map(fps, (row.fps_matmul_conv, row.fps_other, row.fps_all))
        cells.append([row.stage, *rates, duration(row.time_s), f"{row.time_s / (whole.time_s or 1):.0%}", longest[:60]])
    return cells


def attempt_title(attempt: Attempt, phase: str) -> str:
    sources = {"cpu": f"CPU time on {count(attempt.threads, 'thread')}", "csv": "times from CSV"}
    source = sources.get(attempt.clock, "device time")
    return f"{attempt.name}{': ' * bool(attempt.name)}{phase}, batches of {attempt.rows[0].batch_size:.4g}, {source}"


def attempt_notes(attempt: Attempt) -> list[str]:
    if not attempt.unprofiled_s:
        return attempt.notes
    note = f"With no profiler, a pass takes {duration(attempt.unprofiled_s)}."
    if attempt.total.time_s > _OVERHEAD_TO_MENTION * attempt.unprofiled_s:
        note += " The profiler adds a few microseconds to each op, which makes small ones look slow."
    return [note, *attempt.notes]


def attempt_text(attempt: Attempt) -> str:
    lines = []
    for phase, rows in attempt.phases().items():
        lines += [printable(attempt_title(attempt, phase)), *table(attempt_table(rows), left=(0, 6)), ""]
    return "\n".join([*lines, *map(printable, attempt_notes(attempt))]).rstrip()


class ComparisonTable(NamedTuple):
    """Turns the outcomes of a comparison into table cells, verdicts and notes."""

    first: Attempt
    first_name: str
    outcomes: list[AttemptOutcome]
    min_pcc: float

    def attempts(self) -> dict[str, Attempt]:
        return {self.first_name: self.first} | {outcome.name: outcome.attempt for outcome in self.outcomes}

    def first_drift(self, outcome: AttemptOutcome) -> OutputCorrelation | None:
        return next((each for each in outcome.correlations if each.pcc < self.min_pcc), None)

    def by_stage(self, phase: str) -> dict[str, dict[str, StageRow]]:
        """Each stage's row in each attempt that has it."""
        tables = {name: rows for name, attempt in self.attempts().items() if (rows := attempt.phases().get(phase))}
        found: dict[str, dict[str, StageRow]] = {stage: {} for stage in stage_order(*tables.values())}
        for name, rows in tables.items():
            for row in (*rows, total(rows)):
                found[row.stage][name] = row
        return found

    def table(self, phase: str) -> list[list[str]]:
        changes = {
            (each.stage, each.attempt): each for one in self.outcomes for each in one.changes if each.phase == phase
        }
        cells = [["stage", "attempt", "FPS matmul/conv", "FPS other", "FPS all", "speed-up", "noise", "PCC", ""]]
        for stage, rows in self.by_stage(phase).items():
            for name in self.attempts():
                row, change = rows.get(name), changes.get((stage, name))
                rates = map(fps, (row.fps_matmul_conv, row.fps_other, row.fps_all)) if row else ("", "", "absent")
                cells.append([stage if name == self.first_name else "", name, *rates, *self._change_cells(change)])
        return cells

    def verdicts(self) -> list[str]:
        lines = []
        for outcome in self.outcomes:
            worse = [change for change in outcome.changes if change.regressed]
            for change in [each for each in worse if each.stage != TOTAL] or worse:
                which = change.stage + (" (backward)" if change.phase == "backward" else "")
                lines.append(
                    f"Regression: {which} in {outcome.name}, at {change.speedup:.2g}× the speed: {_ops(change)}."
                )
            if drift := self.first_drift(outcome):
                how = "new NaN or infinite values" if drift.newly_not_finite else f"a PCC under {self.min_pcc:g}"
                lines.append(f"Drift: {outcome.name} first drifts at {drift.stage}, with {how}.")
        if not any(line.startswith("Regression") for line in lines):
            lines.insert(0, "No regression.")
        for outcome in self.outcomes:
            if unsure := list(dict.fromkeys(change.stage for change in outcome.changes if _may_be_worse(change))):
                lines.append(
                    f"Too noisy to tell: {', '.join(unsure)} may be slower in {outcome.name}. Repeat both on a quiet "
                    "machine, with more `passes` or `steps`."
                )
        return lines

    def notes(self) -> list[str]:
        notes = [f"{name}: {note}" for name, attempt in self.attempts().items() for note in attempt.notes]
        for each in self.outcomes:
            notes += [f"{each.name}: {note}" for note in (*each.mismatches, *each.unchecked, *each.notes)]
        return notes

    def _change_cells(self, change: StageChange | None) -> list[str]:
        if change is None:
            return [""] * 4
        marks = ["WORSE"] * change.regressed + ["better"] * change.improved
        marks += ["DRIFTS"] * (change.pcc is not None and change.pcc < self.min_pcc)
        return [
            "" if change.speedup is None else f"{change.speedup:.2f}×",
            f"±{change.noise:.0%}" if change.noise else "",
            "" if change.pcc is None else f"{math.floor(change.pcc * 1e5 + 1e-6) / 1e5:.5f}",
            ", ".join(marks) + (f": {_ops(change)}" if change.ops else ""),
        ]


def comparison_text(whole: ComparisonTable) -> str:
    lines = []
    for phase in whole.first.phases():
        lines += [phase] * bool(whole.first.backward) + [*table(whole.table(phase), left=(0, 1, 8)), ""]
    return "\n".join([*lines, *map(printable, whole.notes() + whole.verdicts())])


def _may_be_worse(change: StageChange) -> bool:
    return not change.regressed and (change.speedup or 1) < 1 - _LARGE_CHANGE and change.noise > _LARGE_CHANGE


def _ops(change: StageChange) -> str:
    return ", ".join(f"{op[:60]} {'+' if added_s > 0 else '-'}{duration(abs(added_s))}" for op, added_s in change.ops)
