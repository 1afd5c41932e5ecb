"""The data of one attempt: its ops and their two kinds, its stages, and the samples of its tensors."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

OUTSIDE, TOTAL = "(outside)", "(total)"
COMMUNICATION = "(communication)"
"""NCCL's kernels, which mostly wait for other ranks, whichever stage launched them."""
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_MATMUL_CONV = re.compile(
    r"\b(q?(de)?conv(olution|transpose)?|q?(bi)?linear|mat ?mul|(add|badd)?b?mm|(add)?mv|\w*gem[mv]|(tensor|v)?dot"
    r"|fully connected|inner product|attention|attn|sdpa|f?mha|flash|rnn|triton tem)\b"
)
_LOOKS_ALIKE = re.compile(r"\b(upsample|interpolate|resize|softmax|prepack|reorder|mask|triton (poi|per|red))\b")


@dataclass(frozen=True)
class Op:
    """The calls and time in one pass of one op, for one set of input shapes and one dtype."""

    op: str
    matmul_conv: bool
    shapes: str
    dtype: str
    calls: float
    time_s: float


@dataclass(frozen=True)
class StageRow:
    """One stage's ops and FPS. Every figure is computed from `ops`, so no row can contradict itself."""

    stage: str
    batch_size: float
    ops: list[Op] = field(repr=False)
    passes_s: list[float] = field(default_factory=list, repr=False)
    """The stage's time in each pass, which shows the noise."""
    module: str = ""
    """The class of its module, or of each in a group."""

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
class TensorSample:
    """Some values of one tensor, from places that depend only on its size."""

    shape: list[int]
    values: np.ndarray
    not_finite: int = 0
    """Counted over the whole tensor."""
    turn: int = 0
    """Its position in the order in which the pass made its outputs."""
    rows: np.ndarray | None = None
    """The start of its first rows, if a stage has selected by score. They can be matched in any order."""


@dataclass(eq=False, repr=False)
class Attempt:
    """One profile of one version of a model. `StageReport` adds printing, saving and loading."""

    rows: list[StageRow]
    backward: list[StageRow] = field(default_factory=list)
    name: str = ""
    clock: str = "cpu"
    """The source of the times: "cpu", "cuda" or "csv"."""
    threads: int = 0
    unprofiled_s: float = 0.0
    yardstick_s: list[float] = field(default_factory=list)
    """The time of a fixed reference computation after each pass, which shows how fast the machine ran."""
    notes: list[str] = field(default_factory=list)
    inputs: list[TensorSample] = field(default_factory=list)
    weights: list[TensorSample] = field(default_factory=list)
    outputs: dict[str, list[TensorSample]] = field(default_factory=dict)
    """Each stage's output tensors. The whole model's are under `OUTSIDE`."""
    hint: str = ""
    """How to see inside a stage that takes most of the time."""
    after_selection: list[str] = field(default_factory=list)
    """The stages that run after a selection by score that is itself in no stage."""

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
    """The mean of the middle half of the passes by time, or of all if the stage runs in only some."""
    batch_size = sum(sizes) / len(sizes)
    passes_s = [math.fsum(op.time_s for op in ops) * batch_size / size for ops, size in zip(passes, sizes, strict=True)]
    left_out = len(passes) // 4 if all(passes_s) else 0
    kept = sorted(range(len(passes)), key=passes_s.__getitem__)[left_out : len(passes) - left_out]
    ops = merged((op for number in kept for op in passes[number]), batch_size / sum(sizes[number] for number in kept))
    return StageRow(stage, batch_size, ops, passes_s)


@functools.lru_cache(4096)
def is_matmul_conv(op: str) -> bool:
    """By the words of its name in torch or a vendor's profiler. Of `/backbone/conv1/Relu`, only `Relu` counts."""
    words = " ".join(_WORDS.findall(op.rpartition("/")[2]) or _WORDS.findall(op)).lower()
    return words in ("dense", "einsum") or (bool(_MATMUL_CONV.search(words)) and not _LOOKS_ALIKE.search(words))
