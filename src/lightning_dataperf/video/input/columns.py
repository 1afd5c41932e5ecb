"""The columns of a file list, named by its header or by the `columns` and `path_pattern` arguments."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_dataperf.util import csv_files
from lightning_dataperf.util.log import listing
from lightning_dataperf.video.input import cells, rows
from lightning_dataperf.video.input.rows import Label, ListRow

SEPARATORS = ",;\t "
_TIMES = ("start", "end", "duration")
ROLES = ("path", "label", "labels", *_TIMES, "split")
_STANDS_FOR = {"labels": "label", "duration": "end"}
_IGNORED = "_"
_HEADINGS = [
    (role, re.compile(rf"(?:\w+ )?(?:{words})s?(?: \w+)*"))
    for role, words in (
        ("path", "(?:file|video)? ?(?:path|name)|file|video"),
        ("label", "label|class|target"),
        ("label", "category|action|activity"),
        ("start", r"(?:start|begin)\w*"),
        ("end", r"(?:end|stop)\w*"),
        ("duration", "duration|dur"),
        ("split", "split|subset|partition|set$"),
    )
]
_FRACTION = re.compile(r"\d[.,]\d")
_MILLISECONDS = re.compile(r"\b(?:ms|msec|millis\w*)\b")


@dataclass(frozen=True)
class ListFormat:
    """The `columns` and `path_pattern` arguments."""

    in_order: tuple[str, ...] = ()
    """A name for each column."""
    headings: Mapping[str, str | None] | None = None
    """Or the heading of some roles' columns. `None` says that no column has that role."""
    pattern: str | None = None

    @classmethod
    def checked(cls, columns: Any, pattern: Any) -> "ListFormat":
        names = re.findall(r"[^\s,]+", columns) if isinstance(columns, str) else columns
        parts = (
            [*names, *(each for each in names.values() if each is not None)] if isinstance(names, Mapping) else names
        )
        if names is not None and not (isinstance(parts, Sequence) and all(isinstance(each, str) for each in parts)):
            raise TypeError(f'`columns` must be like "path label" or {{"path": "clip"}}; got {columns!r:.100}.')
        if pattern is not None and not _fields(pattern):
            raise ValueError(f'`path_pattern` must name columns, as "{{label}}/{{id}}.mp4" does; got {pattern!r}.')
        if names is None:
            return cls(pattern=pattern)
        roles = [name for name in names if name in ROLES]
        if isinstance(names, Mapping) and len(roles) < len(names):
            raise ValueError(f"The keys of `columns` must be among {listing(ROLES)}; got {listing(list(names))}.")
        if pattern is None and "path" not in roles and not isinstance(names, Mapping):
            raise ValueError(f"`columns` must have a 'path', unless `path_pattern` is given; got {columns!r}.")
        roles = [role for role in roles if not isinstance(names, Mapping) or names[role] is not None]
        if len({_STANDS_FOR.get(role, role) for role in roles}) < len(roles):
            raise ValueError(f"`columns` may have one path, label or labels, start, and end or duration: {columns!r}.")
        return cls((), dict(names), pattern) if isinstance(names, Mapping) else cls(tuple(names), None, pattern)

    @property
    def fields(self) -> list[str]:
        """The columns that `pattern` names, as plain words."""
        return list(map(words, _fields(self.pattern)))

    @property
    def asked_for(self) -> list[str]:
        """The headings that `headings` and `pattern` name, as plain words."""
        return [*(words(each) for each in (self.headings or {}).values() if each is not None), *self.fields]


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


def _several_labels(cell: str) -> tuple[str, ...]:
    """As in `2 4` or `run|jump`."""
    parts = re.split(r"[,;|]" if re.search(r"[^\d\s,;|\[\]]", cell) else r"\D", cell.strip("[]"))
    return tuple(cells.unquoted(part.strip()) for part in parts if part.strip())


