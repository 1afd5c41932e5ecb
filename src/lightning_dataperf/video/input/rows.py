"""One line of a file list whose columns have no names: `path [label [start [end]]]`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_dataperf.util import csv_files
from lightning_dataperf.video.input import cells

EXTENSIONS = tuple(
    f".{name}"
    for name in "mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts flv wmv 3gp ogv mxf gif mjpeg y4m".split()  # noqa: SIM905
)
VIDEO_NAME = re.compile(rf"""(.*\.(?:{"|".join(each[1:] for each in EXTENSIONS)})["']?)(?:([\s,;].*))?$""", re.I)
"""Splits a line after the last name of a video in it."""
_PLAIN = re.compile(r"""([^\s,;"'#]+) ([0-9]{1,15})(?: (-?[0-9]{1,15}(?:\.[0-9]+)?) (-?[0-9]{1,15}(?:\.[0-9]+)?))?""")
PLAIN_LINES = re.compile(f"^{_PLAIN.pattern}$", re.MULTILINE)
_BAD_TIME = re.compile(r"""(?:.* -?\d|\d+:\d)[^\s"']*""")
"""A name that ends in `3s` or `0:01-0:03` is more likely a label and a time that we cannot read."""
_DECIMAL_COMMAS = re.compile(r"(?:[;\t] *-?[\d:]+(?:,\d+)?){2,3};*$")

Label = int | str | tuple[str, ...] | None
"""A class's number, its name, several of either, or no label."""


class ListRow(NamedTuple):
    """One row as the user wrote it. An end of 0 is the video's."""

    name: str
    label: Label
    start: float = 0
    end: float = 0


def parse(text: str, kind: type) -> ListRow | None:
    """`kind` is the type of this list's labels."""
    numbered = parse_numbered(text) if kind is int else None
    if numbered is not None and numbered.name.lower().endswith(EXTENSIONS):
        return numbered
    row = parse_named(text)
    if kind is int:  # Unless a cell is empty, the path has another ending, or the row is a bad one.
        label = cells.class_number(row.label) if row else None
        return row._replace(label=label) if row and label is not None else numbered
    return row if row and isinstance(row.label, kind) else None


def parse_numbered(text: str) -> ListRow | None:
    """A row whose label is a number. Numbers are taken from the right, so a path may hold spaces."""
    if plain := _PLAIN.fullmatch(text):  # Nearly every row, and quick.
        name, label, start, end = plain.groups("0")
        return ListRow(name, int(label), float(start), float(end))
    text = _with_decimal_points(text)
    for separator in (";", ",", None):  # One line has one separator.
        parts = text.rstrip(separator).rsplit(separator, 3)
        for fields in range(len(parts) - 1, 0, -1):
            label, *times = parts[-fields:]
            name = parts[0] if fields == len(parts) - 1 else text.rstrip(separator).rsplit(separator, fields)[0]
            if (number := cells.class_number(label)) is not None and (row := with_range(name.strip(), number, times)):
                return row._replace(name=cells.unquoted(row.name))
            if all(cells.number(each) is not None for each in parts[-fields:]):  # But no valid label and range.
                return None
    return None


def parse_named(text: str) -> ListRow | None:
    """A row whose label is a name, or missing. Names may hold spaces, so the path must end as a video's does."""
    if not (found := VIDEO_NAME.match(_with_decimal_points(text))):
        return None
    name, rest = cells.unquoted(found[1]), (found[2] or "").strip(" ").rstrip(",;\t ")
    if rest.startswith((",", ";", "\t")):
        label, *times = csv_files.split(rest.lstrip("\t").removeprefix(rest[0]), rest[0]) or [""]
    else:
        words, times = rest.split(), []
        while len(words) > 1 and cells.time(words[-1]) is not None:
            times.insert(0, words.pop())
        if _BAD_TIME.fullmatch(label := " ".join(words)) and not cells.CLOCK.fullmatch(label):
            return None
        label = cells.unquoted(label)
    if cells.CLOCK.fullmatch(label):
        return with_range(name, None, [label, *times])
    return with_range(name, label or None, [time or 0 for time in times])


def with_range(name: str, label: Label, times: Sequence[Any]) -> ListRow | None:
    """`None` unless `times` are at most a start and an end."""
    values = [value for value in map(cells.time, times) if value is not None]
    return ListRow(name, label, *values) if len(values) == len(times) <= 2 else None


def label_kind(text: str) -> type:
    """`int`, `str` or `NoneType`: what this line seems to have as its label."""
    if _PLAIN.fullmatch(text) or not (found := VIDEO_NAME.match(text)):
        return int
    if row := parse_named(text):
        return cells.label_kind(str(row.label or ""))
    return cells.label_kind(next(iter(re.findall(r"[^\s,;]+", found[2] or "")), "0"))  # A bad row: by its first word.


def _with_decimal_points(text: str) -> str:
    return _DECIMAL_COMMAS.sub(lambda fields: fields[0].replace(",", "."), text)
