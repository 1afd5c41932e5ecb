"""How large a sample is once decoded, from the pictures and arrays that the loading code holds."""

import contextlib
import sys
from types import FrameType

from lightning_dataperf.measure.sampling.frames import variables

_MAX_BYTES = 1 << 29  # More than this is the dataset, not a sample.


def decoded_bytes(frames: list[FrameType]) -> int:
    """Each frame's largest counts, so that two pictures of a pair add up, and the steps of a transform do not."""
    largest = {}
    for frame in frames:
        if sizes := [(size, id(value)) for value in list(variables(frame).values()) if (size := _size(value))]:
            size, identity = max(sizes)
            largest[identity] = size
    return sum(largest.values())


def _size(value: object) -> int:
    size, kind, pillow = 0, type(value), sys.modules.get("PIL.Image")
    with contextlib.suppress(Exception):  # The other thread may be half-way through making it.
        if (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor")):
            size = value.nbytes  # type: ignore[attr-defined]
        elif pillow is not None and issubclass(kind, pillow.Image):
            size = value.width * value.height * len(value.getbands())  # type: ignore[attr-defined]
    return size if size <= _MAX_BYTES else 0
