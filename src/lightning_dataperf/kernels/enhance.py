"""torchvision's brightness, contrast and saturation for Pillow's pictures: each blends with a gray, in one pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR, channels, packed, unpacked
from lightning_dataperf.kernels.vectors import LANES, cast, load, store

_BLACK, _MEAN_GRAY, _OWN_GRAY = range(3)
_MAX_FACTOR = 1e6  # A result must fit in 32 bits before it is clipped.
_ROUNDING = 0.5 if pictures.PILLOW >= (13, 1) else 0.0  # Earlier releases round a blend down.


def brightness(img: Any, brightness_factor: Any) -> Any:
    return _enhanced(img, brightness_factor, _BLACK)


def contrast(img: Any, contrast_factor: Any) -> Any:
    return _enhanced(img, contrast_factor, _MEAN_GRAY)


def saturation(img: Any, saturation_factor: Any) -> Any:
    return _enhanced(img, saturation_factor, _OWN_GRAY)


def examples() -> Iterator[tuple[Any, ...]]:
    for seed, factor in enumerate((0, 0.1, 0.7312, 1, 1.2, 1.9)):
        yield pictures.example(75, 61, seed), factor


def _enhanced(image: Any, factor: Any, base: int) -> Any:
    if not (isinstance(factor, (int, float)) and abs(factor) < _MAX_FACTOR):
        return None
    if (core := pictures.core_of(image)) is None or "transparency" in image.info:
        return None
    result = pictures.blank(core.size)
    _enhance(pictures.pixels(core).ravel(), base, float(factor), _ROUNDING, result.ravel())
    return (image if base == _OWN_GRAY else Image.Image())._new(pictures.as_core(result))


@jit.helper
def _gray(pixels: Any) -> Any:
    red, green, blue = channels(pixels)
    return red * 19595 + green * 38470 + blue * 7471 + (1 << 15) >> 16


@jit.helper
def _mean_gray(source: Any) -> int:
    whole, sums = len(source) // LANES * LANES, np.zeros(LANES, np.int32)
    lanes = load(sums, (0,), LANES)
    for x in range(0, whole, LANES):
        lanes += _gray(load(source, (x,), LANES))
    store(sums, (0,), lanes)
    total = 0
    for lane in range(LANES):
        total += sums[lane] + (_gray(source[whole + lane]) if whole + lane < len(source) else 0)
    return int(total / len(source) + 0.5)


@jit.entry("void(int32[::1], intp, float32, float32, int32[::1])")
def _enhance(source: Any, base: int, factor: float, rounding: float, target: Any) -> None:
    flat = _mean_gray(source) * 0x010101 | ~COLOUR if base == _MEAN_GRAY else 0
    for x in range(0, len(target), LANES):
        x = min(x, len(target) - LANES)
        pixels = load(source, (x,), LANES)
        gray = _gray(pixels) * 0x010101 | ~COLOUR if base == _OWN_GRAY else pixels & 0 | flat
        start, end = cast(unpacked(gray), np.float32), cast(unpacked(pixels), np.float32)
        store(target, (x,), packed(cast(start + (end - start) * factor + rounding, np.int32)))
