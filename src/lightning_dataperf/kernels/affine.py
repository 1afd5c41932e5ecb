"""`Image.transform` with an affine map, which `Image.rotate` calls too. Bilinear and bicubic, in double precision."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR
from lightning_dataperf.kernels.vectors import LANES, cast, everywhere, gather, load, store, where

_AFFINE, _BILINEAR, _BICUBIC = 0, 2, 3
_MAX_COEFFICIENT = 1e9
_CENTRES = np.arange(LANES) + 0.5


def run(
    image: Any, /, size: Any, method: Any, data: Any = None, resample: Any = 0, fill: Any = 1, fillcolor: Any = None
) -> Any:
    if operator.index(resample) not in (_BILINEAR, _BICUBIC) or operator.index(method) != _AFFINE:
        return None
    if type(size) not in (tuple, list) or type(data) not in (tuple, list) or len(data) != 6:
        return None
    if not all(isinstance(each, (int, float)) and abs(each) < _MAX_COEFFICIENT for each in data):
        return None
    if not pictures.fits(size) or image.mode != "RGB":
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
def _along(taps: Any, shift: int, fraction: Any, bicubic: bool) -> Any:
    """One channel between four pixels in a line, of which the bilinear filter takes the middle two."""
    b, c = (taps[1] >> shift) & 255, (taps[2] >> shift) & 255
    if not bicubic:
        return _double(b) + _double(c - b) * fraction
    p, q, r, s = _cubic((taps[0] >> shift) & 255, b, c, (taps[3] >> shift) & 255)
    return _double(p) + fraction * (_double(q) + fraction * (_double(r) + fraction * _double(s)))


@jit.helper
def _between(rows: Any, shift: int, dx: Any, dy: Any, bicubic: bool) -> Any:
    b, c = _along(rows[1], shift, dx, bicubic), _along(rows[2], shift, dx, bicubic)
    if not bicubic:
        return b + (c - b) * dy
    p, q, r, s = _cubic(_along(rows[0], shift, dx, bicubic), b, c, _along(rows[3], shift, dx, bicubic))
    return p + dy * (q + dy * (r + dy * s))


@jit.helper
def _neighbours(position: Any, length: int, stride: int) -> Any:
    """The offsets of the four pixels around a position, and how far it is past the second. Edge pixels repeat."""
    position = position - 0.5
    at = where(position < 0, -1, cast(position, np.int32))
    before, after, last = max(at - 1, 0), min(at + 1, length - 1), min(at + 2, length - 1)
    return (before * stride, max(at, 0) * stride, after * stride, last * stride), position - _double(at)


@jit.helper
def _taps(flat: Any, start: Any, offsets: Any, bicubic: bool) -> Any:
    b, c = gather(flat, start + offsets[1]), gather(flat, start + offsets[2])
    return (gather(flat, start + offsets[0]), b, c, gather(flat, start + offsets[3])) if bicubic else (b, b, c, c)


@jit.helper
def _pixels(red: Any, green: Any, blue: Any) -> Any:
    r, g, b = cast(red, np.int32), cast(green, np.int32), cast(blue, np.int32)
    return min(max(r, 0), 255) | min(max(g, 0), 255) << 8 | min(max(b, 0), 255) << 16


@jit.helper
def _sample(flat: Any, width: int, height: int, x: Any, y: Any, bicubic: bool) -> Any:
    """A shear or a shift falls on whole rows or columns, where one line of pixels gives the same result."""
    (columns, dx), (rows, dy) = _neighbours(x, width, 1), _neighbours(y, height, width)
    on_rows = everywhere(dy == 0)
    if on_rows or everywhere(dx == 0):
        start, offsets, d = (rows[1], columns, dx) if on_rows else (columns[1], rows, dy)
        line = _taps(flat, start, offsets, bicubic)
        return _pixels(_along(line, 0, d, bicubic), _along(line, 8, d, bicubic), _along(line, 16, d, bicubic))
    b, c = _taps(flat, rows[1], columns, bicubic), _taps(flat, rows[2], columns, bicubic)
    a, e = (_taps(flat, rows[0], columns, True), _taps(flat, rows[3], columns, True)) if bicubic else (b, c)
    square = a, b, c, e
    red, green = _between(square, 0, dx, dy, bicubic), _between(square, 8, dx, dy, bicubic)
    return _pixels(red, green, _between(square, 16, dx, dy, bicubic))


@jit.entry("void(int32[:, ::1], UniTuple(float64, 6), boolean, int32, int32[:, ::1])")
def _transform(source: Any, matrix: Any, bicubic: bool, background: int, target: Any) -> None:
    (height, width), flat = source.shape, source.reshape(source.size)
    for row in range(len(target)):
        for column in range(0, target.shape[1], LANES):
            column = min(column, target.shape[1] - LANES)
            centres = load(_CENTRES, (0,), LANES) + column
            x = centres * matrix[0] + matrix[1] * (row + 0.5) + matrix[2]
            y = centres * matrix[3] + matrix[4] * (row + 0.5) + matrix[5]
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            x, y = where(inside, x, 0.5), where(inside, y, 0.5)
            found = _sample(flat, width, height, x, y, True) if bicubic else _sample(flat, width, height, x, y, False)
            store(target, (row, column), where(inside, found | background & ~COLOUR, background))
