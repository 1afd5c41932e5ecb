"""A CSV file as people and spreadsheets save it: its heading, its rows and its numbers."""

import importlib.util
import io
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from lightning_dataperf.util.text_files import as_windows_meant

_SEPARATORS = ",;\t|"
_MOST_LINES_ABOVE = 100
_MOST_CHARACTERS_A_CELL = 64 << 20
_FORMS = {
    ".": re.compile(r"\+?([1-9]\d{0,2}([, '_]\d{3})+(\.\d*)?|\d+\.?\d*|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"\+?([1-9]\d{0,2}([. '_]\d{3})+(,\d*)?|\d+,?\d*|,\d+)(e[+-]?\d+)?"),
}


def _private_csv() -> Any:
    """The `csv` module's parser, loaded again. Its limit on a cell's size is the module's, and the user's must stay."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_MOST_CHARACTERS_A_CELL)
    return module


_csv = _private_csv()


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
    for line in range(1, _MOST_LINES_ABOVE + 2):
        text = as_windows_meant(file.readline(_MOST_CHARACTERS_A_CELL).replace("\0", ""))
        for separator in _SEPARATORS:
            cells: list[str] = next(_csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), [])
            if is_heading(headings := list(map(plain, cells))):
                return Sheet(headings, separator, _rows(file, path, line, separator, headings))
            widest = widest if line > 1 and len(widest) > 1 else max(widest, cells, key=len)
    found = f"Its columns are: {', '.join(widest)!r:.600}." if any(widest) else "It is empty."
    raise ValueError(
        f"{path} has no heading with {wanted}. {found} Pass `op_column` and `time_column`, as they are headed."
    )


def _rows(file: TextIO, path: str, above: int, separator: str, headings: list[str]) -> Iterator[tuple[int, list[str]]]:
    reader = _csv.reader(map(as_windows_meant, file), delimiter=separator, skipinitialspace=True)
    line = following = above + 1  # An unclosed quote runs on, so a row goes by its first line.
    try:
        for cells in reader:
            line, following = following, above + reader.line_num + 1
            if not any(map(str.strip, cells)) or cells[0].startswith("#"):
                continue
            if plain(cells[0]) == headings[0] and list(map(plain, cells)) == headings:  # Files that were joined.
                continue
            if any(map(str.strip, cells[len(headings) :])):
                raise _csv.Error(f"it has {len(cells)} cells under {len(headings)} headings")
            yield line, cells + [""] * (len(headings) - len(cells))
    except _csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Quote cells that hold {separator!r}.") from error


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
            f"{path}, line {line}: the time must be a number from 0 up, and is {text!r:.60}. Mend that row."
        )
    differing = [cell for at, cell in enumerate(cells) if readings[whole[0]][at] != readings[whole[-1]][at]]
    if differing and separator != "," and (separator == ";" or "," in differing[0][1]):
        line, text = differing[0]
        raise ValueError(f'{path}, line {line}: {text} could be thousands or a fraction. Pass `decimal="."` or ",".')
    return [value for value in readings[whole[0]] if value is not None]
