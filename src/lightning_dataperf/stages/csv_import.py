"""Reading another profiler's op-level CSV files, whatever their separator, decimal sign and unit."""

import itertools
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TextIO

from lightning_dataperf.stages.rows import TOTAL, Op, StageRow, is_matmul_conv, merged
from lightning_dataperf.util import arguments, csv_files
from lightning_dataperf.util.log import count, listing

_OP_COLUMNS, _TIME_COLUMNS = ("op code", "op"), ("device kernel duration [ns]", "time_ns")
_DIMENSION = re.compile(r"input_(\d+)_[wzyx](_pad\[logical\])?")
_KINDS = {"matmul_conv": True, "other": False}
_HAVE_NO_DEVICE_TIME = ("python_fallback", "tt_dnn_cpu")
_SUMS = re.compile(r"\W*((.* )?(sub)?totals?|total .*|summe|gesamt\w*|(.* )?ergebnis)\W*")
_SEPARATORS = ",;\t|"
_MAX_LINES_ABOVE = 100
_FORMS = {
    ".": re.compile(r"\+?([1-9]\d{0,2}([, '_]\d{3})+(\.\d*)?|\d+\.?\d*|\.\d+)(e[+-]?\d+)?"),
    ",": re.compile(r"\+?([1-9]\d{0,2}([. '_]\d{3})+(,\d*)?|\d+,?\d*|,\d+)(e[+-]?\d+)?"),
}
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0}
_PREFIXES = {"nano": "n", "micro": "u", "milli": "m"}
_UNIT = r"(nano|micro|milli|[nuμm]|)s(?:ecs?|econds?)?"
_IN_HEADING = re.compile(rf"(?:(?<![^\W\d_])|(?:duration|time|latency)(?!s\b)){_UNIT}(?![^\W\d_])")
_IN_CELL = re.compile(rf"(.*?) ?{_UNIT}")
_NO_TIME = re.compile(r"%|percent|cycles|ticks|clocks")


@dataclass
class CsvOptions:
    """The validated arguments of `StageReport.from_csv`."""

    op_column: str | None
    time_column: str | None
    time_unit: str | None
    batch_size: int
    passes: int
    decimal: str | None

    def __post_init__(self) -> None:
        for name in ("op_column", "time_column"):
            if not isinstance(value := getattr(self, name), (str, type(None))):
                raise TypeError(f"`{name}` must be a column's heading; got {value!r}.")
        if self.time_unit is not None:
            self.time_unit = arguments.choice("time_unit", _plain(str(self.time_unit)), list(_UNIT_SECONDS))
        if self.decimal is not None:
            arguments.choice("decimal", self.decimal, ".,")
        self.batch_size = arguments.whole_number("batch_size", self.batch_size, 1)
        self.passes = arguments.whole_number("passes", self.passes, 1)


class _OpLine(NamedTuple):
    """One op's row of the file. Its numbers stay text until the file's decimal sign and unit are known."""

    number: int
    op: Op
    device: str
    calls: str
    time: str
    unit: str | None


def read(paths: Any, options: CsvOptions) -> tuple[list[StageRow], list[str]]:
    """A row for each stage, and notes on anything that was not simply added up."""
    given = paths.values() if isinstance(paths, Mapping) else ()
    if not given or not all(isinstance(each, (str, os.PathLike)) for each in given):
        raise TypeError(f'`paths` must be {{stage: its CSV file}}, as in {{"neck": "neck.csv"}}; got {paths!r:.100}.')
    if TOTAL in paths:
        raise ValueError(f"`paths`: {TOTAL} is a row of our own. Choose another name.")
    rows, notes = [], []
    for stage, path in paths.items():
        stage_notes: list[str] = []
        ops = _ops(os.path.expanduser(path), options, stage_notes)
        rows.append(StageRow(str(stage), options.batch_size, merged(ops, 1 / options.passes)))
        notes += [f"{stage}: {note}" for note in stage_notes]
    return rows, notes


