"""What the index knows of one video."""

import zlib
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np

_CHECKED = b"keys"
"""Ends `packed` if each keyframe was checked to need no earlier parameter set. Release 0.3.0 did not check."""


class Orientation(IntFlag):
    """The operations that make stored frames upright, in this order. They cover every rotation and mirror image."""

    TRANSPOSE = 1
    FLIP_ACROSS = 2
    FLIP_DOWN = 4


class Access(IntEnum):
    """How a video's frames can be found."""

    PACKETS = 0
    """Each packet is one frame, so any decoder can be given a group of them."""
    TIMESTAMPS = 1
    """Some packets show nothing, so frames are known by their timestamps."""
    FROM_START = 2
    """Timestamps cannot be trusted, so frames are counted from the start."""


class FrameTimes(NamedTuple):
    """In ticks: when each frame is shown and the last one ends (`times`), and when each keyframe is shown."""

    tick_s: float
    times: np.ndarray
    keyframes: np.ndarray

    def packed(self) -> bytes:
        steps = np.diff(np.concatenate([[0], self.times, self.keyframes]).astype("<i8"))
        packer = zlib.compressobj(1, wbits=9, memLevel=1)  # Setting up a full-size one takes longer than the work.
        return packer.compress(np.array(self.tick_s, "<f8").tobytes() + steps.tobytes()) + packer.flush() + _CHECKED


class Video(NamedTuple):
    """One entry of the index. `height` and `width` are as stored, and `fault` says why a file is unusable."""

    frames: int = 0
    height: int = 0
    width: int = 0
    codec: str = ""
    turn: int = 0
    """An `Orientation`."""
    rate: float = 0.0
    """Frames a second; 0 if that varies."""
    access: int = Access.PACKETS
    packed: bytes = b""
    """zlib of `FrameTimes`, little-endian: `tick_s` (f64), then the differences (i64) of the rest. Then `_CHECKED`."""
    fault: str | None = None

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.turn & 1 else (self.height, self.width)

    @property
    def has_checked_keyframes(self) -> bool:
        return self.packed.endswith(_CHECKED)

    def timeline(self) -> FrameTimes:
        data = zlib.decompress(self.packed.removesuffix(_CHECKED))
        values = np.cumsum(np.frombuffer(data, "<i8", offset=8))
        return FrameTimes(float(np.frombuffer(data, "<f8", 1)[0]), values[: self.frames + 1], values[self.frames + 1 :])
