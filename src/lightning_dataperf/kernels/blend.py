"""`Image.blend`, which every enhancer ends with: brightness, contrast, saturation and sharpness."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import packed, unpacked
from lightning_dataperf.kernels.vectors import LANES, cast, load, store

_MAX_ALPHA = 1e6  # The result must fit in 32 bits before it is clipped.


def run(im1: Any, im2: Any, alpha: Any) -> Any:
    if not (isinstance(alpha, (int, float)) and abs(alpha) < _MAX_ALPHA and im1.size == im2.size):
        return None
    if (first := pictures.core_of(im1)) is None or (second := pictures.core_of(im2)) is None:
        return None
    result = pictures.blank(first.size)
    _blend(pictures.pixels(first).ravel(), pictures.pixels(second).ravel(), float(alpha), result.ravel())
    return im1._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    for alpha in (0, 0.1, 0.5, 0.7312, 1, 1.2, 1.9, -0.3):
        yield pictures.example(75, 61), pictures.example(75, 61, seed=1), alpha


@jit.entry("void(int32[::1], int32[::1], float32, int32[::1])")
def _blend(first: Any, second: Any, alpha: float, target: Any) -> None:
    for x in range(0, len(target), LANES):
        x = min(x, len(target) - LANES)
        start = cast(unpacked(load(first, (x,), LANES)), np.float32)
        end = cast(unpacked(load(second, (x,), LANES)), np.float32)
        store(target, (x,), packed(cast(start + (end - start) * alpha, np.int32)))
