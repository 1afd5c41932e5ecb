"""From one of PyAV's frames to upright RGB at its final size."""

from typing import Any

import numpy as np
import torch

from lightning_dataperf.video.input.metadata import Orientation, Video
from lightning_dataperf.video.loading.pipelines import Size

_EXACT = 0x2 | 0x2000 | 0x40000
"""swscale's BILINEAR, FULL_CHR_H_INT and ACCURATE_RND. PyAV has names for the last two only from release 18."""
_ONE_PASS_PIXELS, _ONE_PASS_REDUCTION = 500_000, 3


class RgbConverter:
    """Converts the frames of one video. Each goes by its own size and format, so these may change within a stream."""

    def __init__(self, video: Video, size: Size | None, as_dali: bool, as_bt601: bool = False) -> None:
        """`as_dali` interpolates and rounds colours as DALI does. `as_bt601` ignores their tag, as it also does."""
        from av.video.reformatter import VideoReformatter

        self._reformatter, self._turn = VideoReformatter(), Orientation(video.turn)
        height, width = self.upright_size = size or video.upright_size
        self._size = (width, height) if self._turn & Orientation.TRANSPOSE else (height, width)
        self._as_dali, self._settings = as_dali, dict[str, Any](format="rgb24", threads=1)
        if as_dali:
            self._settings.update(interpolation=_EXACT)
        if as_bt601:
            self._settings.update(src_colorspace="ITU601")

    def __call__(self, frame: Any) -> np.ndarray:
        (height, width), settings = self._size, self._settings
        reduction = min(frame.height / height, frame.width / width)
        # DALI's conversion is ten times slower than FFmpeg's default, so a large frame is resized in the same pass.
        if self._as_dali and reduction >= _ONE_PASS_REDUCTION and frame.height * frame.width >= _ONE_PASS_PIXELS:
            settings = settings | {"height": height, "width": width}
        pixels: np.ndarray = self._reformatter.reformat(frame, **settings).to_ndarray()
        if pixels.shape[:2] != self._size:
            pixels = _resized(pixels, self._size)
        if self._turn & Orientation.TRANSPOSE:
            pixels = pixels.swapaxes(0, 1)
        down, across = (-1 if self._turn & flip else 1 for flip in (Orientation.FLIP_DOWN, Orientation.FLIP_ACROSS))
        return pixels[::down, ::across]


def _resized(pixels: np.ndarray, size: Size) -> np.ndarray:
    """With the triangular filter of DALI's `resize`."""
    picture = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(picture, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()
