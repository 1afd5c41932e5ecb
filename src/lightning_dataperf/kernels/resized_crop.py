"""torchvision's `resized_crop` for Pillow's pictures, of both versions. It resizes from where the crop lies."""

from collections.abc import Iterator
from typing import Any

from PIL import Image
from torchvision.transforms.functional import InterpolationMode, pil_modes_mapping

from lightning_dataperf.kernels import pictures, resize

_DEFAULT = InterpolationMode.BILINEAR


def version_1(
    img: Any,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = _DEFAULT,
    antialias: Any = True,
) -> Any:
    return None if antialias is False else _resized_crop(img, (left, top, width, height), size, interpolation)


def version_2(
    image: Any, top: Any, left: Any, height: Any, width: Any, size: Any, interpolation: Any = _DEFAULT
) -> Any:
    from torchvision.transforms.v2.functional._geometry import _check_interpolation

    return _resized_crop(image, (left, top, width, height), size, _check_interpolation(interpolation))


def examples() -> Iterator[tuple[Any, ...]]:
    for mode in (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC):
        for crop, size in (((3, 7, 40, 55), [24, 33]), ((0, 0, 61, 30), (20, 50)), ((41, 50, 20, 25), (64, 64))):
            yield pictures.example(75, 61), *crop, size, mode


def _resized_crop(image: Any, crop: tuple[Any, ...], size: Any, mode: Any) -> Any:
    if not isinstance(image, Image.Image) or type(size) not in (tuple, list):
        return None
    if any(type(number) is not int for number in crop):  # Releases of Pillow round or refuse others differently.
        return None
    left, top, width, height = crop
    if not (0 <= left <= image.width - width and 0 <= top <= image.height - height):
        return None
    if Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS:  # Pillow's `crop` warns.
        return None
    return resize.resampled(image, crop, (0, 0, width, height), size[::-1], pil_modes_mapping[mode])
