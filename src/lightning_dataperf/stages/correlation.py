"""How well a later attempt's outputs correlate with the first attempt's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_dataperf.stages import reordering
from lightning_dataperf.stages.rows import OUTSIDE, Attempt, TensorSample
from lightning_dataperf.util.log import listing

_ROUNDING = 0.01  # What a cast to bfloat16 can change.


class OutputCorrelation(NamedTuple):
    """How well one output tensor correlates with the first attempt's."""

    turn: int
    stage: str
    pcc: float
    newly_not_finite: bool


class Correlations:
    """The PCC of each output tensor, in the order in which the pass made them."""

    def __init__(self, first: Attempt, later: Attempt, min_pcc: float) -> None:
        self.found: list[OutputCorrelation] = []
        self.unchecked: list[str] = []
        """Why outputs have no PCC."""
        self.notes: list[str] = []
        self._min_pcc = min_pcc
        self._selecting = {row.stage for row in later.rows if reordering.selects(row)}
        self._reordered: dict[str, list[int]] = {}
        """The stages whose selection came in another order, each with its outputs' numbers of rows."""
        self._shares: dict[str, str] = {}
        """For each of those, a note on how many of its rows were matched."""
        self._may_be_reordered: set[str] = set()
        if not (any(first.outputs.values()) and any(later.outputs.values())):
            self.unchecked.append("It or the first has no samples of its outputs, so there is no PCC.")
        elif not alike(first.inputs, later.inputs):
            self.unchecked.append("Its input differs from the first's, so there is no PCC. Give both the same one.")
        else:
            self._compare(first, later)

    def _compare(self, first: Attempt, later: Attempt) -> None:
        stages = [stage for stage in later.outputs if first.outputs.get(stage) or later.outputs[stage]]
        unordered, is_exact = [], True
        for stage in sorted(stages, key=lambda stage: min((each.turn for each in later.outputs[stage]), default=0)):
            if (then := first.outputs.get(stage)) is None:
                continue
            if stage in later.after_selection and not is_exact:  # We cannot see that selection, or its order.
                self._may_be_reordered |= {*later.after_selection, OUTSIDE}
            now = later.outputs[stage]
            pairs = list(zip(then, now, strict=True)) if len(then) == len(now) else []
            is_exact &= bool(pairs) and all(np.array_equal(one.values, other.values) for one, other in pairs)
            found = [(other, self._correlation(stage, one, other)) for one, other in pairs]
            kept = [each for other, each in found if not self._is_reordered(stage, other, each, later)]
            if not pairs or None in kept:
                self.unchecked.append(
                    f"The output of {stage} is {shapes(now):.200} against {shapes(then):.200}, so it has no PCC."
                )
                continue
            if len(kept) < len(found):
                unordered.append(stage)
                kept = [each for each in kept if each and each.pcc < self._min_pcc]  # A good part proves nothing.
            self.found += filter(None, kept)
        self.found.sort(key=lambda each: each.turn)
        if unordered:
            self.unchecked.append(
                f"Outputs of {listing(unordered)} depend on a selection by score, and cannot be matched up, so they "
                "have no PCC. To check them, profile that module by itself, with the same input in each attempt."
            )
        self.notes = [note for stage, note in self._shares.items() if stage not in unordered]

    def _correlation(self, stage: str, one: TensorSample, other: TensorSample) -> OutputCorrelation | None:
        """In place, or else over the rows that both have. `None` if their shapes differ and their rows do too."""
        value = pcc(one.values, other.values) if one.shape == other.shape else None
        if broken := value is not None and other.not_finite > one.not_finite:
            value = 0.0
        elif (
            (value is None or value < self._min_pcc)
            and (stage in self._selecting or self._reordered)
            and (shared := reordering.shared_rows(one.rows, other.rows)) is not None
        ):
            value = pcc(shared.first, shared.later)
            if stage in self._selecting:
                self._note_reordering(stage, math.prod(other.shape[:-1]), shared.share)
        return None if value is None else OutputCorrelation(other.turn, stage, value, broken)

    def _note_reordering(self, stage: str, rows: int, share: float) -> None:
        note = f"{stage} selects by score. Its PCC is over the {share:.0%} of its rows that both attempts have."
        self._shares.setdefault(stage, note)
        self._reordered.setdefault(stage, []).append(rows)

    def _is_reordered(self, stage: str, sample: TensorSample, found: OutputCorrelation | None, later: Attempt) -> bool:
        """Whether it differs after a reordered selection, and has an entry for each selected row or selects again."""
        if found is not None and (found.pcc >= self._min_pcc or found.newly_not_finite):
            return False
        lengths = {math.prod(sample.shape[:end]) for end in range(1, len(sample.shape) + 1)}
        return stage in self._may_be_reordered or any(
            sample.turn >= later.outputs[source][0].turn
            and (stage in self._selecting or stage == OUTSIDE or bool(lengths & {*counts, sum(counts)}))
            for source, counts in self._reordered.items()
        )


def pcc(one: np.ndarray, other: np.ndarray) -> float:
    """Pearson's correlation. Where that is undefined, 1 if the values agree and 0 if not."""
    finite = np.isfinite(one) & np.isfinite(other) if one.shape == other.shape else None
    if finite is None or not np.array_equal(one[~finite], other[~finite], equal_nan=True):
        return 0.0
    one, other = one[finite].astype(np.float64), other[finite].astype(np.float64)
    if len(one) < 3 or not (np.ptp(one) and np.ptp(other)) or np.array_equal(one, other):
        return float(_close(one, other, 5 * _ROUNDING))
    return float(np.corrcoef(one, other)[0, 1])


def alike(then: Sequence[TensorSample], now: Sequence[TensorSample]) -> bool:
    return shapes(then) == shapes(now) and all(
        _close(one.values, other.values, _ROUNDING) for one, other in zip(then, now, strict=True)
    )


def _close(one: np.ndarray, other: np.ndarray, share: float) -> bool:
    return one.shape == other.shape and np.allclose(one, other, share, 1e-6, equal_nan=True)


def shapes(samples: Sequence[TensorSample]) -> str:
    return ", ".join("×".join(map(str, sample.shape)) or "()" for sample in samples) or "none"
