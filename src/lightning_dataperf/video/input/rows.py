"""One line of a file list: a row, or the header that names its columns."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_dataperf.util import csv_files

_PLAIN = re.compile(r"""([^\s,;"'#]+) ([0-9]{1,15})(?: (-?[0-9]{1,15}(?:\.[0-9]+)?) (-?[0-9]{1,15}(?:\.[0-9]+)?))?""")
_DECIMAL_COMMAS = re.compile(r"(?:[;\t] *-?\d+(?:,\d+)?){2,3};*$")
_THOUSANDS_MARK = re.compile(r"(?:\s|,(?=.*\.)|\.(?=.*,))(?=\d{3}\b)")  # As in 1 250, 1,250.5 and 1.250,5.
_AMBIGUOUS_COMMA = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_COLUMNS = [
    re.compile(rf"(?:\w+ )?(?:{words})s?(?: \w+)*")
    for words in (
        "(?:file|video)? ?(?:path|name)|file|video",
        "label|class|target",
        "(?:start|begin)\\w*",
        "(?:end|stop)\\w*",
    )
]

Row = tuple[str, int, float, float]


class ListHeader(NamedTuple):
    """The columns that a file list's header names, by which its rows are parsed."""

    separator: str
    places: list[int | None]
    """The columns of the path, label, start and end."""
    in_frames: bool | None
    """`None` unless the headings name the unit of ranges."""
    plain: bool
    """Whether the columns are just those of a list with no header, whose looser rows are then accepted too."""

    def parse(self, text: str) -> Row | None:
        if self.plain and self.separator == " ":
            return parse_row(text.strip())
        cells = csv_files.split(text, self.separator)
        name, label, start, end = [cells[at] if at is not None and at < len(cells) else "" for at in self.places]
        row = numbers([label, self._ungrouped(start), self._ungrouped(end)])
        if name and row and not (self.plain and any(cells[4 - self.places.count(None) :])):
            return _unquoted(name), *row
        return parse_row(text.strip()) if self.plain else None

    def _ungrouped(self, cell: str) -> str:
        """A number as Python writes it. Where commas part the cells, 1,250 could be either, and stays unreadable."""
        if cell.replace(".", "").isdecimal() or (self.separator == "," and _AMBIGUOUS_COMMA.fullmatch(cell)):
            return cell
        return _THOUSANDS_MARK.sub("", cell).replace(",", ".") or "0"


def parse_header(text: str) -> ListHeader | None:
    for separator in ",;\t ":
        names = [" ".join(re.findall(r"[^\W_]+", cell.lower())) for cell in csv_files.split(text, separator)]
        places = [_place(column, names) for column in _COLUMNS]
        if None not in places[:2] and places[0] != places[1] and not any(name.isdigit() for name in names):
            plain = [place for place in places if place is not None] == list(range(len(names)))
            ranges = " ".join(names[place] for place in places[2:] if place is not None)
            in_frames = True if "frame" in ranges else False if re.search(r"sec|time|\bs\b", ranges) else None
            return ListHeader(separator, places, in_frames, plain and None not in places[: len(names)])
    return None


def _place(column: re.Pattern[str], names: list[str]) -> int | None:
    """Of `video_id` and `video_path`, the path; of `label` and `label_name`, the label."""
    fitting = [name for name in names if column.fullmatch(name)]
    return names.index(min(fitting, key=lambda name: ("path" not in name, len(name.split())))) if fitting else None


def parse_row(text: str) -> Row | None:
    """The numbers are taken from the right, so a path may hold spaces. One line has one separator."""
    if plain := _PLAIN.fullmatch(text):  # Nearly every row, and quick.
        name, label, start, end = plain.groups("0")
        return name, int(label), float(start), float(end)
    text = _DECIMAL_COMMAS.sub(lambda fields: fields[0].replace(",", "."), text)
    for separator in (";", ",", None):
        parts = text.rstrip(separator).rsplit(separator, 3)
        for fields in range(len(parts) - 1, 0, -1):
            if row := numbers(parts[-fields:]):
                name = parts[0] if fields == len(parts) - 1 else text.rstrip(separator).rsplit(separator, fields)[0]
                return _unquoted(name.strip()), *row
            if _floats(parts[-fields:]):  # Numbers, but no valid label and range.
                return None
    return None


def _floats(fields: Sequence[Any]) -> list[float]:
    """Empty unless all of them are numbers."""
    try:
        return [float(each.strip('" ') if isinstance(each, str) else each) for each in fields]
    except (ValueError, TypeError):
        return []


def numbers(fields: Sequence[Any]) -> tuple[int, float, float] | None:
    if 1 <= len(values := _floats(fields)) <= 3:
        label, start, end = (*values, 0.0, 0.0)[:3]
        if 0 <= label < 2**53 and label.is_integer() and math.isfinite(start + end):
            return int(label), start, end
    return None


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" else name
