"""Finding a saved run, and opening its report."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lightning_dataperf.measure.records import LOOPS, PHASES
from lightning_dataperf.report import report_file
from lightning_dataperf.report.schema import FORMAT, Report
from lightning_dataperf.util import schema
from lightning_dataperf.util.log import BadInput, describe

_T = TypeVar("_T")
MAX_BYTES = 64 << 20
MAX_FOLDER_DEPTH = 4
_NAME = re.compile(r"dataperf(-\d+)?\.json", re.IGNORECASE)
_AGAIN = "Copy the file again, or repeat the run."


def find(run: str) -> list[str]:
    """The report that `run` names. For a folder, all the reports in it or else below it, the latest first."""
    path = Path(run).expanduser()
    if report_file.is_url(run) or not path.is_dir():
        return [run if report_file.is_url(run) else str(path)]
    folders = [path]
    for _ in range(MAX_FOLDER_DEPTH + 1):
        entries = [entry for folder in folders for entry in _entries(folder)]
        if found := [entry for entry in entries if _NAME.fullmatch(entry.name) and entry.is_file()]:
            return [entry.path for entry in sorted(found, key=_age, reverse=True)]
        folders = [Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    raise BadInput(
        f"there is no dataperf.json in {run}, or up to {MAX_FOLDER_DEPTH} folders below it. "
        "Name the report itself, or make one with `dataperf run train.py`."
    )


def load_as(
    kind: type[_T],
    path: str,
    newest: int,
    key: str,
    check: Callable[[_T], None],
    migrate: Callable[[dict[str, Any]], None] = lambda stored: None,
) -> _T:
    """Any JSON file of ours. `key` tells it from others, and `check` may raise `schema.Mismatch`."""
    stored = _parse(path, _read(path))
    if not isinstance(stored, dict) or type(stored.get("format")) is not int or key not in stored:
        raise BadInput(f"{path} is not a dataperf report: it needs `format`, a whole number, and `{key}`.")
    if stored["format"] > newest:
        raise BadInput(
            f"{path} has the newer format {stored['format']}, and this release reads format {newest}. "
            "Upgrade lightning-dataperf."
        )
    try:
        if stored["format"] < 1:
            raise schema.Mismatch("`format` must be 1 or more")
        migrate(stored)
        check(built := schema.build(kind, stored))
    except schema.Mismatch as error:
        raise BadInput(f"{path} is damaged: {error}. {_AGAIN}") from error
    return built


def load(path: str) -> Report:
    report = load_as(Report, path, FORMAT, "loops", _check, _migrate)
    # A tool such as `jq -S` sorts the keys.
    startup = replace(report.startup, phases=_in_order(report.startup.phases, PHASES))
    loops, profiles = _in_order(report.loops, LOOPS), _in_order(report.profiles, LOOPS)
    return replace(report, loops=loops, profiles=profiles, startup=startup)


def exists(path: str) -> bool:
    if report_file.is_url(path):
        import fsspec

        filesystem, inner_path = fsspec.core.url_to_fs(path)
        return bool(filesystem.exists(inner_path))
    return os.path.isfile(path)


def _in_order(entries: dict[str, _T], order: tuple[str, ...]) -> dict[str, _T]:
    return {name: entries[name] for name in order if name in entries} | entries


def _migrate(stored: dict[str, Any]) -> None:
    """In a forked child, releases up to 0.3.0 counted the parent's imports, and took them off `script` again."""
    with contextlib.suppress(KeyError, TypeError):  # The schema names such faults.
        phases = stored["startup"]["phases"]
        if phases["script"] < 0 <= phases["imports"] + phases["script"]:
            phases["imports"], phases["script"] = 0.0, phases["imports"] + phases["script"]


def _check(report: Report) -> None:
    for name, loop in report.loops.items():
        timeline = loop.timeline
        lengths = {len(timeline.data_s), len(timeline.step_s), len(timeline.epoch_start_s)}
        if not timeline.steps_per_bin or len(lengths) > 1:
            raise schema.Mismatch(f"`loops.{name}.timeline` needs lists of one length, and bins of 1 step or more")


def _read(path: str) -> bytes:
    try:
        if report_file.is_url(path):
            import fsspec

            opened = fsspec.open(path, "rb")
        else:
            opened = open(path, "rb")  # noqa: SIM115
        with opened as file:
            content: bytes = file.read(MAX_BYTES + 1)
    except FileNotFoundError as error:
        raise BadInput(f"{path} does not exist. Name a dataperf.json, or the log folder that holds one.") from error
    except (OSError, ValueError, ImportError) as error:
        raise BadInput(f"cannot read {path} ({describe(error)}).") from error
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path} is not a dataperf report: it is over {MAX_BYTES >> 20} MB. Name a dataperf.json.")
    return content


def _parse(path: str, content: bytes) -> object:
    if not content.strip():
        raise BadInput(f"{path} is empty. {_AGAIN}")
    try:
        return json.loads(content)  # Given bytes, this takes UTF-8, -16 and -32, with a BOM or without.
    except json.JSONDecodeError as error:
        cut = error.doc.lstrip().startswith("{") and (not error.doc[error.pos :].strip() or "Unterminated" in error.msg)
        fault = "is truncated" if cut else "is truncated, or is not JSON"
        raise BadInput(f"{path} {fault}: line {error.lineno}, column {error.colno}: {error.msg}. {_AGAIN}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a dataperf report ({describe(error)[:120]}). Name a dataperf.json.") from error


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _age(entry: os.DirEntry[str]) -> tuple[float, int, str]:
    """A copy can give all files one time. Then `version_10` is later than `version_9`."""
    return round(entry.stat().st_mtime), len(entry.path), entry.path
