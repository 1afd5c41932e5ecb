"""A stand-in for `compat.cuda.Cuda` that is as unforgiving as a real device, on a scripted clock.

- It runs behind the host. An event is never done when it is recorded, and a copy holds garbage until it is claimed.
- It keeps no tensor alive, so `alive` counts what the code under test holds.
- Using or freeing its events or memory in a forked child, which crashes real CUDA, is written down as a fault.
"""

import collections
import os
import threading
import weakref

import torch
from torch.utils.data._utils.pin_memory import pin_memory

QUEUE_DEPTH = 4
"""A launch blocks the host while this many are unfinished."""


class SimulatedCuda:
    device = torch.device("cpu")

    def __init__(self, clock, fault_log):
        self._generator = torch.Generator()
        self.kernels = []
        """When each began and ended."""
        self.clock, self.syncs, self.pins, self.claims = clock, 0, 0, 0
        self.synced_until_s = -1.0
        self._pid, self._fault_log = os.getpid(), fault_log
        self._launches = collections.deque([0.0] * QUEUE_DEPTH, QUEUE_DEPTH)
        self._blocks, self._copy_stream = {}, threading.local()

    def generator(self):
        self.touch("its generator was used")
        return self._generator

    def install(self, monkeypatch):
        """A batch's own `pin_memory` and `to` methods call the tensors' ones, which must reach this device."""

        def to(tensor, *args, stock=torch.Tensor.to, **kwargs):
            copies = getattr(self._copy_stream, "copies", None)
            return stock(tensor, *args, **kwargs) if copies is None else self._begin_copy(tensor, copies)

        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: self._pinned_copy(tensor))
        monkeypatch.setattr(torch.Tensor, "to", to)

    def faults(self):
        return self._fault_log.read_text().splitlines() if self._fault_log.exists() else []

    def alive(self):
        """The blocks of pinned and device memory that have not been freed."""
        return len(self._blocks)

    def memory_of(self, tensor):
        return self._blocks.get(tensor.untyped_storage().data_ptr(), "pageable")

    def launch(self, seconds):
        self.touch("a kernel was launched")
        self.clock.now = max(self.clock.now, self._launches[0])
        self._launches.append(max(self._launches[-1], self.clock.now) + seconds)
        self.kernels.append((self._launches[-1] - seconds, self._launches[-1]))

    def touch(self, what):
        if os.getpid() != self._pid:
            with open(self._fault_log, "a") as log:
                print(f"{what} in a forked child", file=log)

    def mark(self):
        self.touch("an event was recorded")
        return SimulatedEvent(self, max(self._launches[-1], self.clock.now))

    def pin(self, value):
        return value.pin_memory()

    def pin_as_stock(self, batch):
        return pin_memory(batch)

    def copy_aside(self, move):
        copies = self._copy_stream.copies = []
        try:
            moved, event = move(), self.mark()
        finally:
            self._copy_stream.copies = None
        event.copies = copies
        return moved, event

    def claim(self, batch, copied):
        self.touch("a copy was claimed")
        self.claims += 1
        for target, data in copied.copies:
            if (tensor := target()) is not None:
                tensor.copy_(data)

    def peak_memory_bytes(self):
        self.touch("memory was queried")
        return 7 << 20

    def _pinned_copy(self, tensor):
        if self.memory_of(tensor) == "pinned":
            return tensor
        self.pins += 1
        return self._allocate(tensor, "pinned")

    def _begin_copy(self, tensor, copies):
        target = self._allocate(tensor, "device")
        target.untyped_storage().fill_(0xFF)
        copies.append((weakref.ref(target), tensor.clone()))
        return target

    def _allocate(self, tensor, memory):
        self.touch(f"{memory} memory was allocated")
        block = tensor.clone()
        if address := (storage := block.untyped_storage()).data_ptr():
            self._blocks[address] = memory
            weakref.finalize(storage, self._free, address).atexit = False
        return block

    def _free(self, address):
        self.touch(f"{self._blocks.pop(address)} memory was freed")


def all_reduce(devices):
    """The latest kernel of each ends when the last of them does."""
    end = max(each._launches[-1] for each in devices)
    for each in devices:
        each._launches[-1] = end


class SimulatedEvent:
    def __init__(self, cuda, time_s):
        self.cuda, self.time_s, self.copies = cuda, time_s, []

    def __del__(self):
        self.cuda.touch("an event was freed")

    def query(self):
        self.cuda.touch("an event was queried")
        return self.cuda.clock.now > self.time_s or self.cuda.synced_until_s >= self.time_s

    def synchronize(self):
        self.cuda.touch("an event was waited for")
        self.cuda.syncs += 1
        self.cuda.clock.now = max(self.cuda.clock.now, self.time_s)
        self.cuda.synced_until_s = max(self.cuda.synced_until_s, self.time_s)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end.time_s - self.time_s) * 1e3


class SimulatedGpu:
    """In place of `benchmarks.gpu_parts.Gpu`. Each block of memory counts as a MiB."""

    accelerator = "cpu"

    def __init__(self, cuda):
        self.cuda, self.work, self.sleep = cuda, cuda.launch, cuda.clock.sleep

    def traced(self, run):
        self.cuda.kernels.clear()
        run()
        return self.cuda.kernels

    def memory_bytes(self):
        return self.cuda.alive() << 20
