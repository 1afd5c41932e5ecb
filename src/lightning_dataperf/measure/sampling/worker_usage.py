"""A worker's use of threads, cores and memory."""

import ctypes
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_dataperf.measure.sampling.thread_clock import ThreadClock

MIN_GROWTH_BYTES = 100 << 20
_BUSY_SHARE = 0.15
_FAULTS_WORTH_A_READING = 2048
_HURRIED_FIRST_S, _FIRST_READING_S, _SPACING = 0.1, 2.0, 1.4
_MIN_RISES, _EARLY_GAP_FACTOR = 3, 10
_MIN_LATE_SHARE = 0.25


class WorkerUsage(NamedTuple):
    """One worker's threads, cores and memory growth, and the number of workers in its loader."""

    workers: int = 0
    threads: int = 1
    """The busy threads, including the loading thread."""
    cores: frozenset[int] = frozenset()
    growth_bytes: int = 0
    copied_bytes: int = 0
    parallel_cpu_s: float = 0.0
    growth_is_known: bool = False
    """Whether memory was read often enough to show any growth."""


class MemoryReading(NamedTuple):
    """This process's memory at one moment."""

    private_bytes: int
    """Written, and shared with nobody. It grows too when an inherited page is copied."""
    allocated_bytes: int
    work_s: float
    """The loading thread's CPU time so far, which a busy machine does not stretch."""
    free_bytes: int = 0
    """What `malloc` keeps for reuse."""


def steady_growth(readings: list[MemoryReading]) -> tuple[int, int]:
    """The growth, and the part of it that is copies of the parent's pages.

    It is zero for buffers that come and go, for freed memory, and for allocations that end once the worker is warm.
    """
    if not readings:
        return 0, 0
    first, last = readings[0], readings[-1]
    held = [each.private_bytes - max(each.free_bytes - first.free_bytes, 0) for each in readings]
    steps = [new - old for old, new in itertools.pairwise(held)]
    growth = sum(steps)
    if growth < MIN_GROWTH_BYTES or min(steps) < -growth / 10 or sum(step > growth / 20 for step in steps) < _MIN_RISES:
        return 0, 0
    copied = min(
        max(last.private_bytes - first.private_bytes - last.allocated_bytes + first.allocated_bytes, 0), growth
    )
    halfway = sum(each.work_s <= (first.work_s + last.work_s) / 2 for each in readings) - 1
    return (growth, copied) if max(held[-1] - held[halfway], copied / 2) >= _MIN_LATE_SHARE * growth else (0, 0)


class UsageReader:
    """Measures a worker from inside. It is made in the loading thread, and skips costly readings when it can."""

    def __init__(self, clock: ThreadClock, hurries: bool = True) -> None:
        """If it `hurries`, its first readings come sooner. Else a large process, slow to read, may get too few."""
        self._clock, self._hurries, self._native_id = clock, hurries, threading.get_native_id()
        self._began = time.perf_counter()
        self._due = self._began + (_HURRIED_FIRST_S if hurries else _FIRST_READING_S)
        self._faults = -_FAULTS_WORTH_A_READING
        self._readings: list[MemoryReading] = []
        self._threads = self._workers = 1

    def worker_count(self) -> int:
        """It is remembered, since torch 2.14 clears a worker's info before the worker ends."""
        data = sys.modules.get("torch.utils.data")
        self._workers = int(getattr(data and data.get_worker_info(), "num_workers", self._workers))
        return self._workers

    def read_memory_if_due(self, gap_factor: float) -> None:
        """The next reading waits at least `gap_factor` times as long as this one took."""
        if (now := time.perf_counter()) < self._due:
            return
        import resource  # Absent on Windows, where workers are not sampled.

        faults, began = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.thread_time()
        if faults - self._faults >= _FAULTS_WORTH_A_READING and (memory := _memory(self._clock.cpu_s())):
            self._faults = faults
            self._readings.append(memory)
        elif self._readings:  # With so few new pages, it is as it was.
            self._readings.append(self._readings[-1]._replace(work_s=self._clock.cpu_s()))
        if self._hurries and len(self._readings) <= _MIN_RISES + 1:
            gap_factor = min(gap_factor, _EARLY_GAP_FACTOR)
        self._due = now + max((now - self._began) * (_SPACING - 1), gap_factor * (time.thread_time() - began))

    def usage(self, count_threads: bool) -> WorkerUsage:
        own_s = self._clock.cpu_s()
        if count_threads and time.process_time() - own_s - time.thread_time() > _BUSY_SHARE * own_s:
            pythons = {thread.native_id for thread in threading.enumerate()}
            others = [thread for thread in psutil.Process().threads() if thread.id not in pythons]
            self._threads = 1 + sum(thread.user_time + thread.system_time > _BUSY_SHARE * own_s for thread in others)
        cores = os.sched_getaffinity(self._native_id) if hasattr(os, "sched_getaffinity") else ()
        growth, parallel_s = steady_growth(self._readings), self._clock.parallel_cpu_s
        is_known = len(self._readings) > _MIN_RISES
        return WorkerUsage(self.worker_count(), self._threads, frozenset(cores), *growth, parallel_s, is_known)


def _memory(work_s: float) -> MemoryReading | None:
    try:
        lines = (Path("/proc/self/smaps_rollup").read_bytes() + Path("/proc/self/status").read_bytes()).splitlines()
    except OSError:
        return None
    sizes = {words[0]: int(words[1]) << 10 for words in map(bytes.split, lines) if words[2:] == [b"kB"]}
    # Batches on their way to the main process are private too, until it has read them.
    private_bytes = max(sizes.get(b"Private_Dirty:", 0) - sizes.get(b"RssShmem:", 0), 0)
    return MemoryReading(private_bytes, sizes.get(b"RssAnon:", 0), work_s, info().free if (info := _mallinfo()) else 0)


class _Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


@functools.cache
def _mallinfo() -> Callable[[], Any] | None:
    if (function := getattr(ctypes.CDLL(None), "mallinfo2", None)) is not None:
        function.restype = _Mallinfo
    return function
