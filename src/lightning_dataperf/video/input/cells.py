"""The labels and times in the cells of a file list."""

import math
import re
from typing import Any

_THOUSANDS_MARK = re.compile(r"(?:\s|,(?=.*\.)|\.(?=.*,))(?=\d{3}\b)")  # As in 1 250, 1,250.5 and 1.250,5.
AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")
_SEVERAL_NUMBERS = re.compile(r"[\d\s,;|\[\]]+")
CLOCK = re.compile(r"(?:(\d{1,6}):(?=[0-5]?\d:))?(\d{1,6}):([0-5]\d(?:[.,]\d+)?)")


def number(cell: Any) -> float | None:
    try:
        return float(cell.strip('" ') if isinstance(cell, str) else cell)
    except (ValueError, TypeError):
        return None


def class_number(cell: Any) -> int | None:
    value = number(cell)
    return int(value) if value is not None and 0 <= value < 2**53 and value.is_integer() else None


def label_kind(cell: str) -> type:
    """`int`, `str` or `NoneType`. Several numbers in one cell are no class's name, so they make a bad row."""
    if not cell:
        return type(None)
    return int if number(cell) is not None or _SEVERAL_NUMBERS.fullmatch(cell) else str


def time(cell: Any) -> float | None:
    """A finite number, or a clock time (`HH:MM:SS` or `MM:SS`) in seconds."""
    if isinstance(cell, str) and (clock := CLOCK.fullmatch(cell.strip('" '))):
        hours, minutes, seconds = clock.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))
    value = number(cell)
    return value if value is not None and math.isfinite(value) else None


def decimal_mark(cell: str) -> str:
    """The one that this number shows, if any. In 1.250 the point could mark thousands."""
    found = None if AMBIGUOUS.fullmatch(cell) else re.search(r"([.,])\d+$", cell)
    return found[1] if found else ""


def ungrouped(cell: str, decimal: str) -> str:
    """A number as Python writes it. `decimal` is the list's mark, if known."""
    mark = found[1] if (found := AMBIGUOUS.fullmatch(cell)) else None
    if mark and decimal and mark != decimal:
        return cell.replace(mark, "")
    if cell.replace(".", "").isdecimal():
        return cell
    return _THOUSANDS_MARK.sub("", cell).replace(",", ".")


def unquoted(cell: str) -> str:
    return cell[1:-1] if len(cell) > 2 and cell[0] == cell[-1] and cell[0] in "\"'" else cell
