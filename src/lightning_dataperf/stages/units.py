"""Units of time, as headings and cells spell them. All text here is as `sheet.plain` gives it."""

import re

SECONDS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0}
_PREFIXES = {"nano": "n", "micro": "u", "milli": "m"}
_UNIT = r"(nano|micro|milli|[nuμm]|)s(?:ecs?|econds?)?"
_IN_HEADING = re.compile(rf"(?:(?<![^\W\d_])|(?:duration|time|latency)(?!s\b)){_UNIT}(?![^\W\d_])")
_IN_CELL = re.compile(rf"(.*?) ?{_UNIT}")
_NO_TIME = re.compile(r"%|percent|cycles|ticks|clocks")


def split(cell: str) -> tuple[str, str | None]:
    """The figure, and its unit if it has one."""
    return (match[1], _named(match[2])) if (match := _IN_CELL.fullmatch(cell)) else (cell, None)


def of_column(path: str, heading: str, given: str | None, notes: list[str]) -> str:
    if named := [_named(prefix) for prefix in _IN_HEADING.findall(heading)]:
        if given and SECONDS[named[-1]] != SECONDS[given]:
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


def _named(prefix: str) -> str:
    return _PREFIXES.get(prefix, prefix) + "s"
