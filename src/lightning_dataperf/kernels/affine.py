"""`Image.transform` with an affine map, which `Image.rotate` calls too. Bilinear and bicubic, in double precision."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR, joined
from lightning_dataperf.kernels.vectors import LANES, cast, everywhere, gather, load, store, where

_AFFINE, _BILINEAR, _BICUBIC = 0, 2, 3
_MAX_COEFFICIENT = 1e9
_MAX_SHRINK = 16  # The whole source is copied, which a small result does not repay.
_BORDER = 2
_CENTRES = np.arange(LANES) + 0.5


def transform(
    image: Any, /, size: Any, method: Any, data: Any = None, resample: Any = 0, fill: Any = 1, fillcolor: Any = None
) -> Any:
    if operator.index(resample) not in (_BILINEAR, _BICUBIC) or operator.index(method) != _AFFINE:
        return None
    if type(size) not in (tuple, list) or type(data) not in (tuple, list) or len(data) != 6:
        return None
    if not all(isinstance(each, (int, float)) and abs(each) < _MAX_COEFFICIENT for each in data):
        return None
    if image.mode != "RGB" or not pictures.fits(size) or image.width * image.height > _MAX_SHRINK * size[0] * size[1]:
        return None
    if type(image) is not Image.Image:  # Pillow copies a file's `info` before it loads it, and loading may add to that.
        return None
    background = pictures.pixels(Image.new("RGB", (1, 1), fillcolor).im)[0, 0]
    if (core := pictures.core_of(image)) is None:
        return None
    result = pictures.blank(size)
    _transform(pictures.pixels(core), tuple(map(float, data)), resample == _BICUBIC, background, result)
    return image._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    shears = (1, 0.27, -3, 0, 1, 2), (1, 0, 0, -0.19, 1, 5.5)
    for kind in (_BILINEAR, _BICUBIC):
        for data in (*shears, (0.87, 0.5, -14.3, -0.5, 0.87, 20.1), (1, 0, 7, 0, 1, -4), (0.3, 0, -0.4, 0, 2.1, 0.2)):
            yield pictures.example(75, 61), (70, 67), _AFFINE, data, kind, 1, (124, 116, 104)
        yield pictures.example(40, 33), (40, 33), _AFFINE, [-1, 0.1, 38, 0.1, -1, 30], kind


@jit.helper
def _double(values: Any) -> Any:
    return cast(values, np.float64)


@jit.helper
def _cubic(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The coefficients of the curve through four values, from the constant on."""
    return b, c - a, (a - b) * 2 + c - d, b - a - c + d


@jit.helper
def _along(taps: Any, shift: int, fraction: Any) -> Any:
    """One channel between the middle two of two or four pixels in a line."""
    if len(taps) == 2:
        a, b = (taps[0] >> shift) & 255, (taps[1] >> shift) & 255
        return _double(a) + _double(b - a) * fraction
    a, b, c, d = (
        (taps[0] >> shift) & 255,
        (taps[1] >> shift) & 255,
        (taps[-2] >> shift) & 255,
        (taps[-1] >> shift) & 255,
    )
    p, q, r, s = _cubic(a, b, c, d)
    return _double(p) + fraction * (_double(q) + fraction * (_double(r) + fraction * _double(s)))


@jit.helper
def _within(rows: Any, shift: int, dx: Any, dy: Any) -> Any:
    """One channel within a square of two or four such lines."""
    a, b = _along(rows[0], shift, dx), _along(rows[1], shift, dx)
    if len(rows) == 2:
        return cast(a + (b - a) * dy, np.int32)
    p, q, r, s = _cubic(a, b, _along(rows[-2], shift, dx), _along(rows[-1], shift, dx))
    return cast(p + dy * (q + dy * (r + dy * s)), np.int32)


@jit.helper
def _from_line(taps: Any, fraction: Any) -> Any:
    red, green, blue = _along(taps, 0, fraction), _along(taps, 8, fraction), _along(taps, 16, fraction)
    return joined(cast(red, np.int32), cast(green, np.int32), cast(blue, np.int32))


@jit.helper
def _from_square(rows: Any, dx: Any, dy: Any) -> Any:
    return joined(_within(rows, 0, dx, dy), _within(rows, 8, dx, dy), _within(rows, 16, dx, dy))


@jit.helper
def _bilinear(flat: Any, at: Any, stride: int, dx: Any, dy: Any) -> Any:
    """A shear or a shift falls on whole rows or columns, where one line of pixels gives the square's result."""
    if everywhere(dy == 0):
        return _from_line(gather(flat, at, 0, 2), dx)
    if everywhere(dx == 0):
        return _from_line(gather(flat, at, 0, 1) + gather(flat, at, stride, 1), dy)
    return _from_square((gather(flat, at, 0, 2), gather(flat, at, stride, 2)), dx, dy)


@jit.helper
def _bicubic(flat: Any, at: Any, stride: int, dx: Any, dy: Any) -> Any:
    if everywhere(dy == 0):
        return _from_line(gather(flat, at, -1, 4), dx)
    if everywhere(dx == 0):
        upper = gather(flat, at, -stride, 1) + gather(flat, at, 0, 1)
        return _from_line(upper + gather(flat, at, stride, 1) + gather(flat, at, 2 * stride, 1), dy)
    upper = gather(flat, at, -stride - 1, 4), gather(flat, at, -1, 4)
    return _from_square((*upper, gather(flat, at, stride - 1, 4), gather(flat, at, 2 * stride - 1, 4)), dx, dy)


@jit.helper
def _with_border(source: Any) -> Any:
    """The rows in one line, with the edge pixels repeated around the picture."""
    height, width = source.shape
    flat = np.empty((height + 2 * _BORDER) * (width + 2 * _BORDER), np.int32)
    for y in range(height + 2 * _BORDER):
        row, start = min(max(y - _BORDER, 0), height - 1), y * (width + 2 * _BORDER)
        for x in range(_BORDER):
            flat[start + x], flat[start + _BORDER + width + x] = source[row, 0], source[row, width - 1]
        for x in range(0, width, LANES):
            x = min(x, width - LANES)
            store(flat, (start + _BORDER + x,), load(source, (row, x), LANES))
    return flat


@jit.helper
def _split(position: Any) -> Any:
    """The pixel whose centre comes before a position, counted from the border's start, and how far before."""
    position = position - 0.5
    before = where(position < 0, -1, cast(position, np.int32))
    return before + _BORDER, position - _double(before)


@jit.entry("void(int32[:, ::1], UniTuple(float64, 6), boolean, int32, int32[:, ::1])")
def _transform(source: Any, matrix: Any, bicubic: bool, background: int, target: Any) -> None:
    (height, width), flat = source.shape, _with_border(source)
    stride = width + 2 * _BORDER
    for row in range(len(target)):
        for column in range(0, target.shape[1], LANES):
            column = min(column, target.shape[1] - LANES)
            centres = load(_CENTRES, (0,), LANES) + column
            x = centres * matrix[0] + matrix[1] * (row + 0.5) + matrix[2]
            y = centres * matrix[3] + matrix[4] * (row + 0.5) + matrix[5]
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            (left, dx), (top, dy) = _split(where(inside, x, 0.5)), _split(where(inside, y, 0.5))
            at = top * stride + left
            found = _bicubic(flat, at, stride, dx, dy) if bicubic else _bilinear(flat, at, stride, dx, dy)
            store(target, (row, column), where(inside, found | background & ~COLOUR, background))
