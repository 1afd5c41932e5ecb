"""Every call that needs a CUDA device is in this file, so that the logic above it runs on a CPU in tests."""

import time
from collections.abc import Callable, MutableMapping
from dataclasses import is_dataclass
from typing import Any, Protocol

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_dataperf.util.batch import map_tensors

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class Event(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Block until it has."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from here to a later event; both must have been passed."""


class Cuda:
    """One CUDA device. Tests put a simulated one in its place."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._copy_stream: torch.cuda.Stream | None = None

    def mark(self) -> Event:
        """An event behind all the work queued so far. Does not block."""
        event: torch.cuda.Event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def pin(self, value: Any) -> Any:
        """A tensor, or an object with a `pin_memory` method of its own."""
        with torch.cuda.device(self.device):  # A helper thread would otherwise make a context on device 0.
            return value.pin_memory()

    def pin_as_stock(self, batch: Any) -> Any:
        """What `pin_memory=True` does. Some releases of torch also turn tuples into lists."""
        with torch.cuda.device(self.device):
            return pin_memory(batch)

    def copy_aside(self, move: Callable[[], Any]) -> tuple[Any, Event]:
        """Run `move` on a second stream, so that its copies overlap the step. `claim` the result before use."""
        if self._copy_stream is None:
            self._copy_stream = torch.cuda.Stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(self._copy_stream):
            return move(), self.mark()

    def claim(self, batch: Any, copied: Any) -> None:
        """Make the step's stream wait for the copy, and keep the batch's memory until that stream is done with it."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(copied)
        for part in recordable_parts(batch) or ():
            if not isinstance(part, torch.Tensor) or part.is_cuda:
                part.record_stream(stream)

    def generator(self) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self.device.index]

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)


def recordable_parts(batch: Any) -> list[Any] | None:
    """All that needs `record_stream` once the batch is on a device: dense tensors, and objects with that method.

    `None` if some object moves itself there, and we cannot tell where it keeps its tensors.
    """
    found: list[Any] = []

    def note(value: Any) -> Any:
        found.extend(_dense_parts(value) if isinstance(value, torch.Tensor) else [value])
        return value

    map_tensors(batch, note, whole=lambda value: hasattr(type(value), "record_stream") or _is_opaque(value))
    return found if all(hasattr(type(part), "record_stream") for part in found) else None


def _is_opaque(value: Any) -> bool:
    return hasattr(type(value), "to") and not (isinstance(value, (MutableMapping, tuple)) or is_dataclass(value))


def _dense_parts(tensor: Any) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # A jagged tensor, or another that wraps plain ones.
        return [part for name in tensor.__tensor_flatten__()[0] for part in _dense_parts(getattr(tensor, name))]
    methods = ("values",) if tensor.is_nested else _SPARSE_PARTS.get(tensor.layout)
    return [getattr(tensor, name)() for name in methods] if methods else [tensor]


def cuda(device: torch.device | None = None) -> Cuda | None:
    """The `Cuda` for `device`, or `None` if that is no CUDA device. With no argument: the current one, if any."""
    if device is None:
        return Cuda(torch.device("cuda")) if torch.cuda.is_available() else None
    return Cuda(device) if device.type == "cuda" else None


def in_use() -> Cuda | None:
    """Where a loop with no Trainer runs. It may never have called `set_device`, so we look for its tensors."""
    if not torch.cuda.is_initialized():
        return None
    numbers = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    return Cuda(torch.device("cuda", next(filter(torch.cuda.memory_reserved, numbers), numbers[0])))


def settled_time(cuda: Cuda | None) -> float:
    """The clock, once the device has done all that was queued."""
    if cuda is not None:
        cuda.mark().synchronize()
    return time.perf_counter()
