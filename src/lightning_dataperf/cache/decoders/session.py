"""Turning the decode cache on and off, in this process and in the workers that it starts."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_dataperf.cache.decoders import active
from lightning_dataperf.cache.decoders.batches import after_first_batches
from lightning_dataperf.cache.decoders.job import DecodeJob
from lightning_dataperf.cache.decoders.store import NAME, DecodeStore
from lightning_dataperf.cache.storage import disk
from lightning_dataperf.measure.records import DecodeCacheStats
from lightning_dataperf.process import host
from lightning_dataperf.process.imports import when_imported
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import folders
from lightning_dataperf.util.log import duration, say, size, warn_fallback

if TYPE_CHECKING:
    from lightning_dataperf.cache.decoders.client import Client

_ADAPTERS = {
    "PIL.ImageFile": "pillow",
    "PIL.TiffImagePlugin": "pillow_tiff",
    "PIL._webp": "pillow_webp",
    "cv2": "opencv",
    "torchvision": "torchvision",
    "torchcodec.decoders._image_decoders": "torchcodec_images",
    "torchcodec": "torchcodec_audio",
    "soundfile": "soundfile",
    "librosa.core.audio": "librosa",
    "lhotse": "lhotse",
    "monai": "monai",
}
"""Each is imported once the user's code has imported its library."""
_NOTHING_COVERED = "the decode cache has met nothing that it covers{}. Workers that started before it take no part."
_patches, _lock = Patches(), threading.RLock()


class Session:
    """A job's use of the cache. It can be started again after it has stopped, and its counts add up."""

    def __init__(self, job: DecodeJob, owner: int | None) -> None:
        """`owner` is the ID of the process that ends the job. Its workers only take part."""
        self.job, self.owner = job, owner
        self._store: DecodeStore | None = None
        self._said_nothing_is_covered = False
        self._until_stop = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        """Turns the cache on in the process that unpickles it. A forked child has it on already."""
        return _join, (self.job,)

    @functools.cached_property
    def client(self) -> "Client":
        from lightning_dataperf.cache.decoders.client import Client

        assert self._store is not None
        return Client(self._store, self.job)

    @property
    def is_on(self) -> bool:
        return self in active.stack

    def start(self, quiet: bool = False) -> None:
        """If the cache cannot be used, this warns, and everything is decoded as before."""
        try:
            self.job.root = disk.writable_root(self.job.root)
            folders.create(self.job.root)
            store = self._open(create=True)
            with contextlib.suppress(OSError):  # The first write will report it, and what is stored can be read.
                self._until_stop.enter_context(store.running_job())
            if not quiet:
                disk.warn_if_remote(self.job.root)
                held = f" It holds {size(used.bytes)}." if (used := store.size()).entries else ""
                limit = size(store.limit(self.job.max_bytes))
                say(f"the decode cache writes to {store.folder}, up to {limit}.{held}", host.local_rank())
            self._until_stop.enter_context(after_first_batches(self._say_if_nothing_is_covered))
            self.job.set("running")
            self.job.set("out_of_room", False)
            self._activate()
        except Exception as error:
            self._until_stop.close()
            warn_fallback(f"the decode cache cannot use {self.job.root}; pass another `cache_dir`", error)

    def stop(self) -> None:
        with _lock:
            if not self.is_on:
                return
            active.stack.remove(self)
            if not active.stack:
                _patches.remove()
        self.end_job()

    def end_job(self, quiet: bool = False) -> None:
        """Enough for a process that is exiting. Removing the patches would decode the pictures that it still holds."""
        if os.getpid() == self.owner:
            if (client := vars(self).get("client")) is not None:
                client.store_postponed()
                client.release_memory()
            self.job.set("running", False)  # For workers that live on.
            with contextlib.suppress(OSError):
                self._until_stop.close()
            if not quiet and ((stats := self.stats()).hits or stats.misses):
                say(_summary(stats), host.local_rank())
            elif not quiet:
                self._say_if_nothing_is_covered("")

    def stats(self) -> DecodeCacheStats:
        job, stored = self.job, self._store.size().bytes if self._store else 0
        counts = job.total("hits"), job.total("misses")
        return DecodeCacheStats(
            *counts, stored, job.total("saved_ns") / 1e9, job.total("fill_ns") / 1e9, job.is_set("full")
        )

    def _say_if_nothing_is_covered(self, when: str = " in the first batches") -> None:
        if not (self._said_nothing_is_covered or self.job.total("hits") or self.job.total("misses")):
            self._said_nothing_is_covered = True
            say(_NOTHING_COVERED.format(when), host.local_rank())

    def _open(self, create: bool) -> DecodeStore:
        vars(self).pop("client", None)
        self._store = DecodeStore(self.job.root / NAME, self.job, create)
        return self._store

    def _activate(self) -> None:
        with _lock:
            active.stack.append(self)
            if len(active.stack) == 1:
                _patches.wrap(BaseProcess, "start", _start_process)
                for library, adapter in _ADAPTERS.items():
                    fail = functools.partial(warn_fallback, f"the decode cache cannot cover {library}")
                    when_imported(_patches, library, functools.partial(_install, adapter), fail)


def current() -> Session | None:
    return next((each for each in active.stack[::-1] if isinstance(each, Session)), None)


def _summary(stats: DecodeCacheStats) -> str:
    filling = f" Filling it took {duration(stats.fill_s)}." if stats.fill_s else ""
    return (
        f"the decode cache had {stats.hits} hits in {stats.hits + stats.misses} decodes, which saved about "
        f"{duration(max(stats.saved_s, 0.0))} of CPU time. It holds {size(stats.bytes)}"
        f"{' and is full' * stats.full}.{filling}"
    )


def _install(adapter: str, library: ModuleType) -> None:
    importlib.import_module(f"{__package__}.adapters.{adapter}").install(_patches, library)


def _join(job: DecodeJob) -> None:
    session = Session(job, owner=None)
    with contextlib.suppress(OSError):  # The cache was deleted, which the parent reports.
        session._open(create=False)
        session._activate()


def _start_process(inner: Callable[[Any], None], process: Any) -> None:
    """`spawn` and `forkserver` pickle the process object. Ours comes before the dataset, which may decode."""
    if (session := current()) is None:
        return inner(process)
    process.__dict__ = {"_dataperf_decode_cache": session, **vars(process)}
    try:
        return inner(process)
    finally:
        del process._dataperf_decode_cache
