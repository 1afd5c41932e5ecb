"""Pillow's `GaussianBlur`: three box blurs along each axis, with 24-bit weights and rounding to bytes after each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ImageFilter

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import unpacked
from lightning_dataperf.kernels.strips import read_strip, write_strip
from lightning_dataperf.kernels.vectors import LANES, cast, load, store, view

_PASSES, _BITS = 3, 24
_MIN_SIGMA, _MAX_SIGMA = 1e-3, 1e3


def blur(gaussian: Any, /, image: Any) -> Any:
    """`image` is a core, and so is the result."""
    sigma = gaussian.radius
    if not (isinstance(sigma, (int, float)) and _MIN_SIGMA < sigma < _MAX_SIGMA):
        return None
    if image.mode != "RGB" or not pictures.fits(image.size):
        return None
    result = pictures.blank(image.size)
    _blur(pictures.pixels(image), float(sigma), result)
    return pictures.as_core(result)


def examples() -> Iterator[tuple[Any, ...]]:
    for sigma in (0.1, 0.6180, 1, 1.4142, 1.73, 2, 5.5, 70):
        yield ImageFilter.GaussianBlur(sigma), pictures.example(75, 61).im


@jit.helper
def _box(sigma: float) -> Any:
    """Its whole radius, the weight of a pixel within that, and that of the next pixel on each side."""
    one, variance = np.float32(1), sigma * sigma / np.float32(_PASSES)
    whole = np.float32(math.floor((np.float32(math.sqrt(12.0 * variance + 1)) - 1.0) / 2))
    part = (whole + whole + one) * (whole * (whole + one) - np.float32(3) * variance)
    radius = whole + part / (np.float32(6) * (variance - (whole + one) * (whole + one)))
    inner = int(np.float32(1 << _BITS) / (radius + radius + one))
    return int(radius), inner, ((1 << _BITS) - (2 * int(radius) + 1) * inner) % (1 << 32) // 2


@jit.helper
def _box_pass(source: Any, x: int, box: Any, target: Any, target_x: int) -> None:
    """Down `LANES` columns, with a running sum. The rows beyond an end repeat it."""
    (radius, inner, outer), last = box, len(source) - 1
    entering = unpacked(load(source, (0, x), LANES))
    total = entering * (radius + 1)
    for y in range(radius):
        total += entering
        entering = unpacked(load(source, (min(y + 1, last), x), LANES))
    for y in range(len(source)):
        leaving = unpacked(load(source, (max(y - radius - 1, 0), x), LANES))
        total += entering - leaving
        entering = unpacked(load(source, (min(y + radius + 1, last), x), LANES))
        weighted = total * inner + (leaving + entering) * outer + (1 << _BITS - 1)
        store(target, (y, target_x), view(cast(weighted >> _BITS, np.uint8), np.int32))


@jit.entry("void(int32[:, ::1], float32, int32[:, ::1])")
def _blur(source: Any, sigma: float, target: Any) -> None:
    (height, width), box = source.shape, _box(sigma)
    between = np.empty_like(source)
    strips = np.empty((2, width, LANES), np.int32)
    for y in range(0, height, LANES):
        y = min(y, height - LANES)
        read_strip(source, y, strips[0])
        for number in range(_PASSES):
            _box_pass(strips[number % 2], 0, box, strips[1 - number % 2], 0)
        write_strip(strips[1], between, y)
    strips = np.empty((2, height, LANES), np.int32)
    for x in range(0, width, LANES):
        x = min(x, width - LANES)
        _box_pass(between, x, box, strips[0], 0)
        _box_pass(strips[0], 0, box, strips[1], 0)
        _box_pass(strips[1], 0, box, target, x)
