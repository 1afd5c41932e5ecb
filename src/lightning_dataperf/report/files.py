"""Saving, finding and opening reports, on a local disk or at any URL that fsspec knows."""

import contextlib
import dataclasses
import functools
import itertools
import json
import operator
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from lightning_dataperf.measure.records import LOOPS, PHASES
from lightning_dataperf.report.schema import FORMAT, Report
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import BadInput, describe

_T = TypeVar("_T")
MAX_BYTES = 64 << 20
MAX_FOLDER_DEPTH = 4
_NAME = re.compile(r"dataperf(-\d+)?\.json", re.IGNORECASE)
_AGAIN = "Copy the file again, or repeat the run."
_LARGEST_NUMBER = 1e18
_MAY_BE_NEGATIVE = ("evidence", "index", "saved_s")


class _LocalDisk(LocalFileSystem):  # type: ignore[misc]
    """fsspec's local file system, except that a write replaces the file atomically and a read may be of a pipe."""

    def open(self, path: str, mode: str) -> Any:
        return folders.replacing(Path(path)) if mode == "wb" else open(path, mode)


def _resolve(path: str) -> tuple[Any, str]:
    """The file system, and the path within it. fsspec would take a `::` in a local path for a chain of URLs."""
    if "://" in path:
        return fsspec.core.url_to_fs(path)  # type: ignore[no-any-return]
    return _LocalDisk(), str(Path(os.path.expanduser(path)).absolute())


def _resolve_for_writing(path: str) -> tuple[Any, str]:
    system, inner = _resolve(path)
    with contextlib.suppress(PermissionError):  # One may be allowed to write to a bucket, but not to make one.
        system.makedirs(os.path.dirname(inner), exist_ok=True)
    return system, inner


def claim(folder: str) -> str:
    """Take `dataperf.json` in `folder`, or the first free one of `dataperf-1.json`, `dataperf-2.json` and so on."""
    names = (f"dataperf-{number}.json" if number else "dataperf.json" for number in itertools.count())
    path = next(filter(_create_exclusively, (posixpath.join(folders.absolute(folder), name) for name in names)))
    save(Report(), path)
    return path


def _create_exclusively(path: str) -> bool:
    system, inner = _resolve_for_writing(path)
    if system.lexists(inner):
        return False
    try:
        system.open(inner, "xb").close()
    except Exception:  # Another run was quicker, or this store has no such mode. `save` reports any other fault.
        return not system.lexists(inner)
    return True


def for_rank(path: str, rank: int) -> str:
    return f"{path.removesuffix('.json')}.rank{rank}.json" if rank else path


def save(report: Report, path: str) -> None:
    content = json.dumps(report.to_dict(), indent=2).encode() + b"\n"
    system, inner = _resolve_for_writing(path)
    with system.open(inner, "wb") as file:
        file.write(content)


def exists(path: str) -> bool:
    system, inner = _resolve(path)
    return bool(system.isfile(inner))


def find(run: str) -> list[str]:
    """The report that `run` names. For a folder, all the reports in it or else below it, the latest first."""
    run = os.path.expanduser(run)
    try:
        system, inner = _resolve(run)
        if system.isfile(inner) or not system.isdir(inner):
            return [run]
    except (OSError, ValueError, ImportError):  # `load` says what is wrong.
        return [run]
    level = [run]
    for _ in range(MAX_FOLDER_DEPTH + 1):
        entries = [entry for folder in level for entry in _entries(folder)]
        if found := [entry for entry, _ in entries if _NAME.fullmatch(os.path.basename(entry)) and exists(entry)]:
            return sorted(found, key=_age, reverse=True)
        level = [entry for entry, may_be_folder in entries if may_be_folder]
    raise BadInput(
        f"there is no dataperf.json in {run}, or up to {MAX_FOLDER_DEPTH} folders below it. "
        "Name the report itself, or make one with `dataperf run train.py`."
    )


def _entries(folder: str) -> list[tuple[str, bool]]:
    """Each visible entry's path, and whether it may be a folder, as a link may."""
    system, inner = _resolve(folder)
    try:
        listed = system.ls(inner, detail=True) if system.isdir(inner) else []
    except OSError:
        return []
    kinds = {os.path.basename(entry["name"].rstrip("/")): entry["type"] for entry in listed}
    return [(posixpath.join(folder, name), kind != "file") for name, kind in kinds.items() if not name.startswith(".")]


def _age(path: str) -> tuple[float, int, str]:
    """A copy can give all files one time, and some stores keep none. Then `version_10` is later than `version_9`."""
    system, inner = _resolve(path)
    try:
        return round(system.modified(inner).timestamp()), len(path), path
    except NotImplementedError:
        return 0, len(path), path


