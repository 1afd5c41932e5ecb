"""Another profiler's op-level CSV files, as rows."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning_dataperf.stages import csv_table
from lightning_dataperf.stages.rows import TOTAL, Op, StageRow, is_matmul_conv, merged
from lightning_dataperf.util import arguments, csv_files
from lightning_dataperf.util.log import count, listing

_OP_COLUMNS, _TIME_COLUMNS = ("op code", "op"), ("device kernel duration [ns]", "time_ns")
_DIMENSION = re.compile(r"input_(\d+)_[wzyx](_pad\[logical\])?")
_KINDS = {"matmul_conv": True, "other": False}
_HAVE_NO_DEVICE_TIME = ("python_fallback", "tt_dnn_cpu")
_SUMS = re.compile(r"\W*((.* )?(sub)?totals?|total .*|summe|gesamt\w*|(.* )?ergebnis)\W*")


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
            self.time_unit = arguments.choice(
                "time_unit", csv_table.plain(str(self.time_unit)), list(csv_table.UNIT_SECONDS)
            )
        if self.decimal is not None:
            arguments.choice("decimal", self.decimal, ".,")
        self.batch_size = arguments.whole_number("batch_size", self.batch_size, 1)
        self.passes = arguments.whole_number("passes", self.passes, 1)


class _OpLine(NamedTuple):
    """One op's row of the file. Its time stays text until the column's decimal sign and unit are known."""

    number: int
    op: Op
    device: str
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
        (csv_table.plain(given),) if given else known
        for given, known in ((options.op_column, _OP_COLUMNS), (options.time_column, _TIME_COLUMNS))
    ]
    if not os.path.isfile(path):
        raise FileNotFoundError(f"`paths`: there is no file {path}.")
    with csv_files.open_text(path, "Save it as CSV.") as file:
        described = " and ".join(repr(names[0]) for names in wanted)
        table = csv_table.read(file, path, lambda cells: all(set(names) & set(cells) for names in wanted), described)
        op_column, time_column = (next(name for name in names if name in table.headings) for names in wanted)
        for column in (op_column, time_column):
            if table.headings.count(column) > 1:
                raise ValueError(f"{path} has more than one column {column!r}. Rename the others.")
        lines = _lines(table, path, op_column, time_column, notes, options.passes)
    if not lines:
        raise ValueError(f"{path} has no op with a time. Profile that stage again.")
    bare = any(line.unit is None for line in lines)
    unit = csv_table.column_unit(path, time_column, options.time_unit, notes) if bare else "ns"
    times = csv_table.numbers([(line.number, line.time) for line in lines], path, table.separator, options.decimal)
    if len(times) > 2 and times[-1] and math.isclose(times[-1], math.fsum(times[:-1]), rel_tol=1e-6):
        last = f"Line {lines[-1].number}, {lines[-1].op.op!r}, is the sum of those above it"
        if csv_table.plain(lines[-1].op.op).startswith(("sum", "som")):
            lines, times = lines[:-1], times[:-1]
            notes.append(f"{last}, and is left out.")
        else:
            notes.append(f"{last}. If it is a total, remove it.")
    # Devices run side by side, so the n-th call of an op takes as long as it does on the slowest of them.
    seen: Counter[tuple[str, str]] = Counter()
    slowest: dict[tuple[str, int], Op] = {}
    for line, time in zip(lines, times, strict=True):
        op = replace(line.op, time_s=time * csv_table.UNIT_SECONDS[line.unit or unit])
        seen[line.device, op.op] += 1
        call = op.op, seen[line.device, op.op]
        slowest[call] = max(slowest.get(call, op), op, key=lambda each: each.time_s)
    if (devices := len({line.device for line in lines})) > 1:
        notes.append(f"{devices} devices run side by side, and each op has the time of its slowest.")
    return list(slowest.values())


def _lines(
    table: csv_table.CsvTable, path: str, op_column: str, time_column: str, notes: list[str], passes: int
) -> list[_OpLine]:
    dimensions: dict[str, list[str]] = {}
    for heading in table.headings:
        if match := _DIMENSION.fullmatch(heading):
            dimensions.setdefault(match[1], []).append(heading)
    lines, signposts, left_out = [], Counter[str](), Counter[str]()
    for number, cells in table.rows:
        row = dict(zip(table.headings, cells, strict=True))
        name, time, kind = (
            row[op_column].strip(),
            csv_table.plain(row[time_column]),
            csv_table.plain(row.get("op type", "")),
        )
        if kind == "signpost":
            signposts[name] += 1
        elif _SUMS.fullmatch(csv_table.plain(name or cells[0])) or (kind in _HAVE_NO_DEVICE_TIME and time in ("", "-")):
            left_out[name or cells[0]] += 1
        elif not name:
            raise ValueError(f"{path}, line {number}: the op has no name. Fix or remove that row.")
        else:
            inputs = (
                "x".join(row[each].strip().partition("[")[0] for each in columns) for columns in dimensions.values()
            )
            shapes = row.get("shapes") or " ".join(shape for shape in inputs if shape.strip("x"))
            dtype = csv_table.plain(row.get("input_0_datatype") or row.get("dtype", ""))
            calls = csv_table.number(row.get("calls", "").strip(), ".")
            matmul_conv = _KINDS.get(csv_table.plain(row.get("kind", "")), is_matmul_conv(name))
            op = Op(name, matmul_conv, shapes, dtype, 1.0 if calls is None else calls, 0.0)
            lines.append(_OpLine(number, op, row.get("device id", "").strip(), *csv_table.split_unit(time)))
    if left_out:
        notes.append(
            f"Left out {count(left_out.total(), 'row')} of sums or of ops on the host: {listing(list(left_out))}."
        )
    if passes == 1 and (repeats := min(signposts.values(), default=1)) > 1:
        notes.append(f"Its signposts come {repeats} times. If those are passes of the model, pass `passes={repeats}`.")
    return lines
