"""The decode cache as an adapter sees it. If anything of ours fails, it warns once and the decoder does the work."""

import logging
import math
import time
from collections.abc import Callable, Hashable
from typing import Any

from lightning_dataperf.cache.decoders.folder import CacheFolder
from lightning_dataperf.cache.decoders.job import Job
from lightning_dataperf.cache.decoders.payoff import Payoff
from lightning_dataperf.cache.decoders.resizes import Resizes
from lightning_dataperf.cache.decoders.store import DecodeStore
from lightning_dataperf.cache.heap import HUGE_BYTES, HeapReserve
from lightning_dataperf.cache.storage.entry import Body, Entry, PendingEntry
from lightning_dataperf.measure import labels
from lightning_dataperf.process import checking, host
from lightning_dataperf.util.log import say, size, warn_fallback

_RETRY_AFTER_FAULT_S = 30.0
_CHECK_MEMORY_EVERY_S, _MEMORY_SHARE = 1.0, 0.8


class Client:
    """One process's access to the cache: the store, what pays, and the counts."""

    def __init__(self, folder: CacheFolder, job: Job) -> None:
        self.job, self.payoff, self.resizes = job, Payoff(), Resizes(job)
        self._folder, self._store = folder, DecodeStore(folder, job)
        self._retry_at, self._heap = 0.0, HeapReserve()
        self._memory_checked_at, self._memory_bytes, self._used_bytes = -math.inf, 0.0, 0

    def lookup(self, kind: Hashable, clock: Callable[[], float] = time.thread_time) -> "Lookup | None":
        """The start of one decode. `None` if the cache should stay out of it."""
        if not self.job.is_set("running"):
            return None
        if self.payoff.worth_looking_up(kind):
            return Lookup(self, kind, clock)
        self.count(misses=1)
        return None

    def count(self, hits: int = 0, misses: int = 0, saved_s: float = 0.0) -> None:
        if not checking.active:
            if hits:
                self.job.add("hits", hits)
            if misses:
                self.job.add("misses", misses)
            if saved_s:
                self.job.add("saved_ns", round(saved_s * 1e9))

    def get(self, key: bytes) -> Entry | None:
        try:
            if (found := self._store.get(key, self._may_read_from_disk)) is None:
                return None
            self.payoff.note_entry(found.entry.outline["cost_s"], found.size, found.disk_s)
            self._heap.note_hit()
            self.count(saved_s=-(found.disk_s or 0.0))
            return found.entry
        except Exception as error:
            self.fail(error)
            return None

    def may_store(self) -> bool:
        job = self.job
        if checking.active or job.is_set("out_of_room") or job.is_set("no_space") or not job.is_set("running"):
            return False
        return (now := time.monotonic()) >= self._retry_at and self.payoff.may_write(now)

    @labels.stage("cache_write")
    def put(self, key: bytes, outline: dict[str, Any], body: Body, key_s: float) -> float:
        """Stores it if that pays and there is room. Returns what each hit will save, or 0 if it was not stored."""
        try:
            cost_s, fits = outline["cost_s"], self._is_within_memory()
            if not (gain_s := self.payoff.gain_of_storing(cost_s, key_s, body.size, fits)):
                return 0.0
            began, cpu_began = time.monotonic(), time.thread_time()
            pending = PendingEntry(key, outline, body)
            if pending.size >= HUGE_BYTES:
                self._heap.note_huge_miss()
            if not self._store.put(key, pending):
                self._note_full(body.size)
                return 0.0
            cpu_s, now = time.thread_time() - cpu_began, time.monotonic()
            self.payoff.note_write(now, now - began, cpu_s)
            unmeasured = not fits and self.payoff.disk_s_per_byte is None
            self.payoff.note_entry(cost_s, pending.size, self._store.time_on_disk(key) if unmeasured else None)
            self.job.add("fill_ns", round(cpu_s * 1e9))
            self._used_bytes += pending.size
            return gain_s
        except TimeoutError:  # Another process is listing a large cache, or is suspended.
            self._retry_at = time.monotonic() + _RETRY_AFTER_FAULT_S
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER_FAULT_S
            self.fail(error)
        return 0.0

    def fail(self, error: Exception) -> None:
        if not (self.job.is_set("failed") or checking.active):
            self.job.set("failed", True)
            warn_fallback(f"the decode cache in {self._folder.path} failed, so pictures are decoded as before", error)

    def _may_read_from_disk(self) -> bool:
        return self.payoff.worth_reading_from_disk(self._is_within_memory())

    def _is_within_memory(self) -> bool:
        """Whether this rank's share of the page cache holds all that it has used. If not, hits need the disk."""
        if (now := time.monotonic()) > self._memory_checked_at + _CHECK_MEMORY_EVERY_S:
            self._memory_checked_at = now
            self._memory_bytes = _MEMORY_SHARE * host.Host().free_memory_bytes()
            self._used_bytes = self.job.total("used_bytes")
        return self._used_bytes < self._memory_bytes

    def _note_full(self, entry_bytes: int) -> None:
        usage = self._folder.usage()
        if entry_bytes <= usage.bytes:  # Else this one alone is too large, and others may fit.
            self.job.set("out_of_room", True)  # For all workers, since finding out lists the whole cache.
        if not self.job.is_set("full"):
            self.job.set("full", True)
            limit = "the free space, which it leaves half of" if self.job.max_bytes is None else "`max_bytes`"
            message = f"the decode cache is full at {usage.entries} pictures ({size(usage.bytes)}), by {limit}."
            say(f"{message} The others are decoded as before.", level=logging.WARNING)


