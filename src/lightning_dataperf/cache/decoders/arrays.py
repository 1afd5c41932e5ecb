"""Caching a decoder that takes the encoded bytes and returns an array, as OpenCV's and torchvision's do."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.cache.decoders import calls
from lightning_dataperf.cache.storage.entry import Body, Entry


class ArrayType(NamedTuple):
    """How a library's result becomes a NumPy array, and back. `to_array` gives `None` for one that we cannot store."""

    to_array: Callable[[Any], np.ndarray | None]
    from_array: Callable[[np.ndarray], Any]


def decode(kind: Hashable, key_of: Callable[[], bytes], decoder: Callable[[], Any], result_type: ArrayType) -> Any:
    """The cached result if there is one, and else that of `decoder`, whose exceptions pass through."""
    return calls.serve(
        kind,
        lambda notes: key_of(),
        decoder,
        lambda result, body: _flatten(result_type.to_array(result), body),
        lambda found: result_type.from_array(_rebuild(found)),
    )


def _flatten(array: np.ndarray | None, body: Body) -> dict[str, Any] | None:
    """Stored as it lies in memory, so that it comes back with its strides. `None` if it has gaps."""
    if array is None:
        return None
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    if not (array.size and in_memory_order.flags.c_contiguous and array.dtype.kind in "buif"):
        return None
    body.add_bytes(in_memory_order.reshape(-1).view(np.uint8))
    return {"array": [array.dtype.str, array.shape, array.strides]}


def _rebuild(found: Entry) -> np.ndarray:
    name, shape, strides = found.outline["array"]
    if (dtype := np.dtype(name)).kind not in "buif":
        raise ValueError("an entry holds no numbers")
    return np.ndarray(shape, dtype, found.body, strides=strides)
