"""libtiff, which Pillow calls once for each page of a compressed TIFF. Reading an uncompressed one is a copy already.

Pillow's own `load` still allocates the picture, reads the tags, rotates, raises and closes as it would.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.cache.decoders import arrays, keys
from lightning_dataperf.cache.storage import pictures
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_VERSION = (Image.__version__, *(getattr(Image.core, name, None) for name in ("libtiff_version", "jpeglib_version")))
_MAX_FILE_OVER_PAGE = 64
"""Each page's key is of the whole file, so hashing a long stack would take longer than decoding one page."""
_SEPARATE_PLANES, _FROM_DESCRIPTOR = 2, b"fpfp"
_loading = threading.local()


def install(patches: Patches, plugin: Any) -> None:
    if hasattr(Image.core, "libtiff_decoder") and isinstance(vars(Image.Image).get("im"), property):
        patches.wrap(plugin.TiffImageFile, "_load_libtiff", _load)
        patches.wrap(Image.core, "libtiff_decoder", _open)


@labels.hidden
def _load(inner: Callable[[Any], Any], image: Any) -> Any:
    """A later page is decoded over the one before, and separate planes may leave some of that in place."""
    is_new = image._im is None
    covered = image.mode != "1" and (is_new or image._planar_configuration != _SEPARATE_PLANES)
    _loading.page = (image, is_new) if covered else None
    try:
        return inner(image)
    finally:
        _loading.page = None


@labels.hidden
def _open(inner: Callable[..., Any], *arguments: Any) -> Any:
    decoder, page = inner(*arguments), getattr(_loading, "page", None)
    return decoder if page is None else _PageDecoder(decoder, *page)


@labels.hidden
class _PageDecoder:
    """libtiff's decoder of one page. `decode` returns a count that Pillow ignores, and a negative code on an error."""

    def __init__(self, decoder: Any, image: Any, is_new: bool) -> None:
        self._decoder, self._image, self._is_new = decoder, image, is_new
        self._shape = (image.im.mode, *image.im.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def decode(self, data: bytes) -> Any:
        image, decoder = self._image, partial(self._decoder.decode, data)
        descriptor = image.fp.fileno() if data == _FROM_DESCRIPTOR else None
        file_bytes = len(data) if descriptor is None else os.fstat(descriptor).st_size
        page_bytes = pictures.size_in_memory(*self._shape)
        if not 0 < file_bytes <= _MAX_FILE_OVER_PAGE * page_bytes or not pictures.fills(image.tile[0], image.im.size):
            return decoder()
        settings = ("tiff", _VERSION, self._shape, tuple(image.tile[0]), image.decoderconfig)
        if descriptor is None:
            key = partial(keys.of_bytes, settings, data)
        else:
            key = partial(keys.of_descriptor, settings, descriptor)
        kind = ("tiff", page_bytes.bit_length(), file_bytes.bit_length())
        return arrays.decode(kind, key, decoder, arrays.ArrayType(self._pixels, self._fill))

    def _pixels(self, result: tuple[int, int]) -> np.ndarray | None:
        if result[1] < 0:
            return None
        pixels = np.empty(pictures.size_in_memory(*self._shape), np.uint8)
        pictures.core_of(pixels, 0, *self._shape).paste(self._image.im, (0, 0, *self._shape[1:]))
        return pixels

    def _fill(self, pixels: np.ndarray) -> tuple[int, int]:
        core = pictures.core_of(pixels, 0, *self._shape)
        if self._is_new and self._image.palette is None:
            self._image.im = core
        else:  # Pillow's own object has the palette, or someone may hold it.
            self._image.im.paste(core, (0, 0, *core.size))
        return -1, 0
