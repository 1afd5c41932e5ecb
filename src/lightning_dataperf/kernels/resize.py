"""`Image.resize`: a pass along each axis, with 22-bit weights and rounding to bytes in between.

Both passes sum whole rows. The horizontal one does so on strips that are transposed within the CPU's cache.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import COLOUR, packed, unpacked
from lightning_dataperf.kernels.strips import read_strip, write_strip
from lightning_dataperf.kernels.vectors import LANES, load, store

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_BITS = 22
_MAX_ASPECT = 100  # Pillow 12 changes the order of the passes for taller pictures.


def run(image: Any, /, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
    kind = _BICUBIC if resample is None else operator.index(resample)
    if kind not in (_LANCZOS, _BILINEAR, _BICUBIC) or reducing_gap is not None or type(size) not in (tuple, list):
        return None
    (old_width, old_height), (width, height) = image.size, map(operator.index, size)
    left, top, right, bottom = box = (0, 0, old_width, old_height) if box is None else box
    if type(box) is not tuple or not all(isinstance(edge, (int, float)) for edge in box):
        return None
    if not (0 <= left <= right - 1 < right <= old_width and 0 <= top <= bottom - 1 < bottom <= old_height):
        return None
    only_crops = abs(right - left - width) < 0.5 and abs(bottom - top - height) < 0.5
    if only_crops or old_height > _MAX_ASPECT * old_width or not pictures.fits((width, height)):
        return None
    if (core := pictures.core_of(image)) is None:
        return None
    across, down = _weights(old_width, left, right, width, kind), _weights(old_height, top, bottom, height, kind)
    result = pictures.blank((width, height))
    if pictures.PILLOW >= 13 and old_height - height > max(2 * (old_width - width), 0):
        between = pictures.blank((old_width, height))
        _sum_rows(pictures.pixels(core), down, between)
        _sum_columns(between, across, result)
    else:
        between = pictures.blank((width, old_height))
        first = min(int(down[0, 0]), old_height - LANES)
        for start, band in pictures.bands(core, first, max(int(down[-1, 0] + down[-1, 1]), first + LANES)):
            _sum_columns(band, across, between[start : start + len(band)])
        _sum_rows(between, down, result)
    return image._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    for kind in (_LANCZOS, _BILINEAR, _BICUBIC):
        # The last three lie on both sides of Pillow 13's rule for the order of the passes.
        for size in ((33, 47), (101, 97), (75, 20), (19, 61), (90, 60), (70, 51), (70, 50)):
            yield pictures.example(75, 61), size, kind
        yield pictures.example(75, 61), (40, 40), kind, (3.3, 20, 70, 55.1)
    yield pictures.example(20, 700), (16, 17)
    yield pictures.example(700, 20), (17, 16)


@jit.helper
def _filter(kind: int, x: float) -> float:
    if kind == _LANCZOS:
        near, far = x * math.pi, x / 3 * math.pi
        return 1.0 if x == 0 else math.sin(near) / near * (math.sin(far) / far) if -3 <= x < 3 else 0.0
    x = abs(x)
    if kind == _BILINEAR:
        return max(1 - x, 0.0)
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2 else 0.0


@jit.entry("int32[:, ::1](intp, float32, float32, intp, intp)")
def _weights(old_length: int, start: float, end: float, length: int, kind: int) -> Any:
    """A row for each new pixel: the first old pixel that it sums, how many it sums, and their weights."""
    scale = np.float64(end - start) / length
    stretch = max(scale, 1.0)
    reach, step = stretch * (1 if kind == _BILINEAR else 2 if kind == _BICUBIC else 3), 1 / stretch
    exact = np.empty(2 * math.ceil(reach) + 1)
    table = np.empty((length, 2 + len(exact)), np.int32)
    for new in range(length):
        centre, total = start + (new + 0.5) * scale, 0.0
        first = max(int(centre - reach + 0.5), 0)
        count = min(int(centre + reach + 0.5), old_length) - first
        for tap in range(count):
            exact[tap] = _filter(kind, (first + tap - centre + 0.5) * step)
            total += exact[tap]
        table[new, 0], table[new, 1] = first, count
        for tap in range(count):
            weight = exact[tap] / total
            table[new, 2 + tap] = int(weight * (1 << _BITS) + math.copysign(0.5, weight))
    return table


@jit.helper
def _weighted_rows(source: Any, weights: Any, target: Any) -> None:
    width = source.shape[1]
    for y in range(len(target)):
        first, count = weights[y, 0], weights[y, 1]
        for x in range(0, width, LANES):
            x = min(x, width - LANES)
            total = unpacked(load(source, (first, x), LANES)) * weights[y, 2] + (1 << _BITS - 1)
            for tap in range(1, count):
                total += unpacked(load(source, (first + tap, x), LANES)) * weights[y, 2 + tap]
            store(target, (y, x), packed(total >> _BITS) & COLOUR)


@jit.entry("void(int32[:, ::1], int32[:, ::1], int32[:, ::1])")
def _sum_rows(source: Any, weights: Any, target: Any) -> None:
    _weighted_rows(source, weights, target)


@jit.entry("void(int32[:, ::1], int32[:, ::1], int32[:, ::1])")
def _sum_columns(source: Any, weights: Any, target: Any) -> None:
    strip, resized = np.empty((source.shape[1], LANES), np.int32), np.empty((target.shape[1], LANES), np.int32)
    for y in range(0, len(source), LANES):
        y = min(y, len(source) - LANES)
        read_strip(source, y, strip)
        _weighted_rows(strip, weights, resized)
        write_strip(resized, target, y)
