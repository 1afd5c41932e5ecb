"""torchvision's `to_tensor` and `pil_to_tensor`, each in one pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_dataperf.kernels import jit, pictures, tensors
from lightning_dataperf.kernels.pictures import channels
from lightning_dataperf.kernels.tensors import over_255
from lightning_dataperf.kernels.vectors import LANES, load, shuffle, store, view

_without_fourth = shuffle([lane for lane in range(4 * LANES) if lane % 4 < 3])


def to_tensor(pic: Any) -> Any:
    if (core := pictures.core_of(pic)) is None:
        return None
    width, height = core.size
    result = torch.empty(3, height, width, dtype=torch.float32, device="cpu")
    _to_planes(pictures.pixels(core).ravel(), tensors.values(result))
    return result


def pil_to_tensor(pic: Any) -> Any:
    """Its channels stay interleaved in memory."""
    if (core := pictures.core_of(pic)) is None:
        return None
    result = np.empty((*core.size[::-1], 3), np.uint8)
    _to_bytes(pictures.pixels(core).ravel(), result.ravel())
    return torch.from_numpy(result.transpose(2, 0, 1))


def examples() -> Iterator[tuple[Any, ...]]:
    yield (pictures.example(75, 61),)


@jit.entry("void(int32[::1], float32[::1])")
def _to_planes(source: Any, target: Any) -> None:
    for x in range(0, len(source), LANES):
        x = min(x, len(source) - LANES)
        r, g, b = channels(load(source, (x,), LANES))
        store(target, (x,), over_255(r))
        store(target, (len(source) + x,), over_255(g))
        store(target, (2 * len(source) + x,), over_255(b))


@jit.entry("void(int32[::1], uint8[::1])")
def _to_bytes(source: Any, target: Any) -> None:
    for x in range(0, len(source), LANES):
        x = min(x, len(source) - LANES)
        store(target, (3 * x,), _without_fourth(view(load(source, (x,), LANES), np.uint8)))
