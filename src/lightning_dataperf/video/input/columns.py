"""The columns of a file list, named by its header or by the `columns` and `path_pattern` arguments."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_dataperf.util import csv_files
from lightning_dataperf.util.log import listing
from lightning_dataperf.video.input import cells, rows
from lightning_dataperf.video.input.rows import Label, Row

SEPARATORS = ",;\t "
ROLES = ("path", "label", "labels", "start", "end", "duration")
_HEADINGS = [
    (role, re.compile(rf"(?:\w+ )?(?:{words})s?(?: \w+)*"))
    for role, words in (
        ("path", "(?:file|video)? ?(?:path|name)|file|video"),
        ("label", "label|class|target"),
        ("label", "category|action|activity"),
        ("start", r"(?:start|begin)\w*"),
        ("end", r"(?:end|stop)\w*"),
        ("duration", "duration|dur"),
    )
]
_MILLISECONDS = re.compile(r"\b(?:ms|msec|millis\w*)\b")


@dataclass(frozen=True)
class ListFormat:
    """The `columns` and `path_pattern` arguments."""

    in_order: tuple[str, ...] = ()
    """A name for each column."""
    headings: Mapping[str, str] | None = None
    """Or the heading of each role's column."""
    pattern: str | None = None

    @classmethod
    def checked(cls, columns: Any, pattern: Any) -> "ListFormat":
        names = re.findall(r"[^\s,]+", columns) if isinstance(columns, str) else columns
        parts = [*names, *names.values()] if isinstance(names, Mapping) else names
        if names is not None and not (isinstance(parts, Sequence) and all(isinstance(each, str) for each in parts)):
            raise TypeError(f'`columns` must be like "path label" or {{"path": "clip"}}; got {columns!r:.100}.')
        if pattern is not None and not _fields(pattern):
            raise ValueError(f'`path_pattern` must name columns, as "{{label}}/{{id}}.mp4" does; got {pattern!r}.')
        if names is None:
            return cls(pattern=pattern)
        roles = [name for name in names if name in ROLES]
        if isinstance(names, Mapping) and len(roles) < len(names):
            raise ValueError(f"The keys of `columns` must be among {listing(ROLES)}; got {listing(list(names))}.")
        if pattern is None and "path" not in roles:
            raise ValueError(f"`columns` must have a 'path', unless `path_pattern` is given; got {columns!r}.")
        if len({role.removesuffix("s").replace("duration", "end") for role in roles}) < len(roles):
            raise ValueError(f"`columns` may have one path, label or labels, start, and end or duration: {columns!r}.")
        return cls((), dict(names), pattern) if isinstance(names, Mapping) else cls(tuple(names), None, pattern)

    @property
    def fields(self) -> list[str]:
        """The columns that `pattern` names, as plain words."""
        return list(map(words, _fields(self.pattern)))


def _fields(pattern: Any) -> list[str]:
    try:
        found = [field for _, field, _, _ in string.Formatter().parse(pattern) if field is not None]
    except (TypeError, ValueError):
        return []
    return found if all(found) else []


def words(heading: str) -> str:
    """`Start (s)` and `start_s` are the same heading."""
    return " ".join(re.findall(r"[^\W_]+", heading.lower()))


class _PathFormatter(string.Formatter):
    """Fills `path_pattern` from a row's cells, which are text until a format such as `06d` asks for a number."""

    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return kwargs[words(field_name)], field_name

    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec.startswith("0") or format_spec.endswith(("d", "f", "g")):
            value = int(float(value)) if float(value).is_integer() else float(value)
        return format(value, format_spec)


def filled(pattern: str, values: Mapping[str, str]) -> str | None:
    try:
        return _PathFormatter().vformat(pattern, (), values)
    except ValueError:
        return None


