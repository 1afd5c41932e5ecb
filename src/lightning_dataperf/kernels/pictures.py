"""Pillow's pixels as arrays. Pillow holds an RGB pixel in four bytes, so a picture is a matrix of 32-bit integers.

A "core" is Pillow's C object for the pixels, `image.im`.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.compat.kernel_table import LibraryError
from lightning_dataperf.kernels import jit, memory
from lightning_dataperf.kernels.vectors import LANES, cast, view

PILLOW = tuple(map(int, Image.__version__.split(".")[:2]))
COLOUR = 0xFFFFFF
"""A pixel's bits, without the fourth byte."""
_BAND_PIXELS = 1 << 16
_MAX_PIXELS = 1 << 27  # An index fits in 32 bits, and so does the sum of a byte from each vector.
# Earlier releases crash if they are asked to export a picture that lies in someone else's buffer.
_EXPORTS = PILLOW >= (13, 0)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ArrowArray(ctypes.Structure):
    """The start of the structure that Arrow's C data interface defines."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]


def fits(size: tuple[int, int]) -> bool:
    """Whether the kernels take or make a picture of this size. Each side must hold a vector."""
    width, height = size
    return width >= LANES and height >= LANES and width * height <= _MAX_PIXELS


def core_of(image: Any) -> Any:
    """Loads one of Pillow's own pictures, if it is RGB and fits. Check the other arguments first."""
    if not (type(image).__module__.startswith("PIL.") and image.mode == "RGB" and fits(size := image.size)):
        return None
    try:
        image.load()
    except Exception as error:
        raise LibraryError(error) from None
    core = image.im
    return core if core.mode == "RGB" and core.size == size else None


def pixels(core: Any) -> np.ndarray:
    """To read from. It is a copy if Pillow cannot export the picture."""
    return _copy(core, 0, 0, *core.size) if (whole := _exported(core)) is None else whole


def part(core: Any, left: int, top: int, width: int, height: int) -> np.ndarray:
    whole = _exported(core)
    return _copy(core, left, top, width, height) if whole is None else whole[top : top + height, left : left + width]


def bands(core: Any, left: int, top: int, width: int, height: int) -> Iterator[tuple[int, np.ndarray]]:
    """A `part` in pieces of `LANES` rows or more, each with its distance from the top. One large copy would be slow."""
    if (whole := _exported(core)) is not None:
        yield 0, whole[top : top + height, left : left + width]
        return
    rows = max(_BAND_PIXELS // width // LANES, 1) * LANES
    for y in range(0, height, rows):
        y = min(y, height - LANES)
        yield y, _copy(core, left, top + y, width, min(rows, height - y))


def blank(size: tuple[int, int]) -> np.ndarray:
    return np.empty(size[::-1], np.int32)


def as_core(array: np.ndarray) -> Any:
    """A kernel's result. Where exporting it would crash, it is copied into Pillow's own memory."""
    return _mapped(array) if _EXPORTS else _mapped(array).copy()


def example(width: int, height: int, seed: int = 0) -> Any:
    """For the self-test: noise, with a flat part and a part in black and white, where rounding and clipping show."""
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    values[: height // 4, : width // 2] = values[0, 0]
    values[-height // 4 :] = values[-height // 4 :, :, :1] // 128 * 255
    image = Image.frombytes("RGB", (width, height), values.tobytes())
    image.info["dpi"] = (72, 72)
    return image


@jit.helper
def channels(pixels: Any) -> Any:
    return pixels & 255, (pixels >> 8) & 255, (pixels >> 16) & 255


@jit.helper
def joined(red: Any, green: Any, blue: Any) -> Any:
    """The reverse of `channels`. It clips the values, and the fourth byte is 0."""
    return min(max(red, 0), 255) | min(max(green, 0), 255) << 8 | min(max(blue, 0), 255) << 16


@jit.helper
def unpacked(pixels: Any) -> Any:
    """A lane for each byte."""
    return cast(view(pixels, np.uint8), np.int32)


@jit.helper
def packed(values: Any) -> Any:
    """The reverse of `unpacked`. It clips the values."""
    return view(cast(min(max(values, 0), 255), np.uint8), np.int32)


def _exported(core: Any) -> np.ndarray | None:
    if not _EXPORTS:
        return None
    try:
        capsule = core.__arrow_c_array__()
    except ValueError:  # Pillow holds a picture of over 16 MB in several blocks.
        return None
    arrow = _ArrowArray.from_address(_capsule_pointer(capsule, b"arrow_array"))
    return memory.array_at(arrow.children[0][0].buffers[1], core.size[::-1], "=i4", capsule)


def _copy(core: Any, left: int, top: int, width: int, height: int) -> np.ndarray:
    array = blank((width, height))
    _mapped(array).paste(core, (-left, -top, core.size[0] - left, core.size[1] - top))
    return array


def _mapped(array: np.ndarray) -> Any:
    """What `Image.frombuffer` does, which itself copies for RGB."""
    return Image.core.map_buffer(array, array.shape[::-1], "raw", 0, ("RGB", array.strides[0], 1))
