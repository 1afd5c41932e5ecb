"""The index's row for each cut."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from lightning_dataperf.speech.input import tags
from lightning_dataperf.speech.options import GroupBy

ROW = np.dtype(
    [
        ("offset", "<u8"),  # Of its text in the manifest, or of the cut in a list.
        ("duration", "<f8"),
        ("key", "<u8"),  # The XXH3 of its ID.
        ("length", "<u4"),
        ("line", "<u4"),
        ("rate", "<u4"),  # 0 with no recording, or one of the marks below.
        ("label", "<u4"),
    ]
)
UNKNOWN_RATE = (1 << 32) - 1
"""The rate of a NeMo row that gives none."""
SKIPPED, NOT_PASSED = (1 << 32) - 2, (1 << 32) - 3
LEFT_OUT = {SKIPPED: "_skipme", NOT_PASSED: "validation_status"}
"""The rate of a NeMo row that is left out, and the field that says so."""
MAX_SECONDS = 1e12
NO_LABEL = ""
CutFacts = tuple[str, float, int, str]
"""A cut's ID, duration, sampling rate and label."""


class MalformedCut(Exception):
    """A cut's JSON cannot be used. The message has the fault and the fix, and `number` says which text."""

    number = 0


class LabelNumbers(dict[str, int]):
    """Numbers each label as it is first seen."""

    def __missing__(self, label: str) -> int:
        self[label] = len(self)
        return len(self) - 1

    def renumber(self, rows: np.ndarray, names: list[str]) -> None:
        """Give our numbers to rows whose labels are places in `names`."""
        if (numbers := [self[name] for name in names]) != list(range(len(names))):
            rows["label"] = np.array(numbers, np.uint32)[rows["label"]]


def key_of(cut_id: str) -> int:
    return xxh3_64_intdigest(cut_id.encode(errors="surrogatepass"))


def as_label(value: object) -> str:
    return NO_LABEL if value is None or not str(value).strip() else str(value)


def label_of(cut: Any, group_by: GroupBy) -> str:
    """From the first supervision that has the field, else from the cut."""
    if not isinstance(group_by, str):
        return NO_LABEL if group_by is None else as_label(group_by(cut))
    labels = (as_label(getattr(holder, group_by, None)) for holder in (*cut.supervisions, cut))
    return next(filter(None, labels), NO_LABEL)


def rate_of(cut: Any) -> int:
    return int(cut.sampling_rate) if cut.has_recording else 0


def is_seconds(value: Any) -> bool:
    is_number = isinstance(value, (int, float, np.number)) and not isinstance(value, bool)
    return is_number and bool(0 <= value <= MAX_SECONDS)


def start_fault(cut: Any) -> str | None:
    """lhotse accepts any `start`, and then fails in a worker or reads from the end of the file."""
    for part in tags.parts_of(cut):
        if not is_seconds(part.start):
            return f"cut {cut.id!r:.100} has a `start` of {part.start!r:.100}. Make it 0 or more, in seconds."
    return None


def facts_of(cut: Any, group_by: GroupBy) -> CutFacts:
    duration = cut.duration
    if not is_seconds(duration):
        duration = math.nan  # `CutChecker` refuses it, with its file and line.
    return str(cut.id), float(duration), rate_of(cut), label_of(cut, group_by)


def tabulate(columns: Iterable[Sequence[Any]], labels: LabelNumbers) -> np.ndarray:
    """Rows from the four columns of `CutFacts`, or from none if there are no cuts."""
    ids, durations, rates, names = list(columns) or [()] * 4
    rows = np.zeros(len(ids), ROW)
    try:
        keys = list(map(xxh3_64_intdigest, map(str.encode, ids)))
    except UnicodeEncodeError:
        keys = list(map(key_of, ids))
    numbers = map(labels.__getitem__, names)
    for name, values in (("key", keys), ("duration", durations), ("rate", rates), ("label", numbers)):
        rows[name] = np.fromiter(values, ROW[name], len(rows))
    return rows
