"""`soundfile.read`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lightning_dataperf.cache.decoders import audio
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches


def install(patches: Patches, soundfile: Any) -> None:
    audio.replace(patches, soundfile, "read", partial(_read, audio.libsndfile_version()))


@labels.hidden
def _read(version: object, call: Callable[[], Any], /, file: Any, start: Any, stop: Any, **options: Any) -> Any:
    """An array in `out` cannot be part of a key, so such a call goes to the library."""
    frames = options.pop("frames")
    if not all(isinstance(each, (int, np.integer)) for each in (start, frames, 0 if stop is None else stop)):
        return call()
    if stop is not None and frames != -1:
        return call()
    length = frames if stop is None else int(stop) - int(start)
    return audio.read("soundfile", version, file, call, {**options, "has_stop": stop is not None}, (start, length))
