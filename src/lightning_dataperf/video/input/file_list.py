"""Reading a file list: its titles, its header if it has one, and its rows."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from lightning_dataperf.util import csv_files, garbage
from lightning_dataperf.util.log import count, listing
from lightning_dataperf.video.input import cells, columns, rows, split_column
from lightning_dataperf.video.input.columns import SEPARATORS, Columns, ListFormat
from lightning_dataperf.video.input.listing import Listing, commonest_kind
from lightning_dataperf.video.input.rows import ListRow

_MAX_TITLE_LINES, _CHARACTERS_AT_ONCE = 30, 1 << 16
_LIKE_A_PATH = re.compile(r"\w\.[a-zA-Z]\w{1,3}\b|[a-zA-Z][/\\]\w")
_PATH_HEADING = re.compile(r"(?:(?:file|video|clip|path|name|id) ?)+")
_LABELS = {
    int: "a whole number from 0 as the label",
    str: "a class's name as the label",
    tuple: "any labels",
    type(None): "no label",
}
_BLANKS = {"label": None, "start": 0, "end": 0}
"""What a row has in place of a column that is ignored."""

_Line = tuple[int, str]


def read(argument: str, path: str, form: ListFormat) -> Listing:
    found = Listing(path, os.path.dirname(path), "line")
    with csv_files.open_text(path, f"For one video, pass `{argument}` a list.") as file:
        if form == ListFormat() and (plain := _read_plain(path, file)):
            return plain
        head = list(itertools.islice(_lines(file), _MAX_TITLE_LINES))
        if head and path.lower().endswith((".json", ".jsonl")) and head[0][1].lstrip().startswith(("[", "{")):
            raise ValueError(f"{path} is JSON, which is not read. Pass `{argument}` a list of `(path, label)` from it.")
        header_line, named = _header(head, form)
        if named is None and _holds_ids_and_names(head, form):
            form = ListFormat(("path", "label"), pattern=form.pattern)
        first = header_line + 1 if header_line else _first_row(head, found.base)
        if titles := [text.strip() for line, text in head if line < (header_line or first)]:
            found.notes.append(f"Left out {count(len(titles), 'line')} above the rows: {listing(titles, 3)}.")
        if form.in_order:
            named = _in_order(form, named, [text for line, text in head if line >= first])
        _check_columns(path, named, form, header_line)
        if named is not None and "split" in named.places:
            split_column.leave_out_others(argument, found, named, _lines(file, first, named))
        reader, others = _RowReader(named, form), set(found.other_splits)

        def own_lines() -> Iterator[_Line]:
            return (each for each in _lines(file, first, named) if each[0] not in others)

        if named is not None:
            named.find_decimal_mark(text for _, text in own_lines())
        kind = commonest_kind(collections.Counter(reader.label_kind(text) for _, text in own_lines()))
        _add_rows(found, own_lines(), reader, kind)
    return found


def _read_plain(path: str, file: TextIO) -> Listing | None:
    """Most lists are DALI's rows and nothing else. Reading those in bulk shortens every start."""
    found, line = Listing(path, os.path.dirname(path), "line"), 1
    with garbage.paused():
        while lines := file.readlines(_CHARACTERS_AT_ONCE):
            if len(matches := rows.PLAIN_LINES.findall("".join(lines))) < len(lines):
                return None
            names, *fields = zip(*matches, strict=True)
            if line == 1 and not _LIKE_A_PATH.search(names[0]):  # It may be a title.
                return None
            files = [found.names.setdefault(name, len(found.names)) for name in names]
            labels, starts, ends = ([float(cell or 0) for cell in column] for column in fields)
            found.numbers.frombytes(np.array([files, labels, range(line, line + len(lines)), starts, ends]).T.tobytes())
            found.has_ranges, line = found.has_ranges or any(starts + ends), line + len(lines)
    found.columns = "path, label" + ", start, end" * found.has_ranges
    return found


def _lines(file: TextIO, first: int = 1, named: Columns | None = None) -> Iterator[_Line]:
    """Those that are neither blank nor comments. A quoted cell may hold line breaks."""
    file.seek(0)
    lines = itertools.islice(file, first - 1, None)
    numbered = enumerate(lines, first) if named is None else csv_files.records(lines, named.separator, first)
    for line, text in numbered:
        if (bare := text.strip()).strip(",;") and not bare.startswith("# "):
            yield line, text


def _header(head: list[_Line], form: ListFormat) -> tuple[int, Columns | None]:
    """Of the lines above the first video's name, the one that is most like a header, and its number."""
    form = ListFormat(pattern=form.pattern) if form.in_order else form
    found = {}
    for (line, text), (_, following) in itertools.pairwise([*head, (0, SEPARATORS)]):
        if rows.VIDEO_NAME.match(text.strip()):
            break
        for separator in SEPARATORS:
            headings = csv_files.split(text.strip() if separator == " " else text, separator)
            named = Columns(separator, headings, form)
            if known := _known_headings(named, set(form.asked_for)):
                exact = sum(heading.lower() in columns.ROLES for heading in headings)
                found[known, separator != " " or " " in following, exact, line] = named
                break
    return (max(found)[-1], found[max(found)]) if found else (0, None)


def _known_headings(named: Columns, asked_for: set[str]) -> int:
    """How many columns of a line we have a use for. It is 0 for a title or a row."""
    headings = list(map(columns.words, named.headings))
    asked = {at for at, heading in enumerate(headings) if heading in asked_for}
    known = asked | {at for role, at in named.places.items() if role != "split"}
    if any(map(str.isdigit, headings)):
        return 0
    if len(known) > 1 or asked:
        return len(known)
    has_path = "path" in named.places and _PATH_HEADING.fullmatch(headings[named.places["path"]])
    return int((bool(has_path) or "label" in headings) and named.separator != " " and sum(map(bool, headings)) > 1)


