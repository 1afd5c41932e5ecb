"""`StageReport`, and its tables for the terminal and the page."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from lightning_dataperf.report.render.tables import Section
from lightning_dataperf.stages import csv_import, storage
from lightning_dataperf.stages.rows import Attempt, StageRow, total
from lightning_dataperf.util.log import count, duration, printable, table

_OVERHEAD_TO_MENTION = 1.1


class StageReport(Attempt):
    """One attempt's table. Print it to see it.

    Example::

        for row in profile_stages(model, example_input).rows:
            print(row.stage, row.fps_matmul_conv, row.fps_other, row.fps_all)

    `rows` has the forward pass, `total` their sum, and `backward` the rows of the backward pass, if there was one.
    A row also has `module`, `time_s` and `ops`. An op has `op`, `matmul_conv`, `shapes`, `dtype`, `calls` and `time_s`.
    """

    def __repr__(self) -> str:
        lines = []
        for section in sections(self):
            lines += [printable(section.title), *table(section.rows, section.left), ""]
        return "\n".join([*lines, *map(printable, all_notes(self))]).rstrip()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the CSV files, and all that `load` needs. A report that the folder holds is replaced."""
        return storage.save(self, Path(folder).expanduser())

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "StageReport":
        return cls(**vars(storage.load(Path(folder).expanduser())))

    @classmethod
    def from_csv(
        cls,
        paths: Mapping[str, str | os.PathLike[str]],
        op_column: str | None = None,
        time_column: str | None = None,
        time_unit: str | None = None,
        *,
        name: str = "",
        batch_size: int = 1,
        passes: int = 1,
        decimal: str | None = None,
    ) -> "StageReport":
        """The same table from another profiler's op-level files.

        Cells are separated by commas, semicolons, tabs or bars, in UTF-8, UTF-16 or Windows-1252. There may be 100
        lines above the heading, and 64 MB in a cell. An op's name decides its kind, unless a `kind` column says
        `matmul_conv` or `other`.

        Args:
            paths: `{stage: its CSV file}`, in the model's order.
            op_column: The heading over the ops' names. Tenstorrent's files and our own need none.
            time_column: The heading over their times. Those files need none either.
            time_unit: "ns", "us", "ms" or "s". By default the one in the heading, else "ns".
            name: This attempt's title in a comparison.
            batch_size: Frames in a pass.
            passes: How many passes each file holds.
            decimal: "." or ",", for a file whose numbers could be read either way.
        """
        options = csv_import.CsvOptions(op_column, time_column, time_unit, batch_size, passes, decimal)
        rows, notes = csv_import.read(paths, options)
        return cls(rows, name=str(name), clock="csv", notes=notes)


def sections(attempt: Attempt) -> list[Section]:
    """One table for each phase, with the phase as its key."""
    sources = {"cpu": f"CPU time on {count(attempt.threads, 'thread')}", "csv": "times from CSV"}
    about = f"batches of {attempt.rows[0].batch_size:.4g}, {sources.get(attempt.clock, 'device time')}"
    found = []
    for phase, rows in attempt.phases().items():
        whole = total(rows)
        classes = any(row.module for row in rows)
        cells = [["stage", *["module"] * classes, "FPS matmul/conv", "FPS other", "FPS all", "time", "share"]]
        cells[0].append("longest op")
        for row in (*rows, whole):
            by_name: dict[str, float] = defaultdict(float)
            for op in row.ops:
                by_name[op.op] += op.time_s
            longest, share = max(by_name, key=by_name.__getitem__, default=""), row.time_s / (whole.time_s or 1)
            names = [row.stage, *[row.module[:40]] * classes]
            cells.append([*names, *fps_cells(row), duration(row.time_s), f"{share:.0%}", longest[:60]])
        left = (0, 1, 7) if classes else (0, 6)
        found.append(Section(phase, f"{attempt.name}{': ' * bool(attempt.name)}{phase}, {about}", cells, left))
    return found


def all_notes(attempt: Attempt) -> list[str]:
    """The attempt's own notes, after one on the profiler's overhead."""
    notes = [*attempt.notes, *filter(None, [attempt.hint])]
    if not attempt.unprofiled_s:
        return notes
    note = f"With no profiler, a pass takes {duration(attempt.unprofiled_s)}."
    if attempt.total.time_s > _OVERHEAD_TO_MENTION * attempt.unprofiled_s:
        note += " The profiler adds a few microseconds to each op, which makes small ones look slow."
    return [note, *notes]


def fps_cells(row: StageRow) -> list[str]:
    """FPS for matmul and convolution, for the other ops, and for all."""
    rates = (row.fps_matmul_conv, row.fps_other, row.fps_all)
    return ["-" if math.isinf(rate) else f"{rate:,.0f}" if rate >= 99.95 else f"{rate:#.3g}" for rate in rates]