def _ops(path: str, options: CsvOptions, notes: list[str]) -> list[Op]:
    wanted = [
        (_plain(given),) if given else known
        for given, known in ((options.op_column, _OP_COLUMNS), (options.time_column, _TIME_COLUMNS))
    ]
    if not os.path.isfile(path):
        raise FileNotFoundError(f"`paths`: there is no file {path}.")
    with csv_files.open_text(path, "Save it as CSV.") as file:
        headings, separator, heading_line = _find_heading(file, path, wanted)
        columns = [next(name for name in names if name in headings) for names in wanted]
        for column in columns:
            if headings.count(column) > 1:
                raise ValueError(f"{path} has more than one column {column!r}. Rename the others.")
        rows = csv_files.rows(file, path, separator, heading_line, len(headings))
        lines = _lines(headings, rows, path, columns, notes, options.passes)
    if not lines:
        raise ValueError(f"{path} has no op with a time. Profile that stage again.")
    bare = any(line.unit is None for line in lines)
    unit = _column_unit(path, columns[1], options.time_unit, notes) if bare else "ns"
    times, decimal = _times(lines, path, separator, options.decimal)
    if len(times) > 2 and times[-1] and math.isclose(times[-1], math.fsum(times[:-1]), rel_tol=1e-6):
        last = f"Line {lines[-1].number}, {lines[-1].op.op!r}, is the sum of those above it"
        if _plain(lines[-1].op.op).startswith(("sum", "som")):
            lines, times = lines[:-1], times[:-1]
            notes.append(f"{last}, and is left out.")
        else:
            notes.append(f"{last}. If it is a total, remove it.")
    # Devices run side by side, so the n-th call of an op takes as long as it does on the slowest of them.
    seen: Counter[tuple[str, str]] = Counter()
    slowest: dict[tuple[str, int], Op] = {}
    for line, time, calls in zip(lines, times, _calls(lines, decimal, notes), strict=True):
        op = replace(line.op, calls=calls, time_s=time * _UNIT_SECONDS[line.unit or unit])
        seen[line.device, op.op] += 1
        call = op.op, seen[line.device, op.op]
        slowest[call] = max(slowest.get(call, op), op, key=lambda each: each.time_s)
    if (devices := len({line.device for line in lines})) > 1:
        notes.append(f"{devices} devices run side by side, and each op has the time of its slowest.")
    return list(slowest.values())


def _lines(
    headings: list[str], rows: Iterable[Any], path: str, op_and_time: list[str], notes: list[str], passes: int
) -> list[_OpLine]:
    """The rows that are ops. `rows` gives each one's line number and cells."""
    op_column, time_column = op_and_time
    dimensions: dict[str, list[str]] = {}
    for heading in headings:
        if match := _DIMENSION.fullmatch(heading):
            dimensions.setdefault(match[1], []).append(heading)
    lines, signposts, left_out = [], Counter[str](), Counter[str]()
    for line, cells in rows:
        if _plain(cells[0]) == headings[0] and list(map(_plain, cells)) == headings:
            continue  # Files that were joined have the heading more than once.
        row = dict(zip(headings, cells, strict=True))
        name, time, kind = row[op_column].strip(), _plain(row[time_column]), _plain(row.get("op type", ""))
        if kind == "signpost":
            signposts[name] += 1
        elif _SUMS.fullmatch(_plain(name or cells[0])) or (kind in _HAVE_NO_DEVICE_TIME and time in ("", "-")):
            left_out[name or cells[0]] += 1
        elif not name:
            raise ValueError(f"{path}, line {line}: the op has no name. Fix or remove that row.")
        else:
            inputs = (
                "x".join(row[each].strip().partition("[")[0] for each in columns) for columns in dimensions.values()
            )
            shapes = row.get("shapes") or " ".join(shape for shape in inputs if shape.strip("x"))
            dtype = _plain(row.get("input_0_datatype") or row.get("dtype", ""))
            device, calls = row.get("device id", "").strip(), _plain(row.get("calls", "1"))
            matmul_conv = _KINDS.get(_plain(row.get("kind", "")), is_matmul_conv(name))
            figure, unit = (match[1], _unit_name(match[2])) if (match := _IN_CELL.fullmatch(time)) else (time, None)
            lines.append(_OpLine(line, Op(name, matmul_conv, shapes, dtype, 0.0, 0.0), device, calls, figure, unit))
    if left_out:
        notes.append(
            f"Left out {count(left_out.total(), 'row')} of sums or of ops on the host: {listing(list(left_out))}."
        )
    if passes == 1 and (repeats := min(signposts.values(), default=1)) > 1:
        notes.append(f"Its signposts come {repeats} times. If those are passes of the model, pass `passes={repeats}`.")
    return lines


