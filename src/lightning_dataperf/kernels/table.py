"""The functions that kernels replace.

A kernel is a module of this package with two functions:

- `run` takes the library function's arguments and returns its very result. For a call that it does not fully
  understand it returns `None` or raises, having changed nothing, and the library gets that call.
- `examples` yields the arguments of the self-test. They must reach each branch of the library's arithmetic.

A kernel earns its row by being twice as fast as the library, and saving 3% of a recipe in `benchmarks/fast.py`.
"""

from typing import NamedTuple


class Row(NamedTuple):
    """One replaced function."""

    name: str
    """For the user."""
    module: str
    function: str
    kernel: str


TABLE = (
    Row("resize", "PIL.Image", "Image.resize", "resize"),
    Row("affine transform", "PIL.Image", "Image.transform", "affine"),
    Row("flip", "PIL.Image", "Image.transpose", "flip"),
    Row("grayscale", "PIL.Image", "Image.convert", "grey"),
    Row("blend", "PIL.Image", "blend", "blend"),
    Row("Gaussian blur", "PIL.ImageFilter", "GaussianBlur.filter", "blur"),
    Row("3x3 filter", "PIL.ImageFilter", "BuiltinFilter.filter", "convolve"),
    Row("adjust_hue", "torchvision.transforms._functional_pil", "adjust_hue", "hue"),
    Row("to_tensor", "torchvision.transforms.functional", "to_tensor", "to_tensor"),
    Row("normalize", "torchvision.transforms._functional_tensor", "normalize", "normalize"),
    Row("v2 normalize", "torchvision.transforms.v2.functional._misc", "normalize_image", "normalize"),
    Row("v2 to_dtype", "torchvision.transforms.v2.functional._misc", "to_dtype_image", "to_dtype"),
)
