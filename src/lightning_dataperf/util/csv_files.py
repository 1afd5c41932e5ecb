"""Reading CSV files and other delimited text, as people and spreadsheets save them."""

import contextlib
import importlib.util
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # Latin-1 takes the five bytes that Windows-1252 lacks.
_MAX_CELL_CHARACTERS = 64 << 20
_MAX_LINES_IN_A_ROW = 100
_HEAD_BYTES, _HEAD_CHARACTERS = 4096, 1024


def _load_private_csv() -> Any:
    """A second copy of the `csv` module's parser, so that raising its cell size limit leaves the user's as it is."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_MAX_CELL_CHARACTERS)
    return module


_csv = _load_private_csv()


def decode(content: bytes) -> str:
    """In the first encoding that decodes. `chunk_size=0` stops the library from ranking them by language."""
    matches = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best())


def open_text(path: str, advice: str) -> TextIO:
    """The file's text, with any line ends as `\\n`. `advice` ends the error for a binary file."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        # No text has three zero bytes in a row, so a large video or archive is refused without reading it all.
        if b"\0\0\0" in head or "\0" in (text := decode(head + file.read()))[:_HEAD_CHARACTERS]:
            raise ValueError(f"{path} is not a text file. {advice}")
    # This is how a UTF-8 byte-order mark reads once Windows-1252 lines have been added to the file.
    return io.TextIOWrapper(io.BytesIO(text.removeprefix("ï»¿").encode()), "utf-8")  # A StringIO is four times larger.


def split(line: str, separator: str) -> list[str]:
    """One line's cells, unquoted and stripped. Empty if it cannot be parsed."""
    try:
        return [cell.strip() for cell in next(_csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except _csv.Error:
        return []


def records(lines: Iterable[str], separator: str, first: int) -> Iterator[tuple[int, str]]:
    """Each row's text and first line. Lines are joined within a quoted cell, unless its quote is never closed."""
    left, ahead, line = iter(lines), list[str](), first
    while text := ahead.pop(0) if ahead else next(left, ""):
        taken = 0
        if text.count('"') % 2:
            ahead += itertools.islice(left, _MAX_LINES_IN_A_ROW - len(ahead))
            reader = _csv.reader([text, *ahead], delimiter=separator, skipinitialspace=True, strict=True)
            with contextlib.suppress(_csv.Error):
                next(reader)
                taken = reader.line_num - 1
            text, ahead = "".join([text, *ahead[:taken]]), ahead[taken:]
        yield line, text
        line += 1 + taken


def rows(file: TextIO, path: str, separator: str, header_line: int, columns: int) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, padded to `columns`, with its line. Blank rows and `#` comments are left out."""
    reader = _csv.reader(file, delimiter=separator, skipinitialspace=True)
    line = following = header_line + 1  # A quoted cell may span lines, so a row goes by its first.
    try:
        for cells in reader:
            line, following = following, header_line + reader.line_num + 1
            if not any(map(str.strip, cells)) or cells[0].startswith("#"):
                continue
            if any(map(str.strip, cells[columns:])):
                raise _csv.Error(f"it has {len(cells)} cells under {columns} headings")
            yield line, cells[:columns] + [""] * (columns - len(cells))
    except _csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Quote cells that hold {separator!r}.") from error
