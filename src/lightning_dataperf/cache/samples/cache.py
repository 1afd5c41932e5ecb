"""Reading one sample through the cache: from the store if it is fresh there, and else from the dataset."""

import contextlib
import enum
import hashlib
import logging
import time
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lightning_dataperf.cache.samples import opening, sources
from lightning_dataperf.cache.samples.background import HUGE_BYTES, writer
from lightning_dataperf.cache.samples.codec import SampleCodec, UnknownClass
from lightning_dataperf.cache.samples.counters import Counters
from lightning_dataperf.cache.samples.fingerprint import NoSetting
from lightning_dataperf.cache.samples.live_fingerprint import LiveFingerprint, confirm_all
from lightning_dataperf.cache.samples.randomness import RandomnessCheck, generators_restored
from lightning_dataperf.cache.samples.sources import Sources
from lightning_dataperf.cache.samples.store import SampleStore
from lightning_dataperf.cache.samples.variants import ABSENT, Comparison, NoVariant, Trust, Variants
from lightning_dataperf.cache.storage.counts import Flag
from lightning_dataperf.cache.storage.entry import PendingEntry
from lightning_dataperf.cache.storage.guard import StoreGuard
from lightning_dataperf.measure import labels
from lightning_dataperf.process import checking
from lightning_dataperf.util.log import describe, say

_LOCK_TIMEOUT_S = 5.0
_COMPARED_AFTER_AN_EDIT = 8


class FillResult(enum.Enum):
    """Whether a sample is now dealt with, is being loaded by another process, or found the cache full."""

    DONE = enum.auto()
    BUSY = enum.auto()
    FULL = enum.auto()


