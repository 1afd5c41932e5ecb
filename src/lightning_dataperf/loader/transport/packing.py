"""A batch as a short pickle of its structure, plus blocks of memory for its tensors and arrays.

Pickle walks the structure, so any structure works. Tensors that overlap go in one block, and still share memory after.
"""

import io
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_dataperf.compat.torch import reduce_subclass
from lightning_dataperf.loader.transport.arena import LARGE_BYTES, Slot, SlotWriter, address_of
from lightning_dataperf.loader.transport.collate import SMALL_BYTES

_MAX_INLINE_BYTES = 64 << 10  # Well inside a socket's buffer, so a worker need not wait for the main process.
_SPARSE = 4  # A view that spans this many times its own size is copied out of its base first.
_PLACEHOLDER = pickle.PickleBuffer(bytearray())

_Leaf = torch.Tensor | np.ndarray


class Packed(NamedTuple):
    """The pickle has a placeholder for each view. `unpack` makes the views from the blocks and fills them in."""

    pickled: bytes
    blocks: list[Slot | bytes]
    """Each is a part of the slot, or its bytes."""
    views: list[tuple[Any, ...]]
    """Each is a block's number, an offset in it, a dtype, a shape and strides."""

    @property
    def uses_slot(self) -> bool:
        return any(isinstance(block, Slot) for block in self.blocks)


class _Span(NamedTuple):
    """The addresses that one leaf covers. Only spans with the same owner can share a block."""

    owner: int
    low: int
    high: int
    number: int
    first: int
    leaf: _Leaf


def pack(
    value: Any,
    writer: SlotWriter | None = None,
    had_workers: bool = False,
    refuses: Callable[[Any], bool] | None = None,
) -> Packed:
    """With `had_workers`, memory is shared as after a stock worker: only among tensors of one storage.

    It raises if `refuses` is true of any object in `value`.
    """
    file = io.BytesIO()
    pickler = _BatchPickler(file, refuses)
    pickler.dump(value)
    blocks: list[Slot | bytes] = []
    views: list[tuple[Any, ...]] = [()] * len(pickler.leaves)
    inline_bytes = 0
    for group in _groups([_span(number, leaf, had_workers) for number, leaf in enumerate(pickler.leaves)]):
        low = group[0].low
        size = max(span.high for span in group) - low
        for span in group:
            leaf = span.leaf
            strides = leaf.strides if isinstance(leaf, np.ndarray) else leaf.stride()
            views[span.number] = (len(blocks), span.first - low, leaf.dtype, tuple(leaf.shape), strides)
        small = size < SMALL_BYTES and inline_bytes + size <= _MAX_INLINE_BYTES
        offset = None if writer is None else writer.offset_of(low)
        if offset is None and writer is not None and not small and (target := writer.allocate(size)) is not None:
            np.concatenate(_pieces(group), out=target)
            offset = writer.offset_of(address_of(target))
        inline_bytes += size if offset is None else 0
        blocks.append(b"".join([piece.data for piece in _pieces(group)]) if offset is None else Slot(offset, size))
    return Packed(file.getvalue(), blocks, views)


def unpack(packed: Packed, room: np.ndarray | None = None, copy: bool = False) -> Any:
    """What this returns refers to `room`, unless we `copy`. The bytes come from our own worker, never from a file."""
    users = [0] * len(packed.blocks)
    for view in packed.views:
        users[view[0]] += 1
    leaves: list[_Leaf] = []
    opened: dict[int, Any] = {}
    for number, offset, dtype, shape, strides in packed.views:
        block = packed.blocks[number]
        if number not in opened:
            if isinstance(block, Slot):
                assert room is not None
                opened[number] = room[block.offset : block.offset + block.size]
            else:
                opened[number] = bytearray(block)
        borrowed = copy or not isinstance(block, Slot)
        if isinstance(dtype, np.dtype) or users[number] > 1:
            if copy and isinstance(opened[number], np.ndarray):
                opened[number] = bytearray(opened[number])
            borrowed = False
        leaves.append(_view(opened[number], offset, dtype, shape, strides, clone=borrowed))
    return pickle.loads(packed.pickled, buffers=leaves)


