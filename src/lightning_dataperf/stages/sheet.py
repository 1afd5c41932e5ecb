"""A CSV file as people and spreadsheets save it: its heading, its rows and its numbers."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TextIO

from lightning_dataperf.util import csv_files

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE = 100
_FORMS = {
    ".": re.compile(r"\+?([1-9]\d{0,2}([, '_]\d{3})+(\.\d*)?|\d+\.?\d*|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"\+?([1-9]\d{0,2}([. '_]\d{3})+(,\d*)?|\d+,?\d*|,\d+)(e[+-]?\d+)?"),
}


class Sheet(NamedTuple):
    headings: list[str]
    """As `plain` gives them."""
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    """Each with its line."""


def plain(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\ufeff", "").lower().split())


def read(file: TextIO, path: str, is_heading: Callable[[list[str]], bool], wanted: str) -> Sheet:
    """The heading is the first line that has the wanted columns, by any separator."""
    widest: list[str] = []
    for line, text in enumerate(itertools.islice(file, _MOST_LINES_ABOVE + 1), 1):
        for separator in _SEPARATORS:
            cells = csv_files.split(text.replace("\0", ""), separator)
            if is_heading(headings := list(map(plain, cells))):
                rows = csv_files.rows(file, path, separator, line, len(headings))
                return Sheet(headings, separator, (row for row in rows if not _repeats(row[1], headings)))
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
