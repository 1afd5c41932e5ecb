"""Caching a decoder that takes the encoded bytes and returns an array, as OpenCV's and torchvision's do."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from lightning_dataperf.cache.decoders import active, warned
from lightning_dataperf.cache.storage.entry import Body, Entry


class ArrayType(NamedTuple):
    """How a library's result becomes a NumPy array, and back. `to_array` gives `None` for one that we cannot store."""

    to_array: Callable[[Any], np.ndarray | None]
    from_array: Callable[[np.ndarray], Any]


def decode(kind: Hashable, key_of: Callable[[], bytes], decoder: Callable[[], Any], result_type: ArrayType) -> Any:
    """The cached result if there is one, and else that of `decoder`, whose exceptions pass through."""
    client = active.client()
    if client is None or (lookup := client.lookup(kind)) is None:
        return decoder()
    if (key := lookup.key(key_of)) is None:
        return decoder()
    if (found := client.get(key)) is not None:
        try:
            result, cost_s = result_type.from_array(_rebuild(found)), found.outline["cost_s"]
        except Exception as error:
            client.fail(error)
        else:
            lookup.settle_hit(cost_s)
            return result
    client.count(misses=1)
    writes, decode_began = warned.writes_by_this_thread(), lookup.clock()
    result = decoder()
    cost_s, array = lookup.clock() - decode_began, result_type.to_array(result)
    flattened = _flatten(array) if array is not None and client.may_store() else None
    # A decoder that has printed a warning must print it again, and bytes that changed may have given either picture.
    storable = flattened is not None and warned.writes_by_this_thread() == writes and lookup.key(key_of) == key
    lookup.settle_miss(cost_s)
    if storable and flattened is not None:
        lookup.store(key, {"cost_s": cost_s, "array": flattened[0]}, flattened[1])
    return result


def _flatten(array: np.ndarray) -> tuple[list[Any], Body] | None:
    """Stored as it lies in memory, so that it comes back with its strides. `None` if it has gaps."""
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    if not (array.size and in_memory_order.flags.c_contiguous and array.dtype.kind in "buif"):
        return None
    body = Body()
    body.add_bytes(in_memory_order.reshape(-1).view(np.uint8))
    return [array.dtype.str, array.shape, array.strides], body


def _rebuild(found: Entry) -> np.ndarray:
    name, shape, strides = found.outline["array"]
    if (dtype := np.dtype(name)).kind not in "buif":
        raise ValueError("an entry holds no numbers")
    return np.ndarray(shape, dtype, found.body, strides=strides)
