"""The functions that kernels replace.

A kernel takes its library function's arguments and returns the very same result. For a call that it does not fully
understand it returns `None` or raises, having changed nothing, and the library gets that call. Its module's `examples`
yields the arguments of the self-test, which must reach each branch of the library's arithmetic.

A kernel earns its row by being twice as fast as the library, and saving 3% of a recipe in `benchmarks/fast.py`.
"""

from typing import NamedTuple


class LibraryError(Exception):
    """Carries an error out of a kernel that the library would have raised too, and might not raise a second time."""


class KernelRow(NamedTuple):
    """One replaced function."""

    name: str
    """For the user."""
    module: str
    function: str
    kernel: str
    """A module of `kernels`, and a function of that."""
    skips: tuple[tuple[str, str], ...] = ()
    """The public functions that the library would call on the way. If other code replaces one, it must be called."""


_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2.functional"
_CONVERT = ("PIL.Image", "Image.convert")
_BLEND = (_CONVERT, ("PIL.Image", "blend"))
_CROP = (("PIL.Image", "Image.crop"), ("PIL.Image", "Image.resize"))
_V1_CROP = (*_CROP, (f"{_V1}.functional", "crop"), (f"{_V1}.functional", "resize"))
TABLE = (
    KernelRow("resize", "PIL.Image", "Image.resize", "resize.resize"),
    KernelRow("affine transform", "PIL.Image", "Image.transform", "affine.transform"),
    KernelRow("Gaussian blur", "PIL.ImageFilter", "GaussianBlur.filter", "blur.blur"),
    KernelRow("3x3 filter", "PIL.ImageFilter", "BuiltinFilter.filter", "convolve.convolve"),
    KernelRow("adjust_brightness", f"{_V1}._functional_pil", "adjust_brightness", "enhance.brightness", _BLEND),
    KernelRow("adjust_contrast", f"{_V1}._functional_pil", "adjust_contrast", "enhance.contrast", _BLEND),
    KernelRow("adjust_saturation", f"{_V1}._functional_pil", "adjust_saturation", "enhance.saturation", _BLEND),
    KernelRow("adjust_hue", f"{_V1}._functional_pil", "adjust_hue", "hue.adjust_hue", (_CONVERT,)),
    KernelRow("resized_crop", f"{_V1}.functional", "resized_crop", "resized_crop.version_1", _V1_CROP),
    KernelRow("to_tensor", f"{_V1}.functional", "to_tensor", "to_tensor.to_tensor"),
    KernelRow("pil_to_tensor", f"{_V1}.functional", "pil_to_tensor", "to_tensor.pil_to_tensor"),
    KernelRow("normalize", f"{_V1}._functional_tensor", "normalize", "normalize.normalize"),
    KernelRow("v2 resized_crop", f"{_V2}._geometry", "_resized_crop_image_pil", "resized_crop.version_2", _CROP),
    KernelRow("v2 normalize", f"{_V2}._misc", "normalize_image", "normalize.normalize"),
)
