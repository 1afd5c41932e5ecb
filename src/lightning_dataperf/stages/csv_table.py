"""Parsing another profiler's CSV table: its heading, its numbers and its units. Cells are as `plain` gives them."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TextIO

from lightning_dataperf.util import csv_files

_SEPARATORS = ",;\t|"
_MAX_LINES_ABOVE = 100
_FORMS = {
    ".": re.compile(r"\+?([1-9]\d{0,2}([, '_]\d{3})+(\.\d*)?|\d+\.?\d*|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"\+?([1-9]\d{0,2}([. '_]\d{3})+(,\d*)?|\d+,?\d*|,\d+)(e[+-]?\d+)?"),
}
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0}
_PREFIXES = {"nano": "n", "micro": "u", "milli": "m"}
_UNIT = r"(nano|micro|milli|[nuμm]|)s(?:ecs?|econds?)?"
_IN_HEADING = re.compile(rf"(?:(?<![^\W\d_])|(?:duration|time|latency)(?!s\b)){_UNIT}(?![^\W\d_])")
_IN_CELL = re.compile(rf"(.*?) ?{_UNIT}")
_NO_TIME = re.compile(r"%|percent|cycles|ticks|clocks")


class CsvTable(NamedTuple):
    """A CSV file whose heading has been found, and whose rows are still to be read."""

    headings: list[str]
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    """Each with its line."""


def plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\ufeff", "").lower().split())


def read(file: TextIO, path: str, is_heading: Callable[[list[str]], bool], wanted: str) -> CsvTable:
    """The heading is the first line that has the wanted columns, by any separator."""
    widest: list[str] = []
    for line, text in enumerate(itertools.islice(file, _MAX_LINES_ABOVE + 1), 1):
        for separator in _SEPARATORS:
            cells = csv_files.split(text.replace("\0", ""), separator)
            if is_heading(headings := list(map(plain, cells))):
                rows = csv_files.rows(file, path, separator, line, len(headings))
                return CsvTable(headings, separator, (row for row in rows if not _repeats(row[1], headings)))
            widest = widest if line > 1 and len(widest) > 1 else max(widest, cells, key=len)
    found = f"Its columns are: {', '.join(widest)!r:.600}." if any(widest) else "It is empty."
    raise ValueError(
        f"{path} has no heading with {wanted}. {found} Pass `op_column` and `time_column`, as they are headed."
    )


def _repeats(cells: list[str], headings: list[str]) -> bool:
    """Files that were joined have the heading more than once."""
    return plain(cells[0]) == headings[0] and list(map(plain, cells)) == headings


def number(text: str, decimal: str) -> float | None:
    """Not negative, and finite."""
    if not _FORMS[decimal].fullmatch(text):
        return None
    value = float(re.sub(rf"[^\de+{decimal}-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def numbers(cells: Sequence[tuple[int, str]], path: str, separator: str, decimal: str | None) -> list[float]:
    """A column has one decimal sign: the one by which all of it can be read."""
    readings = {sign: [number(text, sign) for _, text in cells] for sign in decimal or ".,"}
    whole = [sign for sign, values in readings.items() if None not in values]
    if not whole:
        line, text = cells[min(readings.values(), key=lambda values: values.count(None)).index(None)]
        raise ValueError(
            f"{path}, line {line}: the time must be a number from 0 up, and is {text!r:.60}. Fix that row."
        )
    differing = [cell for at, cell in enumerate(cells) if readings[whole[0]][at] != readings[whole[-1]][at]]
    if differing and separator != "," and (separator == ";" or "," in differing[0][1]):
        line, text = differing[0]
        raise ValueError(f'{path}, line {line}: {text} could be thousands or a fraction. Pass `decimal="."` or ",".')
    return [value for value in readings[whole[0]] if value is not None]


def split_unit(cell: str) -> tuple[str, str | None]:
    """The figure, and its unit if it has one."""
    return (match[1], _unit_name(match[2])) if (match := _IN_CELL.fullmatch(cell)) else (cell, None)


def column_unit(path: str, heading: str, given: str | None, notes: list[str]) -> str:
    if named := [_unit_name(prefix) for prefix in _IN_HEADING.findall(heading)]:
        if given and UNIT_SECONDS[named[-1]] != UNIT_SECONDS[given]:
            raise ValueError(
                f"`time_unit` is {given!r}, but the column of {path} is {heading!r}. Leave `time_unit` out."
            )
        return named[-1]
    if given:
        return given
    if _NO_TIME.search(heading) or re.search(r"[(\[]", heading):
        raise ValueError(
            f"The column {heading!r} of {path} is in no unit of time that we know. Name another, or pass `time_unit`."
        )
    notes.append(f"The column {heading!r} names no unit, so it is read as ns. Pass `time_unit` if it is not.")
    return "ns"


def _unit_name(prefix: str) -> str:
    return _PREFIXES.get(prefix, prefix) + "s"
