"""`dataperf cache list` and `dataperf cache clear`."""

import contextlib
import datetime
from pathlib import Path
from typing import NamedTuple

from lightning_dataperf.cache.decoders import shards
from lightning_dataperf.cache.decoders import store as decoded
from lightning_dataperf.cache.samples import catalogue, job
from lightning_dataperf.cache.samples.store import SampleStore
from lightning_dataperf.cache.storage import disk
from lightning_dataperf.cache.storage.store import INDEX, StoreSize
from lightning_dataperf.datamodule import indexes
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import BadInput, count, describe, printable, size, table

_INDEXES = {indexes.SPEECH: "WeightedLangDataModule", indexes.VIDEO: "DALIVideoDataModule"}
_DELETE = {decoded.NAME: shards.delete, **dict.fromkeys(_INDEXES, indexes.delete)}


class _DiskUsage(NamedTuple):
    """The size of one cache or index, and when it was last used."""

    bytes: int = 0
    entries: int = 0
    used: float | None = None


def show(cache_dir: str | None, names: list[str]) -> int:
    if names:
        raise BadInput("`cache list` takes no names. To look in another folder, pass --cache-dir DIR.")
    roots, found = _find(cache_dir)
    usages = list(map(_usage, found))
    rows = [["name", "dataset", "samples", "size", "kept fresh by", "last used"], *map(_row, found, usages)]
    if found:
        print(*table(rows, left=(0, 1, 4, 5)), sep="\n")
    total = size(sum(each.bytes for each in usages))
    print(printable(f"{count(len(found), 'cache')} in {_names(roots)}, {total} in all."))
    return 0


def _row(folder: Path, usage: _DiskUsage) -> list[str]:
    used = "?" if usage.used is None else f"{datetime.datetime.fromtimestamp(usage.used):%Y-%m-%d %H:%M}"
    if folder.name in _INDEXES:
        return [folder.name, _INDEXES[folder.name], "", size(usage.bytes), "files", used]
    if folder.name == decoded.NAME:
        return [folder.name, "DecodeCache", str(usage.entries), size(usage.bytes), "the encoded bytes", used]
    manifest = catalogue.describe(folder)
    checks = ["files"] * manifest.checks_files + [f"key {manifest.key!r}"] * (manifest.key is not None)
    if manifest.format != catalogue.FORMAT:
        checks = [f"another release (format {manifest.format})"]
    held = f"{usage.entries} of {manifest.length}"
    freshness = " and ".join(checks) or ("ending with its job" if folder.name.startswith("job") else "?")
    return [folder.name, manifest.dataset.rpartition(":")[2], held, size(usage.bytes), freshness, used]


def clear(cache_dir: str | None, names: list[str]) -> int:
    roots, found = _find(cache_dir)
    chosen = [folder for folder in found if not names or folder.name in (Path(name).name for name in names)]
    if unknown := [name for name in names if not any(root / name in found for root in roots)]:
        raise BadInput(f"there is no cache named {unknown[0]} in {_names(roots)}. `dataperf cache list` shows them.")
    freed = sum(_usage(folder).bytes for folder in chosen)
    for folder in chosen:
        try:
            _DELETE.get(folder.name, catalogue.delete)(folder)
        except OSError as error:
            raise BadInput(f"cannot delete {folder} ({describe(error)}).") from error
        if folder.exists():
            print(printable(f"Kept {folder}, which holds files that are not ours."))
    for root in () if names else roots:
        job.sweep(root)
    print(printable(f"Deleted {count(len(chosen), 'cache')} from {_names(roots)}, {size(freed)} in all."))
    return 0


def _find(cache_dir: str | None) -> tuple[list[Path], list[Path]]:
    """The folders that `cache_dir` stands for, and the caches in them."""
    try:
        root = folders.cache_root(cache_dir)
        if cache_dir is not None and not root.exists():
            raise ValueError(f"{root} does not exist. Name the folder that was passed as `cache_dir`.")
        roots = [root]
        with contextlib.suppress(OSError):
            roots += {disk.writable_root(root)} - {root}
        found = [each / decoded.NAME for each in roots if (each / decoded.NAME / INDEX).exists()]
        found += [folder for each in roots for folder in catalogue.folders(each)]
        return roots, found + [root / name for name in _INDEXES if indexes.files(root / name)]
    except (TypeError, ValueError, OSError) as error:
        raise BadInput(f"--cache-dir: {error}") from error


def _names(roots: list[Path]) -> str:
    return " and ".join(map(str, roots))


def _usage(folder: Path) -> _DiskUsage:
    try:
        if folder.name in _INDEXES:
            found = [path.stat() for path in indexes.files(folder)]
            used = max((max(each.st_atime, each.st_mtime) for each in found), default=None)
            return _DiskUsage(sum(each.st_size for each in found), used=used)
        is_decoded = folder.name == decoded.NAME
        with open(folder / INDEX, "rb") as file:
            stored = (decoded.DecodeStore if is_decoded else SampleStore).read_size(file.fileno()) or StoreSize()
        # Each job adds and removes a file in the decode cache's folder, and touches a sample cache's index.
        return _DiskUsage(*stored, (folder if is_decoded else folder / INDEX).stat().st_mtime)
    except OSError:
        return _DiskUsage()
