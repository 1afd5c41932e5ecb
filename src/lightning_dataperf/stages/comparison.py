"""compare_stages."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from lightning_dataperf.stages import changes, tables
from lightning_dataperf.stages.changes import StageChange
from lightning_dataperf.stages.report import StageReport
from lightning_dataperf.stages.rows import TOTAL, Attempt
from lightning_dataperf.util import arguments

MIN_PCC = 0.99
Given = StageReport | str | os.PathLike[str]


class StageComparison(Sequence[StageChange]):
    """A sequence of `rows`, one for each stage of each later attempt. Print it to see the table."""

    def __init__(self, attempts: Sequence[Attempt], tolerance: float, min_pcc: float) -> None:
        names = [attempt.name or f"attempt {number}" for number, attempt in enumerate(attempts, 1)]
        names = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
        later = zip(attempts[1:], names[1:], strict=True)
        outcomes = [changes.against(attempts[0], attempt, name, tolerance) for attempt, name in later]
        self._table = tables.ComparisonTable(attempts[0], names[0], outcomes, min_pcc)
        stages = [change for outcome in outcomes for change in outcome.changes if change.stage != TOTAL]
        self.rows = [change for change in stages if change.phase == "forward"]
        self.backward = [change for change in stages if change.phase == "backward"]
        self.regressed = any(change.regressed for outcome in outcomes for change in outcome.changes)
        self.first_drift = next((drift.stage for each in outcomes if (drift := self._table.first_drift(each))), None)
        self.notes = self._table.notes()

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return tables.comparison_text(self._table)


def compare_stages(
    before: Given, after: Given, *more: Given, tolerance: float = 0.1, min_pcc: float = MIN_PCC
) -> StageComparison:
    """Attempts side by side, each against the first.

    Example::

        print(compare_stages("attempts/float32", profile_stages(model.bfloat16(), frames.bfloat16())))

    Args:
        before: A report, or the folder of a saved one.
        after: The same.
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
    for outcome in comparison._table.outcomes:
        if unlike := outcome.mismatches + outcome.unchecked * bool(outcome.attempt.outputs):
            warnings.warn(f"{outcome.name}: {' '.join(unlike)}", stacklevel=2)
    return comparison
