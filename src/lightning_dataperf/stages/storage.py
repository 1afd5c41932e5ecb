"""An attempt's folder, in format 1. The CSV files are for people, and are never read back.

`stages.json` is a `_StoredAttempt`, of up to 64 MB. `samples.npz` has float32 `arr_0` and on, by sorted group, and
`rows_N` for each sample that `has_rows`. `samples_digest` is that file's XXH3.
"""

import contextlib
import csv
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from lightning_dataperf.report import files as report_files
from lightning_dataperf.stages.rows import Attempt, StageRow, TensorSample, total
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import BadInput, describe, printable

FORMAT = 1
NAME, _SAMPLES, _SUMMARY = "stages.json", "samples.npz", "summary.csv"
_OP_FILE = re.compile(r"(forward|backward)-\d+-[\w.-]*\.csv")
_AGAIN = "Copy the whole folder again, or repeat the attempt."


@dataclass
class _StoredSample:
    """A `TensorSample` in `stages.json`. Its values are in `samples.npz`."""

    shape: list[int]
    not_finite: int
    turn: int
    has_rows: bool = False


@dataclass
class _StoredAttempt:
    """The contents of `stages.json`."""

    format: int
    name: str
    clock: str
    threads: int
    unprofiled_s: float
    yardstick_s: list[float]
    notes: list[str]
    rows: list[StageRow]
    backward: list[StageRow]
    samples: dict[str, list[_StoredSample]]
    """By group: "inputs", "weights", and "outputs/STAGE"."""
    samples_digest: str
    hint: str = ""
    after_selection: list[str] = field(default_factory=list)


def find(path: Path) -> Path | None:
    """The folder that `path` names, if it holds an attempt."""
    folder = path.parent if path.name in (NAME, _SUMMARY) else path
    return folder if (folder / NAME).is_file() else None


def latest(path: Path) -> Path | None:
    """The folder that `path` names, else the latest one that `StageProfiler` saved in it."""
    saved = filter(find, path.glob("stages*")) if path.is_dir() else ()
    return find(path) or max(saved, key=lambda each: (len(each.name), each), default=None)


def save(attempt: Attempt, folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"`folder` must be a folder, and {folder} is a file.")
    if not find(folder) and (taken := [name for name in (_SUMMARY, _SAMPLES) if (folder / name).exists()]):
        raise ValueError(f"`folder`: {folder / taken[0]} is not ours, and would be lost. Choose a new folder.")
    groups = {"inputs": attempt.inputs, "weights": attempt.weights}
    groups |= {f"outputs/{stage}": samples for stage, samples in attempt.outputs.items()}
    groups = dict(sorted(groups.items()))
    ordered = [sample for samples in groups.values() for sample in samples]
    rows: dict[str, Any] = {f"rows_{number}": each.rows for number, each in enumerate(ordered) if each.rows is not None}
    np.savez(packed := io.BytesIO(), *(sample.values for sample in ordered), **rows)
    stored = _StoredAttempt(
        FORMAT,
        **{name: value for name, value in vars(attempt).items() if name in _StoredAttempt.__annotations__},
        samples={
            group: [_StoredSample(each.shape, each.not_finite, each.turn, each.rows is not None) for each in samples]
            for group, samples in groups.items()
        },
        samples_digest=xxh3_64_hexdigest(packed.getvalue()),
    )
    files = {NAME: json.dumps(asdict(stored), indent=1).encode() + b"\n", _SAMPLES: packed.getvalue()}
    files |= dict(_tables(attempt))
    (folder / "ops").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as drafts:  # On a full disk, the earlier report stays whole.
        for name, content in files.items():
            draft = drafts.enter_context(folders.replacing(folder / name))
            draft.write(content)
            draft.close()  # Only now does NFS report a full quota.
    for path in (folder / "ops").iterdir():
        if _OP_FILE.fullmatch(path.name) and f"ops/{path.name}" not in files:
            path.unlink()
    return folder


def load(path: Path) -> Attempt:
    if (folder := latest(path)) is None:
        raise BadInput(f"there is no {NAME} in {path}. Name a folder that `StageReport.save` wrote.")
    stored = report_files.load_as(_StoredAttempt, str(folder / NAME), FORMAT, "rows", _check)
    try:
        groups = _samples(stored, (folder / _SAMPLES).read_bytes())
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"cannot read {folder / _SAMPLES} ({describe(error)}). {_AGAIN}") from error
    attempt = Attempt(**{name: value for name, value in vars(stored).items() if name in Attempt.__annotations__})
    attempt.inputs, attempt.weights = groups.pop("inputs", []), groups.pop("weights", [])
    attempt.outputs = {group.removeprefix("outputs/"): samples for group, samples in groups.items()}
    parts = folder.resolve().parts
    attempt.name = attempt.name or "/".join(parts[-2 if re.fullmatch(r"stages(-\d+)?", parts[-1]) else -1 :])
    return attempt


def _check(stored: _StoredAttempt) -> None:
    if not stored.rows or not all(row.batch_size for row in (*stored.rows, *stored.backward)):
        raise ValueError("it needs `rows`, each with a `batch_size` above 0")


def _samples(stored: _StoredAttempt, content: bytes) -> dict[str, list[TensorSample]]:
    if xxh3_64_hexdigest(content) != stored.samples_digest:
        raise ValueError(f"it is not the file that was saved with {NAME}")
    numbers = itertools.count()
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:

        def sample(each: _StoredSample) -> TensorSample:
            number = next(numbers)
            rows = arrays[f"rows_{number}"] if each.has_rows else None
            return TensorSample(each.shape, arrays[f"arr_{number}"], each.not_finite, each.turn, rows)

        return {group: list(map(sample, samples)) for group, samples in sorted(stored.samples.items())}


def _tables(attempt: Attempt) -> Iterator[tuple[str, bytes]]:
    summary: list[Sequence[object]] = [("stage", "phase", "fps_matmul_conv", "fps_other", "fps_all", "time_ns")]
    for phase, rows in attempt.phases().items():
        for row in (*rows, total(rows)):
            rates = (f"{fps:.9g}" for fps in (row.fps_matmul_conv, row.fps_other, row.fps_all))
            summary.append((row.stage, phase, *rates, round(row.time_s * 1e9)))
        for number, row in enumerate(rows, 1):
            ops: list[Sequence[object]] = [("op", "kind", "shapes", "dtype", "calls", "time_ns")]
            for op in row.ops:
                kind = "matmul_conv" if op.matmul_conv else "other"
                ops.append((op.op, kind, op.shapes, op.dtype, f"{op.calls:g}", round(op.time_s * 1e9)))
            title = re.sub(r"[^\w.-]+", "_", row.stage).strip("_.")[:50]
            yield f"ops/{phase}-{number:02}-{title}.csv", _csv(ops)
    yield _SUMMARY, _csv(summary)


def _csv(rows: Iterable[Sequence[object]]) -> bytes:
    """A cell that begins like a formula gets a leading quote, so that a spreadsheet does not run it."""
    cells = ([re.sub(r"^(?=\s*[=+@-])", "'", printable(str(cell))) for cell in row] for row in rows)
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(cells)
    return text.getvalue().encode()