def _plain(cell: str) -> str:
    """In lower case, with single spaces and no Unicode variants. The parsers below take cells in this form."""
    return " ".join(unicodedata.normalize("NFKC", cell).replace("\ufeff", "").lower().split())


def _find_heading(file: TextIO, path: str, wanted: Sequence[tuple[str, ...]]) -> tuple[list[str], str, int]:
    """The first line that has one name from each of `wanted`, by any separator: its cells, separator and number."""
    widest: list[str] = []
    for line, text in enumerate(itertools.islice(file, _MAX_LINES_ABOVE + 1), 1):
        for separator in _SEPARATORS:
            cells = csv_files.split(text.replace("\0", ""), separator)
            headings = list(map(_plain, cells))
            if all(set(names) & set(headings) for names in wanted):
                return headings, separator, line
            widest = widest if line > 1 and len(widest) > 1 else max(widest, cells, key=len)
    found = f"Its columns are: {', '.join(widest)!r:.600}." if any(widest) else "It is empty."
    raise ValueError(
        f"{path} has no heading with {' and '.join(repr(names[0]) for names in wanted)}. {found} "
        "Pass `op_column` and `time_column`, as they are headed."
    )


def number(text: str, decimal: str) -> float | None:
    """`None` unless it is a finite number, 0 or more."""
    if not _FORMS[decimal].fullmatch(text):
        return None
    value = float(re.sub(rf"[^\de+{decimal}-]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def _times(lines: list[_OpLine], path: str, separator: str, decimal: str | None) -> tuple[list[float], str]:
    """The column of times, read with the one decimal sign that fits all its cells, and that sign."""
    readings = {sign: [number(line.time, sign) for line in lines] for sign in decimal or ".,"}
    fitting = [sign for sign, values in readings.items() if None not in values]
    if not fitting:
        bad = lines[min(readings.values(), key=lambda values: values.count(None)).index(None)]
        raise ValueError(
            f"{path}, line {bad.number}: the time must be a number from 0 up, and is {bad.time!r:.60}. Fix that row."
        )
    times, others = readings[fitting[0]], readings[fitting[-1]]
    unclear = next((line for line, one, other in zip(lines, times, others, strict=True) if one != other), None)
    if unclear and separator != "," and (separator == ";" or "," in unclear.time):
        where = f"{path}, line {unclear.number}"
        raise ValueError(f'{where}: {unclear.time} could be thousands or a fraction. Pass `decimal="."` or ",".')
    return [time for time in times if time is not None], fitting[0]


def _calls(lines: list[_OpLine], decimal: str, notes: list[str]) -> list[float]:
    """The column of calls, read with the times' decimal sign unless the other one fits more of its cells."""
    readings = ([number(line.calls, sign) for line in lines] for sign in dict.fromkeys(decimal + ".,"))
    calls = min(readings, key=lambda values: values.count(None))
    if None in calls:
        bad = lines[calls.index(None)]
        notes.append(f"Line {bad.number}: `calls` is {bad.calls!r:.60}. Where it is no number, it is read as 1.")
    return [1.0 if each is None else each for each in calls]


def _column_unit(path: str, heading: str, given: str | None, notes: list[str]) -> str:
    if named := [_unit_name(prefix) for prefix in _IN_HEADING.findall(heading)]:
        if given and _UNIT_SECONDS[named[-1]] != _UNIT_SECONDS[given]:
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