class Lookup:
    """One decode, from its key to its hit or its miss. It times the cache's own work, and charges it to the `kind`."""

    def __init__(self, client: Client, kind: Hashable, clock: Callable[[], float]) -> None:
        self.client, self.clock, self._kind, self._began = client, clock, kind, clock()
        self._credited, self.key_s = False, 0.0
        """The time to read and hash the encoded bytes, which every hit pays too."""

    def key(self, compute: Callable[[], bytes | None]) -> bytes | None:
        """`None` if the bytes cannot be read. The decoder then says why in its own way."""
        began = self.clock()
        try:
            key = compute()
        except Exception:
            return None
        took_s = self.clock() - began
        self.key_s = min(self.key_s or took_s, took_s)
        return key

    def settle(self, decode_s: float, saved_s: float) -> None:
        """`saved_s` is negative for the cache's own time."""
        self.client.payoff.note(self._kind, decode_s, saved_s)
        self.client.count(saved_s=saved_s)

    def settle_hit(self, decode_s: float) -> None:
        self.client.count(hits=1)
        self.settle(decode_s, decode_s - (self.clock() - self._began))

    def settle_miss(self, decode_s: float) -> None:
        own_s = self.clock() - self._began - decode_s
        self.client.payoff.note_miss(own_s - 2 * self.key_s)
        self.settle(decode_s, -own_s)

    def gives_up(self) -> bool:
        """Settles a miss that cannot be stored, as in a full cache, unless its decode is needed for a first timing."""
        if self.client.may_store() or not (decode_s := self.client.payoff.decode_s(self._kind)):
            return False
        self.client.count(misses=1)
        self.settle(decode_s, self._began - self.clock())
        return True

    def expect_store(self, decode_s: float, data_bytes: int) -> None:
        """For a store that comes later. A preload decodes all its pictures first, which must not look like a loss."""
        gain_s = self.client.payoff.gain_of_storing(decode_s, self.key_s, data_bytes, True)
        self.client.payoff.note(self._kind, decode_s, gain_s)
        self._credited = gain_s > 0

    def store(self, key: bytes, outline: dict[str, Any], body: Body) -> bool:
        """`outline["cost_s"]` is the time that it took to make."""
        gain_s = self.client.put(key, outline, body, self.key_s)
        self.client.payoff.note(self._kind, outline["cost_s"], 0.0 if self._credited else gain_s)
        return gain_s > 0
