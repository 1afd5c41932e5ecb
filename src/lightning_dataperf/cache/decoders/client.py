"""The decode cache as an adapter sees it. If anything of ours fails, it warns once and the decoder does the work."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from lightning_dataperf.cache.decoders.job import DecodeJob
from lightning_dataperf.cache.decoders.resizes import Resizes
from lightning_dataperf.cache.decoders.store import DecodeStore
from lightning_dataperf.cache.storage.entry import Body, Entry, PendingEntry
from lightning_dataperf.cache.storage.guard import StoreGuard
from lightning_dataperf.measure import labels
from lightning_dataperf.process import checking


class Client:
    """One process's access to the cache: the store, what pays, and the counts."""

    def __init__(self, store: DecodeStore, job: DecodeJob) -> None:
        self.job, self.payoff, self.resizes = job, store.payoff, Resizes(job)
        self.postponed: deque[Callable[[], None]] = deque()
        """Stores that wait for the next lookup, or for the cache's end."""
        self._store, self._guard = store, StoreGuard(f"the decode cache in {store.folder}", job, job.max_bytes)

    def lookup(self, kind: Hashable, clock: Callable[[], float] = time.thread_time) -> "Lookup | None":
        """The start of one decode. `None` if the cache should stay out of it."""
        if not self.job.is_set("running"):
            return None
        self.store_postponed()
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
            return self._store.get(key, key)
        except Exception as error:
            self.fail(error)
            return None

    def may_store(self) -> bool:
        if checking.active or self.job.is_set("out_of_room") or not self.job.is_set("running"):
            return False
        return self._guard.may_write() and self.payoff.may_write(time.monotonic())

    @labels.stage("cache_write")
    def put(self, key: bytes, outline: dict[str, Any], body: Body) -> bool:
        began, cpu_began = time.monotonic(), time.thread_time()
        try:
            if not self._guard.put(self._store, key, PendingEntry(key, outline, body)):
                if self._guard.may_write() and body.size <= self._store.size().bytes:  # Else a smaller one may fit.
                    self.job.set("out_of_room")  # For all workers, since finding out lists the whole cache.
                return False
        except Exception as error:
            self.fail(error)
            return False
        cpu_s, now = time.thread_time() - cpu_began, time.monotonic()
        self.payoff.note_write(now, now - began, cpu_s)
        self.job.add("fill_ns", round(cpu_s * 1e9))
        return True

    def store_postponed(self) -> None:
        while self.postponed:
            try:
                store = self.postponed.popleft()
            except IndexError:  # Another thread took it.
                return
            store()

    def release_memory(self) -> None:
        self._store.files.buffers.clear()

    def fail(self, error: Exception) -> None:
        if not checking.active:
            self._guard.fail(error)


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
        saved_s = decode_s - (self.clock() - self._began)
        self.client.payoff.note_hit(self._kind, decode_s, saved_s)
        self.client.count(hits=1, saved_s=saved_s)

    def settle_miss(self, decode_s: float) -> None:
        self.settle(decode_s, decode_s - (self.clock() - self._began))

    def gives_up(self) -> bool:
        """Settles a miss that cannot be stored, as in a full cache, unless its decode is needed for a first timing."""
        if self.client.may_store() or not (decode_s := self.client.payoff.decode_s(self._kind)):
            return False
        self.client.count(misses=1)
        self.settle(decode_s, self._began - self.clock())
        return True

    def expect_store(self, decode_s: float, data_bytes: int) -> None:
        """For a store that comes later. A preload decodes all its pictures first, which must not look like a loss."""
        gain_s = self.client.payoff.gain_of_storing(decode_s, self.key_s, data_bytes)
        self.client.payoff.note(self._kind, decode_s, gain_s)
        self._credited = gain_s > 0

    def store(self, key: bytes, outline: dict[str, Any], body: Body) -> bool:
        """Stores it if that pays and there is room. `outline["cost_s"]` is the time that it took to make."""
        payoff, cost_s = self.client.payoff, outline["cost_s"]
        gain_s = payoff.gain_of_storing(cost_s, self.key_s, body.size)
        stored = gain_s > 0 and self.client.put(key, outline, body)
        if stored and not self._credited:
            payoff.note(self._kind, cost_s, gain_s)
        return stored
