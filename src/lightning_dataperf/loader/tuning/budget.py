"""How many workers and batches this rank can afford."""

import time

from lightning_dataperf.loader.transport.arena import LARGE_BYTES
from lightning_dataperf.loader.tuning.model import Limits
from lightning_dataperf.process import host

_DESCRIPTORS_PER_WORKER = 3
_SPARE_DESCRIPTORS = 32
_MIN_WORKER_BYTES = 64 << 20
_BYTES_PER_MEMBER = 100  # A Python object that a forked worker copies when it reads it.
_MEASURE_SHARE = 0.002


class Budget:
    """Measures the free memory and descriptors, and turns them into limits."""

    def __init__(self, machine: host.Host, users_workers: int = 0) -> None:
        self._host, self._users_workers = machine, users_workers
        self.cores = machine.cores()
        self.shared_bytes = max(machine.free_memory_bytes() // 4, 0)
        """For batches in flight."""
        self._worker_bytes = 0
        self._measure_due = 0.0

    def limits(self, low: int, high: int | None, pids: list[int], batch_bytes: int, dataset_members: int) -> Limits:
        self.cores = self._host.cores()  # Other ranks may have told their bindings since.
        if pids and time.monotonic() >= self._measure_due:
            began = time.monotonic()
            self._worker_bytes = host.private_memory_bytes(pids[0])
            self._measure_due = time.monotonic() + (time.monotonic() - began) / _MEASURE_SHARE
        worker_bytes = max(self._worker_bytes, _MIN_WORKER_BYTES, dataset_members * _BYTES_PER_MEMBER)
        # Running workers may yet grow to that size, so their growth is set aside first.
        free_bytes = self._host.free_memory_bytes()
        growth_bytes = len(pids) * (worker_bytes - self._worker_bytes)
        spare_bytes = max(free_bytes - growth_bytes, 0) if free_bytes >= 0 else free_bytes
        spare_descriptors = max(self._host.free_descriptors() - _SPARE_DESCRIPTORS, 0)
        max_batches = max(self.shared_bytes // max(batch_bytes, 1) - 2, 1)
        caps = {
            "max_workers": max(32, int(4 * self.cores)) if high is None else high,
            "free memory": len(pids) + spare_bytes // (worker_bytes * 3 // 2 + 2 * batch_bytes),
            "the limit on open files": len(pids) + spare_descriptors // (2 * _DESCRIPTORS_PER_WORKER),
            "memory for batches": max_batches,
        }
        if not self._worker_bytes:  # All the node's ranks start theirs at once, before any knows what one takes.
            affordable = max(spare_bytes, 0) // max(host.resident_bytes() * 3 // 2, 1)
            caps["free memory, until a worker's size is known"] = max(affordable, self._users_workers, len(pids), 2)
        bound_by = min(caps, key=caps.__getitem__)
        return Limits(self.cores, low, max(caps[bound_by], 0), max_batches, bound_by, batch_bytes < LARGE_BYTES)