def load(path: str) -> Report:
    report = load_as(Report, path, FORMAT, "loops", _check_timelines, _migrate)
    # A tool such as `jq -S` sorts the keys.
    startup = dataclasses.replace(report.startup, phases=_in_order(report.startup.phases, PHASES))
    loops, profiles = _in_order(report.loops, LOOPS), _in_order(report.profiles, LOOPS)
    return dataclasses.replace(report, loops=loops, profiles=profiles, startup=startup)


def _in_order(entries: dict[str, _T], order: Iterable[str]) -> dict[str, _T]:
    return {name: entries[name] for name in order if name in entries} | entries


def _migrate(stored: dict[str, Any]) -> None:
    """In a forked child, releases up to 0.3.0 counted the parent's imports, and took them off `script` again."""
    with contextlib.suppress(KeyError, TypeError):  # Validation names such faults.
        phases = stored["startup"]["phases"]
        if phases["script"] < 0 <= phases["imports"] + phases["script"]:
            phases["imports"], phases["script"] = 0.0, phases["imports"] + phases["script"]


def _check_timelines(report: Report) -> None:
    for name, loop in report.loops.items():
        timeline = loop.timeline
        lengths = {len(timeline.data_s), len(timeline.step_s), len(timeline.epoch_start_s)}
        if not timeline.steps_per_bin or len(lengths) > 1:
            raise ValueError(f"`loops.{name}.timeline` needs lists of one length, and bins of 1 step or more")


def load_as(
    kind: type[_T],
    path: str,
    newest: int,
    key: str,
    check: Callable[[_T], None],
    migrate: Callable[[dict[str, Any]], None] = lambda stored: None,
) -> _T:
    """Any JSON file of ours, as a data class. `key` tells it from other JSON, and `check` may raise `ValueError`.

    Unknown keys are ignored, since a later release may add some.
    """
    stored = _read_json(path)
    if not isinstance(stored, dict) or type(stored.get("format")) is not int or key not in stored:
        raise BadInput(f"{path} is not a dataperf report: it needs `format`, a whole number, and `{key}`.")
    if stored["format"] > newest:
        raise BadInput(
            f"{path} has the newer format {stored['format']}, and this release reads format {newest}. "
            "Upgrade lightning-dataperf."
        )
    try:
        if stored["format"] < 1:
            raise ValueError("`format` must be 1 or more")
        migrate(stored)
        built = msgspec.convert(stored, kind)
        _check_numbers(built, "")
        check(built)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is damaged: {_name_the_key(str(error), stored, kind)}. {_AGAIN}") from error
    except ValueError as error:
        raise BadInput(f"{path} is damaged: {error}. {_AGAIN}") from error
    return built


def _name_the_key(message: str, stored: dict[str, Any], kind: type) -> str:
    """msgspec writes a dict's key as `[...]`, so we convert the entries one at a time to find it."""
    fault, _, key = message.removesuffix("`").partition(" - at `$.")
    if "[...]" in key:
        entries = functools.reduce(operator.getitem, key.partition("[...]")[0].split("."), stored)
        for name, entry in list(entries.items()):
            entries.clear()
            entries[name] = entry
            try:
                msgspec.convert(stored, kind)
            except msgspec.ValidationError as error:
                key = key.replace("[...]", f".{name}", 1) if str(error) == message else key
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", fault):
        return f"`{key}{'.' if key else ''}{missing[1]}` is missing"
    return f"`{key}` is invalid ({fault})"


def _check_numbers(value: Any, key: str) -> None:
    """Every stored number is a count, a time or a share. The limit keeps sums of them finite."""
    if dataclasses.is_dataclass(value):
        value = {name: item for name, item in vars(value).items() if name not in _MAY_BE_NEGATIVE}
    if isinstance(value, dict):
        for name, item in value.items():
            _check_numbers(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for number, item in enumerate(value):
            _check_numbers(item, f"{key}[{number}]")
    elif isinstance(value, (int, float)) and not 0 <= value < _LARGEST_NUMBER:
        raise ValueError(f"`{key}` must be a number from 0 up, and is {json.dumps(value)[:60]}")


def _read_json(path: str) -> object:
    try:
        system, inner = _resolve(path)
        with system.open(inner, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError as error:
        raise BadInput(f"{path} does not exist. Name a dataperf.json, or the log folder that holds one.") from error
    except (OSError, ValueError, ImportError) as error:
        raise BadInput(f"cannot read {path} ({describe(error)}).") from error
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path} is not a dataperf report: it is over {MAX_BYTES >> 20} MB. Name a dataperf.json.")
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