def _view(block: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], clone: bool) -> _Leaf:
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, block, offset, strides)
    flat = torch.frombuffer(block, dtype=dtype, offset=offset, count=(len(block) - offset) // dtype.itemsize)
    # torch's own memory can be resized. The stock loader's tensors are no views, and autograd tells the difference.
    return (flat.clone() if clone else flat).as_strided(shape, strides).detach()


class _BatchPickler(pickle.Pickler):
    """Collects the tensors and arrays in `leaves`, in place of pickling them."""

    def __init__(self, file: io.BytesIO, refuses: Callable[[Any], bool] | None) -> None:
        super().__init__(file, protocol=5, buffer_callback=lambda buffer: buffer is not _PLACEHOLDER)
        self.leaves: list[_Leaf] = []
        self._refuses = refuses

    def reducer_override(self, value: Any) -> Any:
        if self._refuses is not None and self._refuses(value):
            raise pickle.PicklingError(f"the batch holds a {type(value).__name__} that must not be copied")
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                raise pickle.PicklingError(f"the batch holds a tensor on {value.device}")
            if value.requires_grad:
                raise pickle.PicklingError("the batch holds a tensor that needs gradients")
            if value.layout != torch.strided or value.is_nested or value.is_quantized or not value.numel():
                return NotImplemented
            if type(value) is not torch.Tensor or vars(value):
                return reduce_subclass(value) or NotImplemented
            self.leaves.append(value.resolve_conj().resolve_neg())
        elif type(value) in (np.ndarray, np.memmap) and value.nbytes and not value.dtype.hasobject:
            self.leaves.append(value)
        else:
            return NotImplemented
        return _filled_in, (_PLACEHOLDER,)


def _filled_in(leaf: _Leaf) -> _Leaf:
    return leaf


def _span(number: int, leaf: _Leaf, had_workers: bool) -> _Span:
    if isinstance(leaf, np.ndarray):
        if had_workers and not leaf.flags.forc:
            leaf = leaf.copy()
        first, owner = address_of(leaf), -1 - number if had_workers else 0
    else:
        first, owner = leaf.data_ptr(), leaf.untyped_storage().data_ptr() if had_workers else 0
        if leaf.is_contiguous():
            return _Span(owner, first, first + leaf.nbytes, number, first, leaf)
    reaches = [(size - 1) * stride for size, stride in zip(leaf.shape, _byte_strides(leaf), strict=True)]
    low = first + sum(reach for reach in reaches if reach < 0)
    high = first + sum(reach for reach in reaches if reach > 0) + leaf.itemsize
    return _Span(owner, low, high, number, first, leaf)


def _groups(spans: list[_Span]) -> list[list[_Span]]:
    """The spans that go in each block, in order of address."""
    overlapping: list[list[_Span]] = []
    end = 0
    for span in sorted(spans):
        if not overlapping or span.owner != overlapping[-1][0].owner or span.low >= end:
            overlapping.append([])
            end = 0
        overlapping[-1].append(span)
        end = max(end, span.high)
    return [part for group in overlapping for part in _without_gaps(group)]


def _without_gaps(group: list[_Span]) -> list[list[_Span]]:
    """Small windows on a large tensor travel as copies of the windows, provided that they have no element in common."""
    size = max(span.high for span in group) - group[0].low
    if size <= _SPARSE * sum(span.leaf.nbytes for span in group) or (len(group) > 1 and size < LARGE_BYTES):
        return [group]
    if any(np.shares_memory(one, other) for one, other in itertools.combinations(map(_as_array, group), 2)):
        raise pickle.PicklingError("the batch holds overlapping views of a much larger tensor")
    copies = [span.leaf.copy() if isinstance(span.leaf, np.ndarray) else span.leaf.clone() for span in group]
    return [[_span(span.number, copy, False)] for span, copy in zip(group, copies, strict=True)]


def _byte_strides(leaf: _Leaf) -> tuple[int, ...]:
    return leaf.strides if isinstance(leaf, np.ndarray) else tuple(step * leaf.itemsize for step in leaf.stride())


def _as_array(span: _Span) -> np.ndarray:
    memory, leaf = _bytes_of(span), span.leaf
    return np.ndarray(tuple(leaf.shape), f"V{leaf.itemsize}", memory, span.first - span.low, _byte_strides(leaf))


def _pieces(group: list[_Span]) -> list[np.ndarray]:
    """The group's bytes in order, each once."""
    pieces, end = [], group[0].low
    for span in group:
        if span.high > end:
            pieces.append(_bytes_of(span)[end - span.low :])
            end = span.high
    return pieces


def _bytes_of(span: _Span) -> np.ndarray:
    """A view from the leaf's lowest byte to its highest."""
    leaf, size = span.leaf, span.high - span.low
    if isinstance(leaf, torch.Tensor):  # `numpy()` would leave the user's tensor with a storage that cannot grow.
        return np.from_dlpack(leaf.as_strided((size // leaf.itemsize,), (1,)).view(torch.uint8))
    lowest = np.asarray(leaf)[(*(slice(-1, None) if step < 0 else slice(1) for step in leaf.strides), None)]
    return np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (size,), (1,))
