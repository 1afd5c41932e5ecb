"""What is known of one attempt, as plain data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

OUTSIDE, TOTAL = "(outside)", "(total)"


@dataclass(frozen=True)
class Op:
    op: str
    matmul_conv: bool
    shapes: str
    dtype: str
    calls: float
    time_s: float
    """These two are for one pass."""


@dataclass(frozen=True)
class StageRow:
    """Every figure is computed from `ops`, so no row can contradict itself."""

    stage: str
    batch_size: float
    ops: list[Op] = field(repr=False)
    passes_s: list[float] = field(default_factory=list, repr=False)
    """The stage's time in each pass, which shows the noise."""

    @property
    def matmul_conv_s(self) -> float:
        return math.fsum(op.time_s for op in self.ops if op.matmul_conv)

    @property
    def other_s(self) -> float:
        return math.fsum(op.time_s for op in self.ops if not op.matmul_conv)

    @property
    def time_s(self) -> float:
        return self.matmul_conv_s + self.other_s

    @property
    def fps_matmul_conv(self) -> float:
        return self._fps(self.matmul_conv_s)

    @property
    def fps_other(self) -> float:
        return self._fps(self.other_s)

    @property
    def fps_all(self) -> float:
        return self._fps(self.time_s)

    def _fps(self, seconds: float) -> float:
        return self.batch_size / seconds if seconds else math.inf


@dataclass(frozen=True, eq=False)
class Sample:
    """Some values of one tensor, from places that depend only on its size."""

    shape: list[int]
    values: np.ndarray
    not_finite: int = 0
    """Over the whole tensor."""
    turn: int = 0
    """Its place among the outputs of the pass."""


@dataclass(eq=False, repr=False)
class Attempt:
    rows: list[StageRow]
    backward: list[StageRow] = field(default_factory=list)
    name: str = ""
    clock: str = "cpu"
    """Whose time this is: "cpu", "cuda" or "csv"."""
    threads: int = 0
    unprofiled_s: float = 0.0
    yardstick_s: list[float] = field(default_factory=list)
    """A fixed piece of work, timed beside each pass, which shows how fast the machine ran."""
    notes: list[str] = field(default_factory=list)
    inputs: list[Sample] = field(default_factory=list)
    weights: list[Sample] = field(default_factory=list)
    outputs: dict[str, list[Sample]] = field(default_factory=dict)
    """The model's own is under `OUTSIDE`."""

    @property
    def total(self) -> StageRow:
        return total(self.rows)

    def phases(self) -> dict[str, list[StageRow]]:
        return {"forward": self.rows} | ({"backward": self.backward} if self.backward else {})


def total(rows: Sequence[StageRow]) -> StageRow:
    passes_s = [math.fsum(each) for each in zip(*(row.passes_s for row in rows), strict=False)]
    return StageRow(TOTAL, rows[0].batch_size, [op for row in rows for op in row.ops], passes_s)


def merged(ops: Iterable[Op], scale: float = 1.0) -> list[Op]:
    """One entry for each op, shapes and dtype, the longest first."""
    sums: dict[tuple[str, bool, str, str], list[float]] = {}
    for op in ops:
        entry = sums.setdefault((op.op, op.matmul_conv, op.shapes, op.dtype), [0.0, 0.0])
        entry[0] += op.calls
        entry[1] += op.time_s
    found = (Op(*key, calls * scale, time_s * scale) for key, (calls, time_s) in sums.items())
    return sorted(found, key=lambda op: -op.time_s)


def averaged(stage: str, passes: Sequence[list[Op]], sizes: Sequence[int]) -> StageRow:
    """Over the middle half of the passes, unless the stage runs in only some of them."""
    batch_size = sum(sizes) / len(sizes)
    passes_s = [math.fsum(op.time_s for op in ops) * batch_size / size for ops, size in zip(passes, sizes, strict=True)]
    left_out = len(passes) // 4 if all(passes_s) else 0
    kept = sorted(range(len(passes)), key=passes_s.__getitem__)[left_out : len(passes) - left_out]
    ops = merged((op for number in kept for op in passes[number]), batch_size / sum(sizes[number] for number in kept))
    return StageRow(stage, batch_size, ops, passes_s)