class Columns:
    """Which column holds what, by which a list's rows are parsed."""

    def __init__(self, separator: str, header: Sequence[str], form: ListFormat) -> None:
        """The names of `form.in_order` replace the first of the `header`, which may be empty."""
        self.separator, self.headings, self._form = separator, [*form.in_order, *header[len(form.in_order) :]], form
        self._words = list(map(words, self.headings))
        self._header = list(map(words, header)) or self._words
        self._in_pattern = [self._words.index(field) for field in form.fields if field in self._words]
        self._decimal_mark = ""
        self.places = self._places()
        """The column of each role."""
        self.is_usual = self.places == dict(zip(("path", "label", "start", "end"), range(len(header)), strict=False))
        """Whether these are just the columns of a list with no header."""
        self.is_usual &= len(self.places) == len(header) and form == ListFormat()
        self.in_milliseconds = {role for role in self.places.keys() & _TIMES if _MILLISECONDS.search(self._unit(role))}

    def _places(self) -> dict[str, int]:
        """The roles that the user named, and each other one that a heading names."""
        form = self._form
        given = {role: heading and words(heading) for role, heading in (form.headings or {}).items()}
        given |= {name: name for name in form.in_order if name in ROLES}
        named = {role: self._words.index(name) for role, name in given.items() if name and name in self._words}
        settled = {*given, *(_STANDS_FOR.get(role) for role in named), *["duration"] * ("end" in given)}
        found = dict(named)
        for role, heading in _HEADINGS:
            if role not in settled and role not in found and (at := self._best_column(heading, found)) is not None:
                found[role] = at
        unwanted = {"duration"} if "end" in found or "start" not in found else set()  # It is then the video's own.
        # Times in a file's name, as in Kinetics, say where it was cut from. They are no range within it.
        if not named.keys() & _TIMES and any(found.get(role) in self._in_pattern for role in {*_TIMES} - unwanted):
            unwanted.update(_TIMES)
        if form.pattern is not None and "path" not in form.fields:
            unwanted.add("path")
        return {role: at for role, at in found.items() if role in named or role not in unwanted}

    def _best_column(self, heading: re.Pattern[str], taken: Mapping[str, int]) -> int | None:
        """Of `video_id` and `video_path`, the path; of `label` and `label_name`, the label; an end like its start."""
        others = {word for role in _TIMES if role in taken for word in self._header[taken[role]].split()}
        ranks = [
            (-len(others & {*name.split()}), "path" not in name, len(name.split()), at)
            for at, names in enumerate(zip(self._words, self._header, strict=True))
            for name in names
            if heading.fullmatch(name) and at not in taken.values() and self.headings[at] != _IGNORED
        ]
        return min(ranks)[-1] if ranks else None

    @property
    def missing(self) -> list[str]:
        """The headings that the arguments name and this line lacks."""
        from_pattern = self.places.keys() & self._form.fields
        return [name for name in self._form.asked_for if name not in self._words and name not in from_pattern]

    @property
    def in_frames(self) -> set[bool]:
        """For the columns of the range whose headings name a unit, whether that is frames."""
        units = [self._unit(role) for role in _TIMES if role in self.places]
        return {"frame" in unit for unit in units if re.search(r"frame|sec|time|milli|\bm?s\b", unit)}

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

    def find_decimal_mark(self, texts: Iterable[str]) -> None:
        """From the first time that shows it. It can only be in doubt where commas do not part the cells."""
        roles = [role for role in _TIMES if role in self.places]
        if roles and self.separator != ",":
            found = (self.split(text) for text in texts if _FRACTION.search(text))
            marks = (cells.decimal_mark(self._cell(row, role)) for row in found for role in roles)
            self._decimal_mark = next(filter(None, marks), "")

    def split_name(self, text: str) -> str:
        """The row's cell in the column that says which of train, val and test it is for."""
        return cells.unquoted(self._cell(self.split(text), "split"))

    def times(self, text: str) -> dict[str, str]:
        """The row's cell for each role of its range."""
        found = self.split(text)
        return {role: self._cell(found, role) for role in _TIMES}

    def ambiguous_time(self, text: str) -> str | None:
        """The row's first time whose point or comma could mark thousands or a fraction."""
        return next((cell for role, cell in self.times(text).items() if self._is_ambiguous(cell, role)), None)

    def parse(self, text: str, kind: type) -> ListRow | None:
        """`kind` is the type of this list's labels."""
        found = self.split(text)
        takes_the_rest = self.places.get("labels") == len(self._form.in_order or self.headings) - 1
        may_have_more = takes_the_rest or not (self.is_usual or self._form.in_order)
        if any(found[len(self.headings) :]) and not may_have_more:
            return None
        label: Label = self._cell(found, "label") or None
        if kind is tuple:
            first, used = self.places["labels"], {*self.places.values(), *self._in_pattern}
            rest = [cell for at, cell in enumerate(found) if at > first and at not in used and takes_the_rest]
            label = _several_labels(",".join([self._cell(found, "labels"), *rest]))
        elif kind is int:
            label = cells.class_number(label)
        name, times = self._path(found), self._range(found)
        return ListRow(name, label, *times) if name and times and isinstance(label, kind) else None

    def _cell(self, found: list[str], role: str) -> str:
        return found[at] if (at := self.places.get(role, len(found))) < len(found) else ""

    def _unit(self, role: str) -> str:
        return f"{self._words[self.places[role]]} {self._header[self.places[role]]}"

    def _path(self, found: list[str]) -> str | None:
        name = cells.unquoted(self._cell(found, "path"))
        if self._form.pattern is None:
            return name
        values = {role: self._cell(found, role) for role in self.places} | {"path": name}
        values |= dict(zip(self._words, map(cells.unquoted, found), strict=False))
        return filled(self._form.pattern, values) if all(map(values.get, self._form.fields)) else None

    def _range(self, found: list[str]) -> tuple[float, float] | None:
        start, end, duration = (self._time(found, role) for role in _TIMES)
        if start is None or end is None or duration is None:
            return None
        if not self._cell(found, "duration"):
            return start, end
        return (start, start + duration) if duration > 0 and not start < 0 < start + duration else None

    def _time(self, found: list[str], role: str) -> float | None:
        if not (cell := self._cell(found, role)):
            return 0
        value = None if self._is_ambiguous(cell, role) else cells.time(cells.ungrouped(cell, self._decimal_mark))
        return value / 1000 if value and role in self.in_milliseconds else value

    def _is_ambiguous(self, cell: str, role: str) -> bool:
        """Seconds often have three decimals. Milliseconds and frames more often have thousands."""
        if self._decimal_mark or not (found := cells.AMBIGUOUS.fullmatch(cell)):
            return False
        return found[1] == "," if self.separator == "," else role in self.in_milliseconds or "frame" in self._unit(role)
