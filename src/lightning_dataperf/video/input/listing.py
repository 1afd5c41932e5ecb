"""The rows of one split as the user gave them, before any video is opened."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from lightning_dataperf.video.input.rows import ListRow


@dataclass
class Listing:
    """The rows of a file list, of a folder of classes, or of a Python list."""

    title: str
    base: str
    """The folder that relative paths are tried in first."""
    numbered: str | None = None
    """The word for a row's number, if rows have one."""
    names: dict[str, int] = field(default_factory=dict)
    """Each file as it was written, and its number."""
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    """Five for each row: its file's number, label, line, start and end."""
    label_texts: dict[str | tuple[str, ...], int] = field(default_factory=dict)
    """Unless labels are single numbers: each as it was written, and what stands for it in `numbers`."""
    class_folders: list[str] | None = None
    faults: list[tuple[int, str, str]] = field(default_factory=list)
    """For each row that cannot be parsed: its line, its text and the fault."""
    other_splits: list[int] = field(default_factory=list)
    """The lines of the rows that a `split` column gives to other splits."""
    notes: list[str] = field(default_factory=list)
    columns: str | None = None
    """How a file list's columns were read."""
    in_frames: bool | None = None
    """The unit of its ranges, if its header or its clock times say."""
    has_labels: bool = True
    has_ranges: bool = False

    def add(self, line: int, row: ListRow) -> None:
        name, label, start, end = row
        if label is None:
            label, self.has_labels = 0, False
        elif not isinstance(label, int):
            label = self.label_texts.setdefault(label, len(self.label_texts))
        self.numbers.extend((self.names.setdefault(name, len(self.names)), label, line, start, end))

    def where(self, line: int) -> str:
        return f"{self.title}, {self.numbered} {line}: " if self.numbered else ""


def commonest_kind(counts: Mapping[type, int]) -> type:
    """A list has one type of label: that of most rows, and numbers if it is a tie. Any other row is a bad one."""
    kinds: list[type] = [int, str, tuple, type(None)]
    return max(kinds, key=lambda kind: counts.get(kind, 0))
