"""`cv2.imread` and `cv2.imdecode`."""

import os
import stat
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightning_dataperf.cache.decoders import arrays, keys
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_ARRAYS = arrays.ArrayType(lambda result: result if type(result) is np.ndarray else None, lambda array: array)
_DEFAULT_FLAGS = 1  # cv2.IMREAD_COLOR


def install(patches: Patches, cv2: Any) -> None:
    # The build names its codecs' versions. OpenCV's variables set limits on size, and switch formats off.
    variables = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_IO_"))
    version = keys.of_bytes(variables, cv2.getBuildInformation().encode()).hex()
    # The inner module has the C functions even if a library has replaced the public names, as Ultralytics does.
    owner = "cv2:_native." if hasattr(cv2, "_native") else "cv2:"
    for name, wrapper in (("imread", _imread), ("imdecode", _imdecode)):
        patches.wrap_in_modules(owner + name, partial(wrapper, version))


@labels.hidden
def _imread(version: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        path, flags = _imread_arguments(*args, **kwargs)
        status = os.stat(path) if type(flags) is int and isinstance(path, (str, os.PathLike)) else None
    except (TypeError, ValueError, OSError):
        status = None
    if status is None or not stat.S_ISREG(status.st_mode):
        return inner(*args, **kwargs)

    def key() -> bytes:
        with open(path, "rb", buffering=0) as file:
            return keys.of_file(("imread", version, flags, isinstance(path, str)), file.read)

    return arrays.decode(("imread", status.st_size.bit_length()), key, partial(inner, *args, **kwargs), _ARRAYS)


@labels.hidden
def _imdecode(version: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        data, flags = _imdecode_arguments(*args, **kwargs)
    except TypeError:
        data = flags = None
    if not (type(flags) is int and isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.flags.c_contiguous):
        return inner(*args, **kwargs)
    key = partial(keys.of_bytes, ("imdecode", version, flags, data.shape), data)
    return arrays.decode(("imdecode", data.size.bit_length()), key, partial(inner, *args, **kwargs), _ARRAYS)


def _imread_arguments(filename: Any, flags: Any = _DEFAULT_FLAGS) -> tuple[Any, Any]:
    return filename, flags


def _imdecode_arguments(buf: Any, flags: Any) -> tuple[Any, Any]:
    return buf, flags
