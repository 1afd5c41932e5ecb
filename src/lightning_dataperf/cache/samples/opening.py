"""Finding a dataset's cache, or starting one."""

import hashlib
import logging
import os
import uuid
from pathlib import Path
from typing import Any

from lightning_dataperf.cache.samples import catalogue, job
from lightning_dataperf.cache.samples.catalogue import Manifest
from lightning_dataperf.cache.samples.fingerprint import Fingerprint
from lightning_dataperf.cache.samples.sources import Sources
from lightning_dataperf.cache.samples.store import SampleStore
from lightning_dataperf.cache.storage import disk
from lightning_dataperf.cache.storage.store import INDEX
from lightning_dataperf.introspect import kinds
from lightning_dataperf.process import host
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import say

_MAX_NAMED = 3


def open_store(
    root: Path, dataset: Any, found: Fingerprint, files: Sources | None, key: str | None, trust_key: bool
) -> SampleStore:
    folders.create(root := disk.writable_root(root))
    disk.warn_if_remote(root)
    job.sweep(root)
    private = bool(found.opaque) and not trust_key
    owner = job.name() if private or (files is None and key is None) else None
    if owner is not None:
        job.join(root, owner)
    # The first sample's paths keep two lists of files apart, where the datasets themselves look alike.
    identity: tuple[object, ...] = (catalogue.FORMAT, found.digest, len(dataset), key, files and files.first)
    if owner is not None:
        identity += (os.getcwd(),)  # Which relative paths start from.
    if private:
        identity += (uuid.uuid4(),)  # Two datasets that differ only in opaque state would look alike.
        message = (
            f"CachedDataset cannot see the settings inside `{next(iter(found.opaque))}`, so it shares no samples with "
            "other ranks or runs. To share them, pass `trust_key=True`, and change `key` when those settings change."
        )
        say(message, host.local_rank(), logging.WARNING if files or key else logging.INFO)
    folder = catalogue.folder_for(root, hashlib.sha256(ascii(identity).encode()).digest(), owner)
    new = not os.path.exists(folder / INDEX)
    store = SampleStore(folder, len(dataset), create=True)
    manifest = Manifest(catalogue.FORMAT, kinds.full_name(type(dataset)), len(dataset), bool(files), key, found.parts)
    if new and owner is None:
        _announce(folder, manifest)
    if store.write_error is None:
        if catalogue.describe(folder) != manifest:
            catalogue.write_manifest(folder, manifest)
        os.utime(folder / INDEX)
    return store


def _announce(folder: Path, manifest: Manifest) -> None:
    """Says that a new cache starts, and how the most similar earlier one differs."""
    message = f"{manifest.dataset.rpartition(':')[2]} starts a new cache in {folder}."
    others = [catalogue.describe(other) for other in catalogue.folders(folder.parent) if other != folder]
    differences = [_differences(manifest, other) for other in others if other.dataset == manifest.dataset]
    if nearest := min(filter(None, differences), key=len, default=None):
        message += f" An earlier one differs in {', '.join(nearest[:_MAX_NAMED])}; see `dataperf cache list`."
    say(message, host.local_rank())


def _differences(ours: Manifest, theirs: Manifest) -> list[str]:
    names = [name for name in ours.settings | theirs.settings if ours.settings.get(name) != theirs.settings.get(name)]
    return names + ["`key`"] * (ours.key != theirs.key)
