"""A file list, a folder of classes or a list of paths, as rows. No video is touched here."""

import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_dataperf.util import csv_files
from lightning_dataperf.util.log import count, listing
from lightning_dataperf.video.input import rows

EXTENSIONS = tuple(
    f".{name}"
    for name in "mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts flv wmv 3gp ogv mxf gif mjpeg y4m".split()  # noqa: SIM905
)
_LISTS = (".txt", ".csv", ".tsv")
_ONE_SOURCE = "A list holds videos only: pass one file list or one folder by itself, or join the file lists into one."
_FORM = "Write `path label [start [end]]`, with a whole number from 0 as the label"


@dataclass
class Listing:
    """The rows of one split as the user gave them, before any video is opened."""

    title: str
    base: str
    """The folder that relative paths are tried in first."""
    numbered: str | None = None
    """The word for a row's number, if rows have one."""
    names: dict[str, int] = field(default_factory=dict)
    """Each file as it was written, and its number."""
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    """Five for each row: its file's number, label, line, start and end."""
    faults: list[tuple[int, str, str]] = field(default_factory=list)
    """For each row that cannot be parsed: its line, its text and the fault."""
    notes: list[str] = field(default_factory=list)
    in_frames: bool | None = None
    """The unit of its ranges, if its header says."""
    has_labels: bool = True

    def add(self, line: int, name: str, label: int, start: float = 0, end: float = 0) -> None:
        self.numbers.extend((self.names.setdefault(name, len(self.names)), label, line, start, end))

    def where(self, line: int) -> str:
        return f"{self.title}, {self.numbered} {line}: " if self.numbered else ""


def read(argument: str, given: Any, classes: Sequence[str] | None = None) -> Listing:
    """`classes` are the training folder's, so that a folder which lacks one keeps the others' labels."""
    if not isinstance(given, (str, os.PathLike)):
        if not isinstance(given, Sequence) or isinstance(given, bytes):
            raise TypeError(
                f"`{argument}` must be a file list, a folder of class folders or a list of paths; got {given!r:.100}."
            )
        return _from_items(argument, given)
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        return _from_folder(path, classes)
    if not os.path.exists(path):
        raise FileNotFoundError(f"`{argument}`: there is no file or folder {path}.")
    return _from_items(argument, [path]) if path.lower().endswith(EXTENSIONS) else _from_file(argument, path)


def classes_in(given: Any) -> list[str] | None:
    if isinstance(given, (str, os.PathLike)) and os.path.isdir(folder := os.path.expanduser(given)):
        with os.scandir(folder) as entries:
            return sorted(each.name for each in entries if each.is_dir() and not each.name.startswith((".", "__")))
    return None


def _from_items(argument: str, items: Sequence[Any]) -> Listing:
    found = Listing(f"`{argument}`", os.getcwd(), "item")
    for number, item in enumerate(items):
        name, *fields = item if isinstance(item, (tuple, list)) and item else (item, number)
        if isinstance(name, (str, os.PathLike)) and (row := rows.numbers(fields)):
            if isinstance(item, (str, os.PathLike)) and os.fspath(item).lower().endswith(_LISTS):
                raise ValueError(f"`{argument}` holds the file list {name}. {_ONE_SOURCE}")
            found.add(number, os.fspath(name), *row)
        else:
            found.faults.append((number, f"{item!r:.200}", "is not a path, or a path with one to three numbers"))
    if found.names and all(os.path.isdir(os.path.expanduser(name)) for name in found.names):
        raise ValueError(f"`{argument}` holds folders. {_ONE_SOURCE}")
    return found


def _from_folder(folder: str, known: Sequence[str] | None) -> Listing:
    found, own, others = Listing(folder, folder), classes_in(folder) or [], 0
    labels = {name: number for number, name in enumerate(known or own)}
    if unknown := [name for name in own if name not in labels]:
        fault = f"{folder} has classes that the training folder lacks: {listing(unknown)}."
        raise ValueError(f"{fault} Rename or add them.")
    for top, name in _walk(folder):
        if not name.lower().endswith(EXTENSIONS):
            others += 1
        elif top or not own:
            found.add(0, name, labels.get(top, 0))
        else:
            found.faults.append((0, os.path.join(folder, name), "is outside the class folders"))
    found.has_labels = bool(own)
    if others:
        found.notes.append(f"Left out {count(others, 'file')} not named like a video.")
    return found


def _walk(folder: str) -> Iterator[tuple[str, str]]:
    """Each file's class folder, and its path from `folder`."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, inner, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent) + os.sep
        circular = [name for name in inner if real.startswith(os.path.realpath(os.path.join(parent, name)) + os.sep)]
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__")) and name not in circular)
        prefix = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
        top = prefix.partition(os.sep)[0]
        yield from ((top, prefix + name) for name in sorted(names) if not name.startswith("."))


def _from_file(argument: str, path: str) -> Listing:
    found = Listing(path, os.path.dirname(path), "line")
    with csv_files.open_text(path, f"For one video, pass `{argument}` a list.") as file:
        header = None
        for line, whole in enumerate(file, 1):
            if not (text := whole.strip()) or text.startswith("# "):
                continue
            if row := header.parse(whole) if header else rows.parse_row(text):
                found.add(line, *row)
            elif text.startswith("#") or not text.strip(",;"):
                continue
            elif not (header or found.names) and (header := rows.parse_header(whole)):
                if found.faults:  # A title, or Excel's `sep=,`.
                    found.notes.append(f"Left out {count(len(found.faults), 'line')} above the header.")
                found.in_frames, found.faults = header.in_frames, []
            else:
                found.faults.append((line, f"{text!r:.200}", f"is not a row. {_FORM}"))
    return found
