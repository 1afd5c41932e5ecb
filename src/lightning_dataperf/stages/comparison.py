"""`compare_stages`, and the table and verdicts that it returns."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_dataperf.stages.changes import AttemptComparison, StageChange, stage_order
from lightning_dataperf.stages.report import StageReport, fps_cells
from lightning_dataperf.stages.rows import TOTAL, Attempt, StageRow, total
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import duration, printable, table

MIN_PCC = 0.99
_LARGE_CHANGE = 0.3
Given = StageReport | str | os.PathLike[str]


class StageComparison(Sequence[StageChange]):
    """A sequence of `rows`, a `StageChange` for each stage of each later attempt. Print it to see the table.

    It also has `backward` (that pass's rows), `regressed`, `first_drift` (a stage's name, or `None`) and `notes`.
    """

    def __init__(self, attempts: Sequence[Attempt], tolerance: float, min_pcc: float) -> None:
        names = [attempt.name or f"attempt {number}" for number, attempt in enumerate(attempts, 1)]
        names = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
        self.attempts, self.first, self._min_pcc = dict(zip(names, attempts, strict=True)), attempts[0], min_pcc
        later = zip(attempts[1:], names[1:], strict=True)
        self.outcomes = [AttemptComparison(self.first, attempt, name, tolerance, min_pcc) for attempt, name in later]
        self._changes = [change for outcome in self.outcomes for change in outcome.changes]
        self.rows = [each for each in self._changes if each.phase == "forward" and each.stage != TOTAL]
        self.backward = [each for each in self._changes if each.phase == "backward" and each.stage != TOTAL]
        self.regressed = any(change.regressed for change in self._changes)
        self.first_drift = next((drift.stage for each in self.outcomes if (drift := each.first_drift(min_pcc))), None)
        self.notes = [f"{name}: {note}" for name, attempt in self.attempts.items() for note in attempt.notes]
        self.notes += [f"{each.name}: {note}" for each in self.outcomes for note in each.notes()]

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        lines = []
        for phase in self.first.phases():
            lines += [phase] * bool(self.first.backward) + [*table(self.table(phase), left=(0, 1, 8)), ""]
        return "\n".join([*lines, *map(printable, self.notes + self.verdicts())])

    def by_stage(self, phase: str) -> dict[str, dict[str, StageRow]]:
        """Each stage's row in each attempt that has it."""
        tables = {name: rows for name, attempt in self.attempts.items() if (rows := attempt.phases().get(phase))}
        found: dict[str, dict[str, StageRow]] = {stage: {} for stage in stage_order(*tables.values())}
        for name, rows in tables.items():
            for row in (*rows, total(rows)):
                found[row.stage][name] = row
        return found

    def table(self, phase: str) -> list[list[str]]:
        changes = {(each.stage, each.attempt): each for each in self._changes if each.phase == phase}
        cells = [["stage", "attempt", "FPS matmul/conv", "FPS other", "FPS all", "speed-up", "noise", "PCC", ""]]
        for stage, rows in self.by_stage(phase).items():
            for number, name in enumerate(self.attempts):
                row, change = rows.get(name), changes.get((stage, name))
                rates = fps_cells(row) if row else ("", "", "absent")
                cells.append([_title(stage, rows) if number == 0 else "", name, *rates, *self._change_cells(change)])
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
            if drift := outcome.first_drift(self._min_pcc):
                how = "new NaN or infinite values" if drift.newly_not_finite else f"a PCC under {self._min_pcc:g}"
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

    def _change_cells(self, change: StageChange | None) -> list[str]:
        if change is None:
            return [""] * 4
        marks = ["WORSE"] * change.regressed + ["better"] * change.improved
        marks += ["DRIFTS"] * (change.pcc is not None and change.pcc < self._min_pcc)
        return [
            "" if change.speedup is None else f"{change.speedup:.2f}×",
            f"±{change.noise:.0%}" if change.noise else "",
            "" if change.pcc is None else f"{math.floor(change.pcc * 1e5 + 1e-6) / 1e5:.5f}",
            ", ".join(marks) + (f": {_ops(change)}" if change.ops else ""),
        ]


def compare_stages(
    before: Given, after: Given, *more: Given, tolerance: float = 0.1, min_pcc: float = MIN_PCC
) -> StageComparison:
    """Attempts side by side, each against the first.

    Example::

        print(compare_stages("attempts/float32", profile_stages(model.bfloat16(), frames.bfloat16())))

    Args:
        before: A report, or the folder of a saved one.
        after: The attempt to compare with it, in either form.
        more: Further attempts.
        tolerance: How far beyond its noise a stage must change to be marked. 0.1 is 10%.
        min_pcc: A stage whose output correlates less with the first attempt's has drifted.
    """
    if arguments.number("tolerance", tolerance) > 1:
        raise ValueError(f"`tolerance` is a fraction from 0 to 1, so 10% is 0.1; got {tolerance!r}.")
    if arguments.number("min_pcc", min_pcc) > 1:
        raise ValueError(f"`min_pcc` must be from 0 to 1; got {min_pcc!r}.")
    for given in (before, after, *more):
        if not isinstance(given, (StageReport, str, os.PathLike)):
            raise TypeError(f"Each attempt must be a StageReport, or the folder of a saved one; got {given!r:.100}.")
    attempts = [each if isinstance(each, StageReport) else StageReport.load(each) for each in (before, after, *more)]
    comparison = StageComparison(attempts, tolerance, min_pcc)
    for outcome in comparison.outcomes:
        if unlike := outcome.mismatches + outcome.unchecked * bool(outcome.attempt.outputs):
            warnings.warn(f"{outcome.name}: {' '.join(unlike)}", stacklevel=2)
    return comparison


def _title(stage: str, rows: dict[str, StageRow]) -> str:
    """A stage that is only numbered, such as `model.4`, gets its class."""
    module = next((row.module for row in rows.values() if row.module), "")
    return f"{stage} ({module:.40})" if module and stage.rpartition(".")[2].isdigit() else stage


def _may_be_worse(change: StageChange) -> bool:
    return not change.regressed and (change.speedup or 1) < 1 - _LARGE_CHANGE and change.noise > _LARGE_CHANGE


def _ops(change: StageChange) -> str:
    return ", ".join(f"{op[:60]} {'+' if added_s > 0 else '-'}{duration(abs(added_s))}" for op, added_s in change.ops)
