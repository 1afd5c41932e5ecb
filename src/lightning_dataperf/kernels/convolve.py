"""Pillow's 3×3 filters, such as the `SMOOTH` of the sharpness enhancer. The picture's border stays as it is."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ImageFilter

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR, packed, unpacked
from lightning_dataperf.kernels.vectors import LANES, cast, load, store

_LIMIT = 512  # With every number within this, and the divisor above its inverse, a sum fits in 32 bits.


def convolve(convolution: Any, /, image: Any) -> Any:
    """`image` is a core, and so is the result."""
    size, divisor, offset, weights = convolution.filterargs
    if size != (3, 3) or type(weights) not in (tuple, list) or len(weights) != 9:
        return None
    if not all(isinstance(each, (int, float)) and abs(each) < _LIMIT for each in (divisor, offset, *weights)):
        return None
    if abs(divisor) < 1 / _LIMIT or image.mode != "RGB" or not pictures.fits((image.size[0] - 2, image.size[1])):
        return None
    result = pictures.blank(image.size)
    _convolve(pictures.pixels(image), np.float32(weights) / np.float32(divisor), float(offset), result)
    return pictures.as_core(result)


def examples() -> Iterator[tuple[Any, ...]]:
    uneven = ImageFilter.Kernel((3, 3), [0.3, -1, 0.7, 2, 1.1, -0.6, 0.2, 0.9, -1.3], 2.3, 7.7)
    for convolution in (ImageFilter.SMOOTH(), ImageFilter.SHARPEN(), ImageFilter.EMBOSS(), uneven):
        yield convolution, pictures.example(75, 61).im


@jit.helper
def _values(source: Any, y: int, x: int) -> Any:
    return cast(unpacked(load(source, (y, x), LANES)), np.float32)


@jit.helper
def _row(source: Any, y: int, x: int, weights: Any, first: int) -> Any:
    left, middle, right = _values(source, y, x - 1), _values(source, y, x), _values(source, y, x + 1)
    return left * weights[first] + middle * weights[first + 1] + right * weights[first + 2]


@jit.entry("void(int32[:, ::1], float32[::1], float32, int32[:, ::1])")
def _convolve(source: Any, weights: Any, offset: float, target: Any) -> None:
    height, width = source.shape
    for x in range(width):
        target[0, x], target[-1, x] = source[0, x], source[-1, x]
    for y in range(1, height - 1):
        target[y, 0], target[y, -1] = source[y, 0], source[y, -1]
        for x in range(1, width - 1, LANES):
            x = min(x, width - 1 - LANES)
            total = _row(source, y + 1, x, weights, 0) + (offset + 0.5) + _row(source, y, x, weights, 3)
            store(target, (y, x), packed(cast(total + _row(source, y - 1, x, weights, 6), np.int32)) & COLOUR)
