"""`Image.convert` from RGB to L and back, as the contrast and saturation enhancers do."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR, channels
from lightning_dataperf.kernels.vectors import LANES, cast, load, store


def run(image: Any, /, mode: Any = None, *others: Any, **named: Any) -> Any:
    if (image.mode, mode) not in (("RGB", "L"), ("L", "RGB")) or others or named:
        return None
    if (core := pictures.core_of(image, image.mode)) is None or "transparency" in image.info:
        return None
    result = pictures.blank(core.size, np.uint8 if mode == "L" else np.int32)
    (_to_grey if mode == "L" else _to_rgb)(pictures.pixels(core).ravel(), result.ravel())
    return image._new(pictures.as_core(result, mode))


def examples() -> Iterator[tuple[Any, ...]]:
    yield pictures.example(175, 161), "L"
    yield pictures.example(75, 61, "L"), "RGB"


@jit.entry("void(int32[::1], uint8[::1])")
def _to_grey(source: Any, target: Any) -> None:
    for x in range(0, len(target), LANES):
        x = min(x, len(target) - LANES)
        r, g, b = channels(load(source, (x,), LANES))
        store(target, (x,), cast(r * 19595 + g * 38470 + b * 7471 + (1 << 15) >> 16, np.uint8))


@jit.entry("void(uint8[::1], int32[::1])")
def _to_rgb(source: Any, target: Any) -> None:
    for x in range(0, len(target), LANES):
        x = min(x, len(target) - LANES)
        store(target, (x,), cast(load(source, (x,), LANES), np.int32) * 0x010101 | ~COLOUR)
