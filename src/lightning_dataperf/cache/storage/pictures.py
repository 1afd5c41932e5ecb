"""PIL images, stored as Pillow holds them in memory, so that one can be cropped straight from a mapped file."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_dataperf.cache.storage.entry import CHUNK_BYTES, Body

_BYTES_PER_PIXEL = {"L": 1, "P": 1, "I;16": 2, "I;16L": 2, "I;16B": 2, "I;16N": 2}


def is_rational(value: object) -> bool:
    """Pillow's fraction type, which holds the resolution in a camera's metadata."""
    return type(value).__name__ == "IFDRational" and type(value).__module__.startswith("PIL.")


def rational(numerator: int, denominator: int) -> Any:
    from PIL.TiffImagePlugin import IFDRational

    return IFDRational(numerator, denominator)


def size_in_memory(mode: str, width: int, height: int) -> int:
    """Three channels take four bytes."""
    return _BYTES_PER_PIXEL.get(mode, 4) * width * height


def fills(tile: Any, size: tuple[int, int]) -> bool:
    """Whether one of Pillow's tiles is the whole picture. A script may have set a plain tuple, which we leave alone."""
    return getattr(tile, "extents", ()) in (None, (0, 0, *size))


def flatten(image: Any, body: Body) -> list[Any]:
    image.load()
    if image.mode == "1":  # Pillow cannot map a 1-bit image, though it stores one like mode "L".
        return [flatten(image.convert("L"), body)[0], "1", *image.size]
    mode, (width, height) = image.mode, image.size
    row_bytes = size_in_memory(mode, width, 1)

    def strips() -> Iterator[np.ndarray]:
        rows = max(CHUNK_BYTES // row_bytes // 8, 1) * 8
        buffer = np.empty(min(rows, height) * row_bytes, np.uint8)
        strip = _core_on(buffer, mode, width, min(rows, height))
        for top in range(0, height, rows):
            strip.paste(image.im, (0, -top, width, height - top))
            yield buffer[: (height - top) * row_bytes]

    return [body.add(row_bytes * height, strips if width and height else tuple), mode, width, height]


def extras(image: Any) -> tuple[Any, ...]:
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        mode = image.im.getpalettemode()
        palette = (mode, bytes(image.getpalette(mode)))
    # A PNG's international text is a subclass of `str`.
    info = {key: str(value) if isinstance(value, str) else value for key, value in image.info.items()}
    return palette, info, image.format


def rebuild(body: np.ndarray, offset: int, mode: str, width: int, height: int, *more: Any) -> Any:
    from PIL import Image

    palette, info, file_format = more
    if mode == "1":
        image = rebuild(body, offset, "L", width, height, None, {}, None).convert("1", dither=Image.Dither.NONE)
    elif width and height:
        image = Image.Image()._new(core_of(body, offset, mode, width, height))
    else:
        image = Image.new(mode, (width, height))
    if palette is not None:
        image.putpalette(palette[1], palette[0])
        image.load()
    image.info, image.format = info, file_format
    return image


def core_of(body: np.ndarray, offset: int, mode: str, width: int, height: int) -> Any:
    """Pillow's C object for the pixels, on the entry's own memory."""
    return _core_on(body[offset : offset + size_in_memory(mode, width, height)], mode, width, height)


def _core_on(buffer: np.ndarray, mode: str, width: int, height: int) -> Any:
    """What `Image.frombuffer` does, which itself copies for RGB and most other modes."""
    core = sys.modules["PIL.Image"].core
    return core.map_buffer(buffer, (width, height), "raw", 0, (mode, size_in_memory(mode, width, 1), 1))
