"""One attempt against the first: the arithmetic of speed, noise and correlation."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from lightning_dataperf.stages.correlation import Correlations, OutputCorrelation, alike, shapes
from lightning_dataperf.stages.rows import OUTSIDE, TOTAL, Attempt, StageRow, total
from lightning_dataperf.util.log import count

_MIN_SHARE_OF_PASS, _MIN_CHANGE_ON_CPU_S = 0.02, 100e-6  # A smaller change is too little of a pass to matter.
_MAX_OPS, _MIN_SHARE_OF_CHANGE = 3, 0.1


@dataclass(frozen=True)
class StageChange:
    """How one stage's speed and output in a later attempt differ from the first attempt's."""

    stage: str
    attempt: str
    phase: str
    speedup: float | None = None
    """`None` unless the stage ran in both attempts."""
    noise: float = 0.0
    """The relative change that chance alone could make."""
    pcc: float | None = None
    regressed: bool = False
    improved: bool = False
    ops: list[tuple[str, float]] = field(default_factory=list)
    """The ops that account for a change, each with the seconds that it adds to a pass."""


class AttemptComparison:
    """One later attempt against the first: each stage's change in speed, and how well the outputs correlate."""

    def __init__(self, first: Attempt, later: Attempt, name: str, tolerance: float, min_pcc: float) -> None:
        self.attempt, self.name, self._first, self._tolerance = later, name, first, tolerance
        self.mismatches = _mismatches(first, later)
        """Why its speed cannot be compared fairly."""
        correlations = Correlations(first, later, min_pcc)
        self.unchecked = correlations.unchecked
        """Why outputs have no PCC."""
        self._correlations, self._order_notes = correlations.found, correlations.notes
        self._machine_noise = _machine_speed_change(first, later)
        self.changes = [
            change for phase in later.phases() if phase in first.phases() for change in self._changes(phase)
        ]
        """For each stage, and for the total of each phase."""

    def first_drift(self, min_pcc: float) -> OutputCorrelation | None:
        return next((each for each in self._correlations if each.pcc < min_pcc), None)

    def notes(self) -> list[str]:
        first, later, notes = self._first, self.attempt, self.mismatches + self._order_notes + self.unchecked
        if self._machine_noise > self._tolerance:
            notes.append(f"The machine's own speed differed by up to {self._machine_noise:.0%}, which counts as noise.")
        if first.threads != later.threads and first.clock == later.clock == "cpu":
            notes.append(f"It ran on {count(later.threads, 'thread')}, and the first on {first.threads}.")
        same_shapes = shapes(first.weights) == shapes(later.weights)
        if self._correlations and same_shapes and not alike(first.weights, later.weights):
            notes.append("Its weights differ from the first's. If they should not, seed or load them.")
        return notes

    def _changes(self, phase: str) -> Iterator[StageChange]:
        base, rows = self._first.phases()[phase], self.attempt.phases()[phase]
        before, after = ({row.stage: row for row in (*each, total(each))} for each in (base, rows))
        least_s = _MIN_SHARE_OF_PASS * before[TOTAL].time_s * rows[0].batch_size / base[0].batch_size
        least_s = max(least_s, _MIN_CHANGE_ON_CPU_S * (self.attempt.clock == "cpu"))
        for stage in stage_order(base, rows):
            pccs = [each.pcc for each in self._correlations if each.stage == (OUTSIDE if stage == TOTAL else stage)]
            change = StageChange(stage, self.name, phase, pcc=min(pccs, default=None) if phase == "forward" else None)
            then, now = before.get(stage), after.get(stage)
            yield self._with_speed(change, then, now, least_s) if then and now and then.time_s + now.time_s else change

    def _with_speed(self, change: StageChange, before: StageRow, after: StageRow, least_s: float) -> StageChange:
        """A change is significant if it exceeds the tolerance plus the noise, and `least_s` too."""
        scale = after.batch_size / before.batch_size
        then_s, now_s = before.time_s * scale, after.time_s
        noise = math.hypot(_relative_iqr(before.passes_s), _relative_iqr(after.passes_s)) + self._machine_noise
        change = replace(change, speedup=then_s / now_s if now_s else math.inf, noise=noise)
        if max(then_s, now_s) <= min(then_s, now_s) * (1 + self._tolerance + noise) or abs(now_s - then_s) <= least_s:
            return change
        added_s: dict[str, float] = defaultdict(float)
        for row, factor in ((before, -scale), (after, 1.0)):
            for op in row.ops:
                added_s[op.op] += factor * op.time_s
        top, *others = sorted(added_s.items(), key=lambda each: -each[1] / (now_s - then_s))[:_MAX_OPS]
        ops = [top, *(each for each in others if each[1] / (now_s - then_s) >= _MIN_SHARE_OF_CHANGE)]
        return replace(change, ops=ops, regressed=now_s > then_s, improved=now_s < then_s)


def stage_order(*tables: Sequence[StageRow]) -> list[str]:
    stages = dict.fromkeys(row.stage for rows in tables for row in rows)
    return [*sorted(stages, key=lambda stage: stage == OUTSIDE), TOTAL]


def _relative_iqr(passes_s: Sequence[float]) -> float:
    """The interquartile range over the median. Not a standard error: slow periods last for many passes."""
    if len(passes_s) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(passes_s, n=4, method="inclusive")
    return (high - low) / middle if middle else 0.0


def _machine_speed_change(first: Attempt, later: Attempt) -> float:
    if not (first.yardstick_s and later.yardstick_s) or first.threads != later.threads:
        return 0.0
    low, high = sorted(statistics.median(each.yardstick_s) for each in (first, later))
    return high / low - 1 if low else 0.0


def _mismatches(first: Attempt, later: Attempt) -> list[str]:
    found = []
    then, now = ([row.stage for row in each.rows if row.stage != OUTSIDE] for each in (first, later))
    for words, stages, others in (("It lacks", then, set(now)), ("It adds", now, set(then))):
        if odd := [stage for stage in stages if stage not in others]:
            found.append(f"Its stages differ. {words} {', '.join(odd)}.")
    if first.clock != later.clock:
        found.append(f"Its times are from {later.clock}, and the first's from {first.clock}.")
    elif shapes(first.inputs) != shapes(later.inputs):
        found.append(f"Its input has the shape {shapes(later.inputs)}, and the first's {shapes(first.inputs)}.")
    if bool(first.backward) != bool(later.backward):
        found.append("Only one of the two has a backward pass.")
    return found
