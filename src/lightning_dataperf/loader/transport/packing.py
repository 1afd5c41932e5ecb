"""A batch as a short pickle plus places in a slot. Pickle walks the structure, so any structure works."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.loader.transport.arena import SlotWriter
from lightning_dataperf.loader.transport.collate import SMALL_BYTES

_MAX_INLINE_BYTES = 64 << 10  # Well inside a socket's buffer, so a worker need not wait for the main process.


class Packed(NamedTuple):
    pickled: bytes
    places: list[tuple[int, int]]


def pack(value: Any, writer: SlotWriter | None = None) -> Packed:
    places: list[tuple[int, int]] = []
    inline_bytes = 0

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        nonlocal inline_bytes
        data = np.frombuffer(buffer.raw(), np.uint8)
        if writer is None or not len(data):
            return True
        offset = writer.offset_of(data)
        if offset is None:
            if len(data) < SMALL_BYTES and inline_bytes + len(data) <= _MAX_INLINE_BYTES:
                inline_bytes += len(data)
                return True
            if (room := writer.allocate(len(data))) is None:
                return True
            room[:] = data
            offset = writer.offset_of(room)
        assert offset is not None
        places.append((offset, len(data)))
        return False

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=stays_inline).dump(value)
    return Packed(file.getvalue(), places)


def unpack(packed: Packed, room: np.ndarray | None = None, copy: bool = False) -> Any:
    """What this returns refers to `room`, unless we `copy`. The bytes come from our own worker, never from a file."""
    views = [] if room is None else [room[offset : offset + size] for offset, size in packed.places]
    if copy:
        views = [torch.from_numpy(view).clone().numpy() for view in views]
    return pickle.loads(packed.pickled, buffers=views)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap):  # Would be pickled as a copy, in line.
            return np.asarray, (np.array(value),)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if not value.is_cpu:
            raise pickle.PicklingError(f"the batch holds a tensor on {value.device}")
        if value.requires_grad and not value.is_leaf:
            raise pickle.PicklingError("the batch holds a tensor that is part of an autograd graph")
        special = value.layout != torch.strided or value.is_nested or value.is_quantized or value.requires_grad
        if special or type(value) is not torch.Tensor or vars(value) or not value.numel():
            return NotImplemented
        tensor = value.resolve_conj().resolve_neg()
        if _span(tensor) > 4 * tensor.numel():  # A small window on a large tensor.
            tensor = tensor.clone()
        flat = tensor.as_strided((_span(tensor),), (1,)).view(torch.uint8)
        return _tensor, (pickle.PickleBuffer(flat.numpy().data), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _span(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    flat = torch.frombuffer(data, dtype=dtype)
    if isinstance(data, bytearray):  # Came in line. torch's own memory is aligned, and can be resized.
        flat = flat.clone()
    return flat.as_strided(shape, strides)
