"""The caches in a folder: what each one is, and deleting it.

In format 1 a cache is a folder, `samples-DIGEST` or `job-ID-DIGEST`, with these files:

- `dataperf-cache.json`: the `Manifest`.
- `dataperf-index`: the bytes in use, then 24 bytes for each sample (see `store.py`). It is sparse.
- `dataperf-checks`, if any: the 8-byte indices of the samples to compare (see `variants.py`).
- `dataperf-pack`: the entries under 256 KB, one after the other.
- `Nk/INDEX.sample`: a larger entry. It is written under another name, renamed, and never changed.
"""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from lightning_dataperf.cache.storage.store import INDEX
from lightning_dataperf.util.folders import children, delete_matching

FORMAT = 1
MANIFEST, PACK, CHECKS = "dataperf-cache.json", "dataperf-pack", "dataperf-checks"
_MAX_MANIFEST_BYTES = 1 << 20
_FOLDER = re.compile(r"(samples|job-[0-9a-f]{12})-[0-9a-f]{20}")
_SUBFOLDER, _ENTRY = re.compile(r"\d+k"), re.compile(r"\d+\.(sample|draft)")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**18)]


@dataclass(frozen=True)
class Manifest:
    """Describes a cache, for `dataperf cache list`. Reading a sample never depends on it."""

    format: _Count = FORMAT
    dataset: str = "?"
    length: _Count = 0
    checks_files: bool = False
    key: str | None = None
    settings: dict[str, str] = field(default_factory=dict)


def folder_for(root: Path, digest: bytes, job: str | None) -> Path:
    return root / f"{job or 'samples'}-{digest.hex()[:20]}"


def variant_of(folder: Path, number: int) -> Path:
    owner, _, digest = folder.name.rpartition("-")
    return folder_for(folder.parent, hashlib.sha256(f"{digest} {number}".encode()).digest(), owner)


def entry_path(folder: str, index: int, suffix: str = "sample") -> str:
    return f"{folder}/{index // 1000}k/{index}.{suffix}"


def folders(root: Path) -> list[Path]:
    found = (path for path in children(root, _FOLDER) if path.is_dir() and not path.is_symlink())
    return sorted(path for path in found if any(os.path.exists(path / name) for name in (MANIFEST, INDEX)))


def describe(folder: Path) -> Manifest:
    try:
        with open(folder / MANIFEST, "rb") as file:
            return msgspec.convert(json.loads(file.read(_MAX_MANIFEST_BYTES)), Manifest)
    except (OSError, ValueError, msgspec.ValidationError, RecursionError):
        return Manifest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n", encoding="utf-8")


def delete_entries(folder: Path) -> None:
    """Files are unlinked and never truncated, so a job that has them mapped goes on safely."""
    for subfolder in children(folder, _SUBFOLDER):
        delete_matching(subfolder, _ENTRY)


def delete(folder: Path) -> None:
    """Anything that we did not write stays, and so do the folders that hold it."""
    (folder / INDEX).unlink(missing_ok=True)  # First, which tells running jobs to stop writing.
    delete_entries(folder)
    delete_matching(folder, re.compile(f"{PACK}|{CHECKS}|{re.escape(MANIFEST)}"))
