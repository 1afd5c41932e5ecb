"""Allocating a batch's frames: in reused host memory, or on a GPU."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from lightning_dataperf.compat.cuda import Cuda

_T = TypeVar("_T")
_MAX_SPARE = 4


class HostMemory:
    """Allocates batches on the host, and reuses freed ones: page faults cost a fifth as much as decoding."""

    gpu: int | None = None

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MAX_SPARE)

    def empty(self, shape: Sequence[int]) -> Any:
        try:
            block = self._spare.pop()
        except IndexError:
            block = np.empty(0, np.uint8)
        if block.size != math.prod(shape):
            block = np.empty(math.prod(shape), np.uint8)
        view = np.frombuffer(block.data, np.uint8)  # Later views keep this one alive, so it dies with the last of them.
        weakref.finalize(view, self._spare.append, block).atexit = False
        return view.reshape(shape)

    def view(self, frames: Any) -> Any:
        return frames if isinstance(frames, list) else np.asarray(frames)

    def copy(self, batch: Any) -> Any:
        """Copy a DALI tensor."""
        return np.array(batch)

    def run_synchronised(self, work: Callable[[], _T]) -> _T:
        return work()

    def to_tensor(self, frames: Any) -> torch.Tensor:
        return torch.from_numpy(frames)


class GpuMemory(HostMemory):
    """Allocates batches on a GPU. Copies use their own stream, so that they do not wait for the model's kernels."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda, self.gpu = cuda, cuda.device.index

    def empty(self, shape: Sequence[int]) -> Any:
        with torch.inference_mode(False):  # Other threads write to it.
            return self.run_synchronised(lambda: torch.empty(tuple(shape), dtype=torch.uint8, device=self._cuda.device))

    def view(self, frames: Any) -> Any:
        return from_dlpack(frames)

    def copy(self, batch: Any) -> Any:
        return self.run_synchronised(lambda: from_dlpack(batch).clone())

    def run_synchronised(self, work: Callable[[], _T]) -> _T:
        result: _T
        result, done = self._cuda.copy_aside(work)
        done.synchronize()
        return result

    def to_tensor(self, frames: Any) -> torch.Tensor:
        tensor: torch.Tensor = frames
        self._cuda.claim(tensor, self._cuda.copy_aside(lambda: None)[1])
        return tensor
