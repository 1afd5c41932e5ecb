"""torchvision's `to_dtype`, from bytes to singles between 0 and 1, in one pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_dataperf.kernels import jit, tensors
from lightning_dataperf.kernels.vectors import LANES, cast, load, store


def run(image: Any, dtype: Any = torch.float32, scale: Any = False) -> Any:
    if dtype is not torch.float32 or scale is not True or not tensors.is_picture(image, torch.uint8):
        return None
    result = torch.empty_like(image, dtype=dtype)
    _scale(tensors.values(image), tensors.values(result))
    return result


def examples() -> Iterator[tuple[Any, ...]]:
    for interleaved in (False, True):
        yield tensors.example(torch.uint8, interleaved), torch.float32, True


@jit.entry("void(uint8[::1], float32[::1])")
def _scale(source: Any, target: Any) -> None:
    for x in range(0, len(source), LANES):
        x = min(x, len(source) - LANES)
        store(target, (x,), cast(cast(load(source, (x,), LANES), np.int32), np.float32) * (1 / 255))
