"""torchvision's `adjust_hue` for Pillow's pictures: to HSV, a shift of the hue, and back, in one pass.

Pillow mixes single and double precision here, and its results depend on where it does.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.kernels import jit, pictures
from lightning_dataperf.kernels.pictures import channels
from lightning_dataperf.kernels.vectors import LANES, cast, load, store, where


def adjust_hue(img: Any, hue_factor: Any) -> Any:
    if not (isinstance(hue_factor, float) and abs(hue_factor) <= 0.5) or (core := pictures.core_of(img)) is None:
        return None
    result = pictures.blank(core.size)
    _shift_hue(pictures.pixels(core).ravel(), int(hue_factor * 255), result.ravel())
    return Image.Image()._new(pictures.as_core(result))


def examples() -> Iterator[tuple[Any, ...]]:
    for seed, factor in enumerate((-0.5, -0.07, 0.0, 0.1, 0.33, 0.5)):
        yield pictures.example(75, 61, seed=seed), factor


@jit.helper
def _single(values: Any) -> Any:
    return cast(values, np.float32)


@jit.helper
def _double(values: Any) -> Any:
    return cast(values, np.float64)


@jit.helper
def _to_hsv(pixels: Any) -> Any:
    r, g, b = channels(pixels)
    v = max(r, max(g, b))
    spread = v - min(r, min(g, b))
    is_red, is_green, divisor = r == v, g == v, _single(max(spread, 1))
    plus = _single(v - where(is_red, b, where(is_green, r, g))) / divisor
    minus = _single(v - where(is_red, g, where(is_green, b, r))) / divisor
    sixths = _single(where(is_red, 0, where(is_green, 2, v * 0 + 4)))
    turns = _double(_single(_double(sixths) + _double(plus) - _double(minus))) * (1 / 6) + 1
    h = cast(_double(_single(where(turns >= 1, turns - 1, turns))) * 255, np.int32)
    return h, cast(_double(_single(spread) / _single(max(v, 1))) * 255, np.int32), v


@jit.helper
def _to_rgb(h: Any, s: Any, v: Any) -> Any:
    sector = (h * 6 + 1) * 257 >> 16  # That is h * 6 // 255.
    past, saturation = _single(_double(h * 6 - sector * 255) * (1 / 255)), _single(_double(s) * (1 / 255))
    drop = where((sector & 1) == 1, _double(saturation * past), _double(saturation) * (1 - _double(past)))
    middle = cast(_double(v) * (1 - drop) + 0.5, np.int32)
    low = (v * (255 - s) + 128) * 257 >> 16
    first, second = where((sector & 1) == 1, middle, v), where((sector & 1) == 1, v, middle)
    from_green, from_blue = low | first << 8 | second << 16, second | low << 8 | first << 16
    third = sector >> 1
    return where(third == 1, from_green, where(third == 2, from_blue, first | second << 8 | low << 16))


@jit.entry("void(int32[::1], int32, int32[::1])")
def _shift_hue(source: Any, shift: int, target: Any) -> None:
    for x in range(0, len(target), LANES):
        x = min(x, len(target) - LANES)
        h, s, v = _to_hsv(load(source, (x,), LANES))
        store(target, (x,), _to_rgb((h + shift) & 255, s, v))
