"""StageReport."""

import os
from collections.abc import Mapping
from pathlib import Path

from lightning_dataperf.stages import csv_import, storage, tables
from lightning_dataperf.stages.rows import Attempt


class StageReport(Attempt):
    """One attempt's table. Print it to see it.

    Example::

        for row in profile_stages(model, example_input).rows:
            print(row.stage, row.fps_matmul_conv, row.fps_other, row.fps_all)

    `rows` has the forward pass, `total` their sum, and `backward` the rows of the backward pass, if there was one.
    """

    def __repr__(self) -> str:
        return tables.attempt_text(self)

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

        Args:
            paths: `{stage: its CSV file}`, in the model's order.
            op_column: The heading over the ops' names. Tenstorrent's files and our own need none.
            time_column: The heading over their times. Likewise.
            time_unit: "ns", "us", "ms" or "s". By default the one in the heading, else "ns".
            name: This attempt's title in a comparison.
            batch_size: Frames in a pass.
            passes: How many passes each file holds.
            decimal: "." or ",", for a file whose numbers could be read either way.
        """
        rows, notes = csv_import.read(
            paths, csv_import.CsvOptions(op_column, time_column, time_unit, batch_size, passes, decimal)
        )
        return cls(rows, name=str(name), clock="csv", notes=notes)