def _holds_ids_and_names(head: list[_Line], form: ListFormat) -> bool:
    """As Something-Something's lists do: an ID for `path_pattern`, and then a class name or nothing."""
    if form.pattern is None or form != ListFormat(pattern=form.pattern) or not set(form.fields) <= {"path", "label"}:
        return False
    return not any(rows.VIDEO_NAME.match(text.strip()) or rows.parse_numbered(text.strip()) for _, text in head)


def _first_row(head: list[_Line], base: str) -> int:
    """In a list with no header, titles are the lines above the first video's name that name no file."""
    if not any(rows.VIDEO_NAME.match(text.strip()) for _, text in head):
        return next((line for line, text in head if not text.lower().startswith("sep=")), 1)
    for line, text in head:
        row = rows.parse_numbered(text.strip())
        exists = row and any(os.path.exists(os.path.join(folder, row.name)) for folder in (base, ""))
        if exists or _LIKE_A_PATH.search(text) or rows.VIDEO_NAME.match(text.strip()):
            return line
    return 1


def _in_order(form: ListFormat, header: Columns | None, texts: list[str]) -> Columns:
    """The columns that the user listed. A header that lines up with these rows adds its units and other columns."""

    def cells_found(separator: str) -> int:
        return sum(min(len(csv_files.split(text, separator)), len(form.in_order)) for text in texts)

    separator = max("\t;, ", key=cells_found)
    lines_up = header is not None and any(len(header.split(text)) == len(header.headings) for text in texts)
    if header is not None and lines_up and header.separator == separator and len(header.headings) >= len(form.in_order):
        return Columns(separator, header.headings, form)
    return Columns(separator, (), form)


def _check_columns(path: str, named: Columns | None, form: ListFormat, line: int) -> None:
    where = f"{path}, line {line}" if line else path
    if named is None:
        unnamed = [field for field in form.fields if field not in ("path", "label")]
        if wanted := [*filter(None, (form.headings or {}).values()), *unnamed]:
            raise ValueError(
                f'{path} has no header with {listing(wanted)}. Name its columns, as in `columns="id label"`.'
            )
    elif named.missing:
        raise ValueError(
            f"{where} has no column {listing(named.missing)}, only {listing(named.headings, 20)}. "
            "Fix `columns` or `path_pattern`."
        )
    elif "path" not in named.places and form.pattern is None:
        raise ValueError(
            f"{where}: no column holds a path; they are {listing(named.headings, 20)}. Pass a `path_pattern` such as "
            '"{label}/{youtube_id}_{time_start:06d}_{time_end:06d}.mp4", or name the column: `columns={"path": ...}`.'
        )
    elif len(named.in_frames) > 1:
        raise ValueError(
            f"{where}: its range mixes frames and seconds: {named.describe()}. Name both ends in `columns`."
        )


class _RowReader:
    """Parses rows by their named columns, or as `path label start end`. Under such a header either way will do."""

    def __init__(self, named: Columns | None, form: ListFormat) -> None:
        self.named, self._pattern = named, form.pattern
        self._loose = named is None or (named.is_usual and not named.in_milliseconds)
        self._strict = None if named is None or (self._loose and named.separator == " ") else named
        ignored = {role for role, heading in (form.headings or {}).items() if heading is None}
        self._blanks: dict[str, Any] = {role: blank for role, blank in _BLANKS.items() if role in ignored}

    def label_kind(self, text: str) -> type:
        if self._strict is not None and not (self._loose and rows.VIDEO_NAME.match(text.strip())):
            return int if self._loose and rows.parse_numbered(text.strip()) else self._strict.label_kind(text)
        return rows.label_kind(text.strip())

    def parse(self, text: str, kind: type) -> ListRow | None:
        strict = self._strict
        if strict is not None and ((row := strict.parse(text, kind)) or not self._loose or strict.ambiguous_time(text)):
            return row
        row = rows.parse(text.strip(), kind)
        if row is None or (self._pattern is None and not self._blanks):
            return row
        name = columns.filled(self._pattern or "{path}", {"path": row.name, "label": str(row.label)})
        return row._replace(name=name, **self._blanks) if name else None


def _add_rows(found: Listing, lines: Iterable[_Line], reader: _RowReader, kind: type) -> None:
    named, has_ranges = reader.named, False
    form = " ".join(named.headings) if named else "path label [start [end]]" if kind in (int, str) else "path"
    has_times = "start" in named.places if named else kind in (int, str)
    times = " and times as numbers or HH:MM:SS" * has_times
    times += ", with a duration above 0" * bool(named and "duration" in named.places)
    advice = f"is not a row. Write `{form}`, with {_LABELS[kind]}{times}, or pass `columns`"
    found.in_frames = next(iter(named.in_frames), None) if named else None
    for line, text in lines:
        if row := reader.parse(text, kind):
            found.add(line, row)
            if row.start or row.end:
                has_ranges = True
                if ":" in text and any(map(cells.CLOCK.fullmatch, _times(text, named))):
                    found.in_frames = False
        elif not text.lstrip().startswith("#"):
            unclear = named and named.ambiguous_time(text)
            fault = f"has {unclear}, which could be thousands or a fraction. Write it without a thousands separator"
            found.faults.append((line, f"{text.strip()!r:.200}", fault if unclear else advice))
    usual = ["path", *["label"] * (kind in (int, str)), *["start", "end"] * has_ranges]
    found.columns, found.has_ranges = named.describe() if named else ", ".join(usual), has_ranges


def _times(text: str, named: Columns | None) -> Iterable[str]:
    return re.split(r'[\s,;"]+', text.strip())[-3:] if named is None else named.times(text).values()
