"""Turning class names, and several labels in a row, into numbers that every split shares."""

import collections
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from lightning_dataperf.util.log import listing as listed
from lightning_dataperf.video.input.listing import Listing

_MAX_CLASSES = 1_000_000


def names_in(listing: Listing) -> list[str] | None:
    """A split's own classes, in the order of their labels. `None` if each row has just a number."""
    if listing.class_folders or not listing.label_texts:
        return listing.class_folders or None
    names = {_normalised(name) for text in listing.label_texts for name in _parts(text)}
    if not _has_several(listing) or not all(map(str.isdecimal, names)):
        return sorted(names)
    if (highest := max(map(int, names), default=0)) >= _MAX_CLASSES:
        raise ValueError(f"{listing.title} has the label {highest}. With several labels in a row, number them from 0.")
    return list(map(str, range(highest + 1)))


def alike(names: Sequence[str]) -> list[str]:
    """The names that differ from another only in case or punctuation, which may be typing errors."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[re.sub(r"[\s_.-]", "", name.casefold())].append(name)
    return [name for group in groups.values() if len(group) > 1 for name in group]


class Labels:
    """What a batch holds for each of a listing's labels."""

    def __init__(self, listing: Listing, classes: Sequence[str] | None, source: str) -> None:
        """`classes` are those of the argument `source`, so that a split which lacks one keeps the others' labels."""
        self._width = len(classes or ()) if _has_several(listing) else None
        exact = {name: number for number, name in enumerate(classes or ())}
        numbers = {_normalised(name): number for name, number in exact.items()}
        used = {*(listing.class_folders or ()), *(name for text in listing.label_texts for name in _parts(text))}
        if unknown := sorted(name for name in used if _normalised(name) not in numbers):
            fix = "Rename or add them." if classes else "Give both the same kind of label."
            raise ValueError(f"{listing.title} has classes that {source} lacks: {listed(unknown)}. {fix}")
        self.numbers = [
            [exact.get(name, numbers[_normalised(name)]) for name in _parts(text)] for text in listing.label_texts
        ]
        """For each of `listing.label_texts`."""

    def of_rows(self, written: np.ndarray) -> np.ndarray:
        """One number for each row: its class, or with several labels its place in `numbers`."""
        if self._width is None and self.numbers:
            return np.array(self.numbers, np.int64).ravel().take(written)
        return written

    def for_batch(self, labels: np.ndarray) -> np.ndarray:
        """With several labels in a row, a float for each class: 1 if the row has it."""
        if self._width is None:
            return labels
        found = np.zeros((len(labels), self._width), np.float32)
        for row, label in zip(found, labels.tolist(), strict=True):
            row[self.numbers[label]] = 1
        return found

    def digest(self) -> bytes:
        return b"" if self._width is None else repr(self.numbers).encode()


def _has_several(listing: Listing) -> bool:
    return isinstance(next(iter(listing.label_texts), None), tuple)


def _parts(text: str | tuple[str, ...]) -> list[str]:
    if isinstance(text, str):
        return [text]
    return [str(int(name)) if name.isdecimal() else name for name in text]


def _normalised(name: str) -> str:
    """Other spellings of an accent, full-width letters and no-break spaces look the same, so they are the same."""
    return " ".join(unicodedata.normalize("NFKC", name).split())