class Columns:
    """Which column holds what, by which a list's rows are parsed."""

    def __init__(self, separator: str, headings: Sequence[str], form: ListFormat, is_header: bool) -> None:
        self.separator, self.headings, self._form, self._is_header = separator, list(headings), form, is_header
        self._words = list(map(words, headings))
        self.places = self._places()
        """The column of each role."""
        self._in_pattern = [self._words.index(field) for field in form.fields if field in self._words]
        if not form.in_order and form.headings is None and form.pattern is not None:
            # Times in a file's name, as in Kinetics, say where it was cut from. They are no range within it.
            if any(self.places.get(role) in self._in_pattern for role in ("start", "end", "duration")):
                self.places = {role: at for role, at in self.places.items() if role in ("path", "label")}
            if "path" not in form.fields:
                self.places.pop("path", None)
        self.is_usual = self.places == dict(zip(("path", "label", "start", "end"), range(len(headings)), strict=False))
        """Whether these are just the columns of a list with no header."""
        self.is_usual &= len(self.places) == len(headings) and form == ListFormat()

    def _places(self) -> dict[str, int]:
        if self._form.in_order:
            return {name: at for at, name in enumerate(self.headings) if name in ROLES}
        if self._form.headings is not None:
            named = {role: words(heading) for role, heading in self._form.headings.items()}
            return {role: self._words.index(name) for role, name in named.items() if name in self._words}
        found: dict[str, int] = {}
        for role, heading in _HEADINGS:
            # Of `video_id` and `video_path`, the path; of `label` and `label_name`, the label.
            fitting = [at for at, name in enumerate(self._words) if heading.fullmatch(name)]
            if fitting := [at for at in fitting if at not in found.values()]:
                ranks = [("path" not in self._words[at], len(self._words[at].split()), at) for at in fitting]
                found.setdefault(role, min(ranks)[2])
        if "end" in found or "start" not in found:  # It is then the video's own, or says nothing new.
            found.pop("duration", None)
        return found

    @property
    def missing(self) -> list[str]:
        """The headings that the arguments name and this line lacks."""
        named = [*map(words, (self._form.headings or {}).values()), *self._form.fields]
        return [name for name in named if name not in self._words and name not in self.places]

    @property
    def in_frames(self) -> bool | None:
        """`None` unless the headings name the unit of ranges."""
        ranges = " ".join(self._words[at] for role, at in self.places.items() if role in ROLES[3:])
        return True if "frame" in ranges else False if re.search(r"sec|time|milli|\bm?s\b", ranges) else None

    def describe(self) -> str:
        roles = {at: "ignored" for at in range(len(self.headings)) if self.headings[at]}
        roles |= dict.fromkeys(self._in_pattern, "in the path") | {at: role for role, at in self.places.items()}
        each = [(self.headings[at], role) for at, role in sorted(roles.items())]
        return ", ".join(role if words(heading) == role else f"{heading} ({role})" for heading, role in each)

    def split(self, text: str) -> list[str]:
        """A row's cells. Where spaces part them, a path in the first column may hold spaces too."""
        if self.separator != " ":
            return csv_files.split(text, self.separator)
        found = csv_files.split(text.strip().replace("\t", " "), " ")
        ends = (at + 1 for at, cell in enumerate(found) if cell.lower().endswith(rows.EXTENSIONS))
        end = next(ends, 1) if self.places.get("path") == 0 else 1
        return [" ".join(found[:end]), *found[end:]]

    def label_kind(self, text: str) -> type:
        if "label" not in self.places:
            return tuple if "labels" in self.places else type(None)
        return cells.label_kind(self._cell(self.split(text), "label"))

    def parse(self, text: str, kind: type) -> Row | None:
        """`kind` is the type of this list's labels."""
        found = self.split(text)
        takes_the_rest = self.places.get("labels") == len(self.headings) - 1
        may_have_more = takes_the_rest or (self._is_header and not self.is_usual and not self._form.in_order)
        if any(found[len(self.headings) :]) and not may_have_more:
            return None
        label: Label = self._cell(found, "label") or None
        if kind is tuple:
            label = self._several_labels(found[self.places["labels"] :] if takes_the_rest else found)
        elif kind is int:
            label = cells.class_number(label)
        name, times = self._path(found), self._range(found)
        return Row(name, label, *times) if name and times and isinstance(label, kind) else None

    def _cell(self, found: list[str], role: str) -> str:
        return found[at] if (at := self.places.get(role, len(found))) < len(found) else ""

    def _several_labels(self, found: list[str]) -> tuple[str, ...]:
        """The last column takes the rest of the row. A cell may also hold several, as in `2 4` or `run|jump`."""
        cell = ",".join(found) if self.places["labels"] == len(self.headings) - 1 else self._cell(found, "labels")
        parts = re.split(r"[,;|]" if re.search(r"[^\d\s,;|\[\]]", cell) else r"\D", cell.strip("[]"))
        return tuple(cells.unquoted(part.strip()) for part in parts if part.strip())

    def _path(self, found: list[str]) -> str | None:
        name = cells.unquoted(self._cell(found, "path"))
        if self._form.pattern is None:
            return name
        values = {role: self._cell(found, role) for role in self.places} | {"path": name}
        values |= dict(zip(self._words, map(cells.unquoted, found), strict=False))
        return filled(self._form.pattern, values) if all(map(values.get, self._form.fields)) else None

    def _range(self, found: list[str]) -> tuple[float, float] | None:
        start, end, duration = (self._time(found, role) for role in ("start", "end", "duration"))
        if start is None or end is None or duration is None:
            return None
        if not self._cell(found, "duration"):
            return start, end
        return (start, start + duration) if duration > 0 and not start < 0 < start + duration else None

    def _time(self, found: list[str], role: str) -> float | None:
        if not (cell := self._cell(found, role)):
            return 0
        value = cells.time(cells.ungrouped(cell, self.separator))
        return value / 1000 if value and _MILLISECONDS.search(self._words[self.places[role]]) else value
