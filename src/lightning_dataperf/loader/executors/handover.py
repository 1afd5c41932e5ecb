"""Getting the dataset to a worker that does not fork, through a nameless file.

As a plain argument, a large dataset would hold up the main process until the child had imported torch.
"""

import io
import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import torch
from torch.multiprocessing import get_sharing_strategy

from lightning_dataperf.loader.transport.arena import ALIGNMENT
from lightning_dataperf.util import memory_files
from lightning_dataperf.util.batch import storage_bytes

_OFFSET = struct.Struct("<Q")
_loading: list[mmap.mmap] = []
"""The file that this process is unpickling."""


class Inherited:
    """As a process's argument, it arrives as an object whose `detach()` gives that process's copy of the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (multiprocessing.reduction.DupFd(self.descriptor),)


class PickledFile(Inherited):
    """`value` is pickled as the first process starts, since only then may its locks and descriptors be.

    torch would move each tensor into shared memory, where a child's writes reach the main process. Without
    `shares_tensors`, their bytes go into the file instead, and each child maps them copy-on-write.
    """

    def __init__(self, value: Any, shares_tensors: bool) -> None:
        super().__init__(-1)
        self._value, self._shares_tensors = value, shares_tensors
        self._kept: object = None
        """All that was pickled. A `torch.Generator`'s state is a passing tensor, whose descriptor must stay open."""
        self._passed: tuple[int, list[int]] | None = None
        """The descriptors that the pickle names, such as a shared tensor's, and how many were passed before them."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A later process is passed the same descriptors at the same places, so that the one pickle serves it too."""
        passed: list[int] = getattr(multiprocessing.context.get_spawning_popen(), "_fds", [])
        before = len(passed)
        # The other strategy counts a reference to each shared tensor for each pickle, and drops one for each process.
        if self._passed is None or get_sharing_strategy() != "file_descriptor" or self._passed[0] != before:
            self._write()
            self._passed = (before, passed[before:])
        else:
            passed += self._passed[1]
        return super().__reduce__()

    def _write(self) -> None:
        """The tensors' bytes, then the pickle, then where that begins."""
        self.descriptor = memory_files.create("dataperf-dataset")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        pickler: Any = multiprocessing.reduction.ForkingPickler(pickled := io.BytesIO())
        with open(self.descriptor, "wb", closefd=False) as file:
            if not self._shares_tensors:
                stock = pickler.dispatch_table[torch.UntypedStorage]
                pickler.dispatch_table[torch.UntypedStorage] = partial(_write_storage, file, stock)
            pickler.dump(self._value)
            self._kept = pickler.memo.copy()
            start = file.tell()
            file.writelines([pickled.getbuffer(), _OFFSET.pack(start)])


def load(inherited: Any) -> Any:
    """In the child. The pickle comes from its own parent."""
    with open(inherited.detach(), "rb") as file:
        _loading.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    try:
        view = memoryview(_loading[-1])
        return pickle.loads(view[_OFFSET.unpack(view[-_OFFSET.size :])[0] :])
    finally:
        _loading.pop()


def _write_storage(file: BinaryIO, stock: Callable[[Any], Any], storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        return stock(storage)
    start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
    file.write(storage_bytes(storage).data)
    return _mapped_storage, (start, storage.nbytes())


def _mapped_storage(start: int, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(_loading[-1], dtype=torch.uint8, count=size, offset=start).untyped_storage()


def _same(value: Any) -> Any:
    return value
