"""torchvision's `to_tensor`, in one pass."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_dataperf.kernels import jit, pictures, tensors
from lightning_dataperf.kernels.pictures import channels
from lightning_dataperf.kernels.tensors import over_255
from lightning_dataperf.kernels.vectors import LANES, load, store


def run(pic: Any) -> Any:
    if (core := pictures.core_of(pic)) is None:
        return None
    width, height = core.size
    result = torch.empty(3, height, width, dtype=torch.float32, device="cpu")
    _to_planes(pictures.pixels(core).ravel(), tensors.values(result))
    return result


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
