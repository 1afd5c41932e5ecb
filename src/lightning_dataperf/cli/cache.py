"""`dataperf cache list` and `dataperf cache clear`."""

import datetime
import os
from pathlib import Path

from lightning_dataperf.cache import catalogue, job, store
from lightning_dataperf.core import folders
from lightning_dataperf.core.log import BadInput, count, describe, printable, size
from lightning_dataperf.render.text import table


def show(cache_dir: str | None) -> int:
    root, found = _find(cache_dir)
    rows, total = [["name", "dataset", "samples", "size", "kept fresh by", "last used"]], 0
    for folder in found:
        manifest, (ledger, used) = catalogue.describe(folder), _usage(folder)
        checks = ["files"] * manifest.checks_files + [f"key {manifest.key!r}"] * (manifest.key is not None)
        if manifest.format != catalogue.FORMAT:
            checks = [f"another release (format {manifest.format})"]
        held = f"{ledger.entries} of {manifest.length}"
        freshness = " and ".join(checks) or ("ending with its job" if folder.name.startswith("job") else "?")
        rows.append([folder.name, manifest.dataset.rpartition(":")[2], held, size(ledger.bytes), freshness, used])
        total += ledger.bytes
    print(*table(rows, left=(0, 1, 4, 5)) * bool(found), sep="\n", end="\n" * bool(found))
    print(printable(f"{count(len(found), 'cache')} in {root}, {size(total)} in all."))
    return 0


def clear(cache_dir: str | None, names: list[str]) -> int:
    root, found = _find(cache_dir)
    if unknown := [name for name in names if root / name not in found]:
        raise BadInput(f"there is no cache named {unknown[0]} in {root}. `dataperf cache list` shows the names.")
    chosen = [folder for folder in found if not names or folder in [root / name for name in names]]
    freed = sum(_usage(folder)[0].bytes for folder in chosen)
    for folder in chosen:
        try:
            catalogue.delete(folder)
        except OSError as error:
            raise BadInput(f"cannot delete {folder} ({describe(error)}).") from error
        if folder.exists():
            print(printable(f"Kept {folder}, which holds files that are not ours."))
    if not names:
        job.sweep(root)
    print(printable(f"Deleted {count(len(chosen), 'cache')} from {root}, {size(freed)} in all."))
    return 0


def _find(cache_dir: str | None) -> tuple[Path, list[Path]]:
    try:
        root = folders.cache_root(cache_dir)
        if cache_dir is not None and not root.exists():
            raise ValueError(f"{root} does not exist. Name the folder that was passed as `cache_dir`.")
        return root, catalogue.folders(root)
    except (TypeError, ValueError, OSError) as error:
        raise BadInput(f"--cache-dir: {error}") from error


def _usage(folder: Path) -> tuple[store.Ledger, str]:
    try:
        with open(folder / catalogue.INDEX, "rb") as file:
            used = datetime.datetime.fromtimestamp(os.fstat(file.fileno()).st_mtime)
            return store.read_ledger(file.fileno()) or store.Ledger(), f"{used:%Y-%m-%d %H:%M}"
    except OSError:
        return store.Ledger(), "?"