@labels.cache
class Cache(NoSetting):
    """What a `CachedDataset` reads through. If anything of ours fails, it warns once and loads from the dataset.

    A pickled dataset names this class and the attributes in `__getstate__`, so those names must stay.
    """

    _variants: Variants | None
    _settings: LiveFingerprint | None

    def __init__(
        self, dataset: Any, files: Sources | None, key: str | None, trust_key: bool, root: Path, max_bytes: int | None
    ) -> None:
        self.dataset, self.name, self.counters = dataset, type(dataset).__name__, Counters()
        self._files, self._trust_key, self._max_bytes = files, trust_key, max_bytes
        self._place: tuple[Path, int, dict[bytes, bytes]] | None = None
        self._reset()
        with self._guard(f"{self.name} cannot be cached in {root}, and loads as before; pass another `cache_dir`"):
            confirm_all()
            settings = self._settings = LiveFingerprint(dataset, trust_key)
            store = opening.open_store(root, dataset, settings.found, files, key, trust_key)
            self._connect(settings, store)
            if store.write_error is not None:
                raise store.write_error

    def __getstate__(self) -> dict[str, Any]:
        kept = ("dataset", "name", "counters", "_files", "_trust_key", "_max_bytes", "_place")
        state = {name: vars(self)[name] for name in kept}
        if self._variants is not None and self._settings is not None:
            state["_place"] = (self._variants.first.folder, self._variants.first.length, self._settings.aliases())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The store opens at the first read: a dataset that refers back to us may not be unpickled yet."""
        vars(self).update(state)
        self._reset()

    @property
    def unshareable(self) -> bool:
        return self._settings is not None and self._settings.found.unshareable

    @property
    def usable(self) -> bool:
        return self._open() is not None

    def stored_bytes(self) -> int:
        writer.drain()
        with self._guard():
            if self._open() is not None:
                self._trust()  # The workers may have moved to another variant.
            return self._store.size().bytes if self._store else 0
        return 0

    def expect_pass(self) -> None:
        if self._settings is not None:
            self._settings.expect_pass()

    def read(self, index: int) -> Any:
        if self._open() is not None and self._settings is not None:
            self._settings.note_read(index)
        sample, stamp = self._hit(index)
        if checking.active:
            return self._load_only(index, stamp) if sample is ABSENT else sample
        if sample is ABSENT:
            with contextlib.ExitStack() as lock:
                lock.enter_context(self._lock(index, stamp, _LOCK_TIMEOUT_S))
                sample, stamp = self._hit(index)
                if sample is ABSENT:
                    self.counters.add("misses")
                    return self._miss(index, stamp, lock)
        self.counters.add("hits")
        writer.copies.clear()  # They are for while the cache fills.
        return sample

    def fill(self, index: int, wait: bool) -> FillResult:
        sample, stamp = self._hit(index)
        if stamp is not None and sample is ABSENT:
            with self._lock(index, stamp, _LOCK_TIMEOUT_S * wait) as locked:
                if not (locked or wait):
                    return FillResult.BUSY
                sample, stamp = self._hit(index)
                if sample is ABSENT and (pending := self._load(index, stamp)[1]) is not None:
                    self._keep(index, pending)
                    return FillResult.FULL if self._full else FillResult.DONE
        return FillResult.DONE

    @property
    def _store(self) -> SampleStore | None:
        return None if self._variants is None or self.counters.is_set("uncached") else self._variants.current.store

    def _reset(self) -> None:
        self._variants = self._settings = None
        self._codec, self._randomness = SampleCodec(), RandomnessCheck(self.name, self.counters)
        self._full, self._writes = False, StoreGuard(f"{self.name}'s cache", self.counters, self._max_bytes)

    def _open(self) -> SampleStore | None:
        if self._variants is None and self._place is not None:
            with self._guard():
                (folder, length, aliases), self._place = self._place, None
                self._connect(
                    LiveFingerprint(self.dataset, self._trust_key, aliases), SampleStore(folder, length, create=False)
                )
        return self._store

    def _connect(self, settings: LiveFingerprint, store: SampleStore) -> None:
        self._settings, self._variants = settings, Variants(store, self.counters)
        settings.drop = partial(_drop, self._variants)
        settings.on_change = partial(_warn_of_change, self.name, self.counters)
        weakref.finalize(self, _confirm_quietly, settings)

    def _stamp(self, index: int) -> bytes | None:
        """A hash of the index, its files and the dataset, which its entry must match. `None` if not cacheable."""
        if (store := self._open()) is None or self._settings is None or index >= store.length:
            return None
        state = () if self._files is None else self._files.state(self.dataset, index)
        if self._files is not None and not sources.any_exists(state):
            self._warn("missing", f"`files` names no existing file for sample {index}. Such samples are not cached.")
            return None
        try:
            self._settings.refresh()
        except Exception as error:
            self._writes.fail(error)
            self._variants = None  # We can no longer tell what is fresh.
            return None
        return hashlib.blake2b(ascii((index, state)).encode(), digest_size=16, key=self._settings.digest).digest()

    def _hit(self, index: int) -> tuple[Any, bytes | None]:
        """The stored sample, or `ABSENT`, and its stamp. Nothing is served from a store that we have not checked."""
        stamp = self._stamp(index)
        trusted = self._trust() is Trust.READ
        sample = self._get(self._store, index, stamp)
        if trusted or sample is ABSENT or self._variants is None:
            return sample, stamp
        with self._variants.lock(_LOCK_TIMEOUT_S):
            self._check(index, Trust.READ)
        stamp = self._stamp(index)
        return self._get(self._store, index, stamp) if self._trust() is Trust.READ else ABSENT, stamp

    def _get(self, store: SampleStore | None, index: int, stamp: bytes | None) -> Any:
        if stamp is None or store is None:
            return ABSENT
        try:
            found = store.get(index, stamp)
            return ABSENT if found is None else self._codec.rebuild(*found)
        except UnknownClass:
            return ABSENT
        except Exception as error:
            self._writes.fail(error)
            return ABSENT

    def _trust(self) -> Trust:
        try:
            return self._variants.trust(self._settings.state) if self._variants and self._settings else Trust.NONE
        except Exception as error:
            self._writes.fail(error)
            self._variants = None
            return Trust.NONE

    def _check(self, index: int, needed: Trust) -> None:
        """Compares stored samples with the dataset's, unless another worker has while we waited for the lock."""
        if self._trust() >= needed or self._variants is None or self._settings is None or self._store is None:
            return
        at_least = _COMPARED_AFTER_AN_EDIT if self._settings.hint_edited else 1
        comparison = Comparison(index, at_least, self._stored, self._reload)
        try:
            self._variants.check(self._settings.state, comparison, starting=needed is Trust.WRITE)
        except NoVariant as error:
            self._warn("uncached", f"{self.name} now loads with no cache, since it {error}")
        except Exception as error:
            self._writes.fail(error)
            self.counters.set("uncached")
        else:
            if comparison.new_difference is not None:
                say(
                    f"{self.name}'s sample {comparison.new_difference} is not the cached one, so it depends on "
                    f"something that CachedDataset cannot see. It now uses {self._variants.current.store.folder}.",
                    level=logging.WARNING,
                )

    def _stored(self, store: SampleStore, index: int) -> Any:
        return self._get(store, index, self._stamp(index))

    def _reload(self, index: int) -> Any:
        """A sample as a hit would give it. `ABSENT` if it cannot be compared with the stored one."""
        assert self._settings is not None
        stamp = self._stamp(index)
        try:
            with generators_restored(self._settings.found), self._settings.loading(index, to_compare=True):
                flattened = self._codec.flatten(self.dataset[index], f"{self.name}[{index}]")
        except Exception as error:  # With a `key`, the cache may outlive the data.
            problem = f"{self.name} could not load sample {index} again ({describe(error)})"
            self._warn("unchecked", f"{problem}, so its cached samples are served unchecked.")
            return ABSENT
        sample = self._codec.rebuild(*PendingEntry(bytes(16), *flattened).snapshot()[1])
        self._settings.confirm()  # An edit that we have yet to notice is no hidden difference.
        return sample if self._stamp(index) == stamp else ABSENT

    def _lock(self, index: int, stamp: bytes | None, timeout_s: float) -> contextlib.AbstractContextManager[bool]:
        if stamp is None or self._store is None or self._full:  # Nobody will store it, so do not wait.
            return contextlib.nullcontext(True)
        return self._store.lock(index, timeout_s)

    def _miss(self, index: int, stamp: bytes | None, lock: contextlib.ExitStack) -> Any:
        """Returns the stored copy if it can, so that the first read is like the others, in-place edits included."""
        sample, pending = self._load(index, stamp)
        if pending is None:
            return sample
        if pending.size >= HUGE_BYTES and not self._full and self._trust() >= Trust.WRITE:
            lock.push(held := lock.pop_all())
            with self._guard():
                if found := writer.write(pending, partial(self._put_and_release, self._store, index, held)):
                    lock.pop_all()  # It is the writer's to release now.
                    return self._codec.rebuild(*found)
        snapshot = self._keep(index, pending)
        copy = snapshot if snapshot is not ABSENT or self._full else self._get(self._store, index, stamp)
        return sample if copy is ABSENT else copy

    def _keep(self, index: int, pending: PendingEntry) -> Any:
        """Stores the sample. If that needs a check, which loads others, this returns a copy from before it."""
        if self._trust() >= Trust.WRITE or self._variants is None:
            self._put(self._store, index, pending)
            return ABSENT
        with self._guard(), self._variants.lock(_LOCK_TIMEOUT_S):
            pending, found = pending.snapshot()
            snapshot = self._codec.rebuild(*found)
            self._check(index, Trust.WRITE)
            if self._trust() >= Trust.WRITE:
                self._put(self._store, index, pending)
            return snapshot
        return ABSENT

    def _put_and_release(
        self, store: SampleStore | None, index: int, lock: contextlib.ExitStack, pending: PendingEntry
    ) -> None:
        with lock:
            self._put(store, index, pending)

    def _load_only(self, index: int, stamp: bytes | None) -> Any:
        """A sample that will not be stored. What loading it changes is still no edit of the user's."""
        with self._settings.loading(index) if self._settings and stamp else contextlib.nullcontext():
            return self.dataset[index]

    def _load(self, index: int, stamp: bytes | None) -> tuple[Any, PendingEntry | None]:
        """The sample, and its entry if it may be stored."""
        if stamp is None or self._store is None or self._settings is None:
            return self.dataset[index], None

        def load() -> tuple[Any, PendingEntry]:
            began = time.perf_counter()
            sample = self.dataset[index]
            self.counters.note_load(time.perf_counter() - began)
            return sample, PendingEntry(stamp, *self._codec.flatten(sample, f"{self.name}[{index}]"))

        sample, pending = self._randomness.load(self._settings, index, load)
        # A file that was replaced during the load may have given either version.
        return sample, pending if self._stamp(index) == stamp else None

    def _put(self, store: SampleStore | None, index: int, pending: PendingEntry) -> None:
        """Sets `_full` to whether the sample was left out."""
        self._full = store is None or not (self._writes.may_write() and self._writes.put(store, index, pending))

    @contextlib.contextmanager
    def _guard(self, consequence: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writes.fail(error, consequence)

    def _warn(self, topic: Flag, message: str) -> None:
        if self.counters.first_time(topic):
            say(message, level=logging.WARNING)


def _drop(variants: Variants, indices: list[int]) -> None:
    if indices and (store := variants.current.store).write_error is None:
        writer.drain()
        for index in indices:
            store.drop(index)


def _warn_of_change(name: str, counters: Counters, label: str) -> None:
    if counters.first_time("changed"):
        say(f"`{label}` has changed, so {name}'s samples are cached afresh.", level=logging.WARNING)


def _confirm_quietly(settings: LiveFingerprint) -> None:
    with contextlib.suppress(Exception):  # As the process exits, the cache may have been deleted already.
        settings.confirm()
