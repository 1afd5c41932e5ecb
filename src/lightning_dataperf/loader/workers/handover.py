"""Getting the dataset to a worker that does not fork, through a nameless file.

As a plain argument, a large dataset would hold up the main process until the child had imported torch.
"""

import mmap
import multiprocessing.context
import multiprocessing.reduction
import os
import pickle
import sys
import weakref
from typing import Any

import torch.multiprocessing

from lightning_dataperf.util import memory_files


class Inherited:
    """As a process's argument, it arrives as an object whose `detach()` gives that process's copy of the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (multiprocessing.reduction.DupFd(self.descriptor),)


class PickledFile(Inherited):
    """`value` is pickled as the first process starts, since only then may its locks and descriptors be."""

    def __init__(self, value: Any) -> None:
        super().__init__(memory_files.create("dataperf-dataset"))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._value = value
        self.reusable = False
        """It holds nothing that was meant for one process alone, such as a shared tensor's descriptor."""

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.reusable:
            passed: Any = getattr(multiprocessing.context.get_spawning_popen(), "_fds", None)
            before = passed and len(passed)
            with open(self.descriptor, "wb", closefd=False) as file:
                multiprocessing.reduction.dump(self._value, file)
            by_descriptor = (
                sys.platform == "linux" and torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
            )
            self.reusable = by_descriptor and passed is not None and len(passed) == (before or 0)
        return super().__reduce__()


def load(inherited: Any) -> Any:
    """In the child. The pickle comes from its own parent."""
    with open(inherited.detach(), "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pickled:
        return pickle.loads(pickled)


def _same(value: Any) -> Any:
    return value
