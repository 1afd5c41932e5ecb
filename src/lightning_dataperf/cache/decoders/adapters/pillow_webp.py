"""Pillow's WebP decoder, which its plugin calls directly with the whole file."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from lightning_dataperf.cache.decoders import arrays, keys
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

# A frame is its bytes and its time, which is 0 for a still picture. Pillow copies the bytes, from any buffer.
_FRAMES = arrays.ArrayType(
    lambda frame: np.frombuffer(frame[0], np.uint8) if frame is not None and frame[1] == 0 else None,
    lambda array: (array.data, 0),
)


def install(patches: Patches, webp: Any) -> None:
    patches.wrap(webp, "WebPAnimDecoder", partial(_open, ("webp", Image.__version__, webp.webpdecoder_version)))


@labels.hidden
def _open(version: object, inner: Callable[[bytes], Any], data: bytes) -> Any:
    decoder = inner(data)
    frames = decoder.get_info()[-2]  # From the end, since Pillow 11.0 gives the size as two items.
    is_still = type(data) is bytes and frames == 1
    return _StillDecoder(decoder, data, version) if is_still else decoder


@labels.hidden
class _StillDecoder:
    """libwebp's decoder of a file with one frame, which Pillow asks for once."""

    def __init__(self, decoder: Any, data: bytes, version: object) -> None:
        self._decoder, self._data, self._version = decoder, data, version

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def get_next(self) -> Any:
        key = partial(keys.of_bytes, self._version, self._data)
        return arrays.decode(("webp", len(self._data).bit_length()), key, self._decoder.get_next, _FRAMES)
