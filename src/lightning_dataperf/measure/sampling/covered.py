"""The library functions that `--cache` and `--fast` replace, so that a forecast can add up the time spent in them."""

import inspect
import operator
import re
from types import CodeType, SimpleNamespace
from typing import Any

from lightning_dataperf.compat.kernel_table import TABLE

DECODERS = {
    "PIL.ImageFile": "load",
    "PIL.WebPImagePlugin": "load",
    "PIL.TiffImagePlugin": "load",
    "torchvision.io.image": "decode_(image|jpeg|png|webp|gif)",
    "torchcodec.decoders._image_decoders": "decode_(image|jpeg|png|webp|gif|avif)",
    "torchcodec.decoders._audio_decoder": "get_all_samples",
    "soundfile": "read",
    "librosa.core.audio": "load",
    "lhotse.audio.source": "load_audio",
}
"""By module: the functions whose results the decode cache keeps."""
C_DECODERS = ("cv2.imread", "cv2.imdecode", "imread", "imdecode")
"""These have no frame, so they are known by the text of the call."""
COMPOSED_DATASET = "monai.data.dataset.Dataset"
"""In this dataset, the decode cache keeps the steps of a `Compose` from `LoadImage` up to the first random one."""
_PART_OF_A_FILE = re.compile(r"\b(start|stop|frames|offset|duration)\s*=")


def decoder(module: str, function: str, call_text: str) -> str | None:
    """A part of an audio file is often chosen at random, and would then never be a hit."""
    if module not in DECODERS or not re.fullmatch(DECODERS[module], function):
        return None
    return (
        None
        if module.startswith(("soundfile", "librosa")) and _PART_OF_A_FILE.search(call_text)
        else f"{module}.{function}"
    )


def kernel(scope: dict[str, Any], code: CodeType) -> str | None:
    """The kernel for this function. `resized_crop` also takes tensors, so only the Pillow resize beneath it counts."""
    for row in TABLE:
        if row.module == scope.get("__name__") and "resized_crop" not in row.name:
            try:
                function = operator.attrgetter(row.function)(SimpleNamespace(**scope))
            except AttributeError:  # The module is still being imported.
                continue
            if getattr(inspect.unwrap(function), "__code__", None) is code:
                return row.name
    return None
