"""`Image.resize`: a pass along each axis, with 22-bit weights and rounding to bytes in between.

Both passes sum whole rows. The horizontal one does so on strips that are transposed within the CPU's cache.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import channels, joined
from lightning_dataperf.kernels.strips import read_strip, write_strip
from lightning_dataperf.kernels.vectors import LANES, load, store

_FILTERS = _LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_BITS = 22
_MIN_PIXELS = 2500  # In and out together. For fewer, Pillow's own call is as quick as ours.
_MAX_ASPECT = 100  # Pillow 12 changes the order of the passes for taller pictures.


def resize(image: Any, /, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
    whole = (0, 0, *image.size)
    if reducing_gap is not None or type(size) not in (tuple, list):
        return None
    if box is not None and (type(box) is not tuple or not all(isinstance(edge, (int, float)) for edge in box)):
        return None
    return resampled(image, whole, whole if box is None else box, size, _BICUBIC if resample is None else resample)


def resampled(image: Any, crop: tuple[int, ...], box: tuple[float, ...], size: Any, kind: Any) -> Any:
    """`crop` is the left, top, width and height of the pixels to use, and `box` has Pillow's meaning within that."""
    (crop_left, crop_top, old_width, old_height), (left, top, right, bottom) = crop, box
    (width, height), kind = map(operator.index, size), operator.index(kind)
    if kind not in _FILTERS or old_width * old_height + width * height < _MIN_PIXELS:
        return None
    if not (pictures.fits((old_width, old_height)) and pictures.fits((width, height))):
        return None
    if not (0 <= left <= right - 1 < right <= old_width and 0 <= top <= bottom - 1 < bottom <= old_height):
        return None
    only_crops = abs(right - left - width) < 0.5 and abs(bottom - top - height) < 0.5
    if only_crops or old_height > _MAX_ASPECT * old_width or (core := pictures.core_of(image)) is None:
        return None
    across, down = _weights(old_width, left, right, width, kind), _weights(old_height, top, bottom, height, kind)
    result = pictures.blank((width, height))
    if pictures.PILLOW >= (13, 0) and old_height - height > max(2 * (old_width - width), 0):
        between = pictures.blank((old_width, height))
        _sum_rows(pictures.part(core, *crop), down, between)
        _sum_columns(between, across, result)
    else:
        between = pictures.blank((width, old_height))
        first = min(down.item(0, 0), old_height - LANES)
        rows = max(down.item(-1, 0) + down.item(-1, 1) - first, LANES)
        for y, band in pictures.bands(core, crop_left, crop_top + first, old_width, rows):
            _sum_columns(band, across, between[first + y : first + y + len(band)])
        _sum_rows(between, down, result)
    return image._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    for kind in _FILTERS:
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
def _weighted(source: Any, y: int, x: int, weight: int) -> Any:
    red, green, blue = channels(load(source, (y, x), LANES))
    return red * weight, green * weight, blue * weight


@jit.helper
def _weighted_rows(source: Any, weights: Any, target: Any) -> None:
    width, half = source.shape[1], 1 << _BITS - 1
    for y in range(len(target)):
        first, count = weights[y, 0], weights[y, 1]
        for x in range(0, width, LANES):
            x = min(x, width - LANES)
            red, green, blue = _weighted(source, first, x, weights[y, 2])
            for tap in range(1, count):
                more = _weighted(source, first + tap, x, weights[y, 2 + tap])
                red, green, blue = red + more[0], green + more[1], blue + more[2]
            store(target, (y, x), joined(red + half >> _BITS, green + half >> _BITS, blue + half >> _BITS))


@jit.entry("void(int32[:, :], int32[:, ::1], int32[:, ::1])")
def _sum_rows(source: Any, weights: Any, target: Any) -> None:
    _weighted_rows(source, weights, target)


@jit.entry("void(int32[:, :], int32[:, ::1], int32[:, ::1])")
def _sum_columns(source: Any, weights: Any, target: Any) -> None:
    strip, resized = np.empty((source.shape[1], LANES), np.int32), np.empty((target.shape[1], LANES), np.int32)
    for y in range(0, len(source), LANES):
        y = min(y, len(source) - LANES)
        read_strip(source, y, strip)
        _weighted_rows(strip, weights, resized)
        write_strip(resized, target, y)
