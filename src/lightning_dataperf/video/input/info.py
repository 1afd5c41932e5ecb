"""What the index knows of one video."""

import zlib
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np


class Turn(IntFlag):
    """What makes stored frames upright, in this order. Together these give every rotation and mirror image."""

    TRANSPOSE = 1
    FLIP_ACROSS = 2
    FLIP_DOWN = 4


class Access(IntEnum):
    PACKETS = 0
    """Each packet is one frame, so any decoder can be given a group of them."""
    TIMESTAMPS = 1
    """Some packets show nothing, so frames are known by their timestamps."""
    FROM_START = 2
    """Timestamps cannot be trusted, so frames are counted from the start."""


class Timeline(NamedTuple):
    tick_s: float
    times: np.ndarray
    """In ticks: when each frame is shown, and then when the last one ends."""
    keyframes: np.ndarray
    """Their times."""

    def packed(self) -> bytes:
        steps = np.diff(np.concatenate([[0], self.times, self.keyframes]).astype("<i8"))
        packer = zlib.compressobj(1, wbits=9, memLevel=1)  # Setting up a full-size one takes longer than the work.
        return packer.compress(np.array(self.tick_s, "<f8").tobytes() + steps.tobytes()) + packer.flush()


class Video(NamedTuple):
    frames: int = 0
    height: int = 0
    width: int = 0
    """As stored."""
    codec: str = ""
    turn: int = 0
    rate: float = 0.0
    """Frames a second; 0 if that varies."""
    access: int = Access.PACKETS
    packed: bytes = b""
    fault: str | None = None

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.turn & 1 else (self.height, self.width)

    def timeline(self) -> Timeline:
        data = zlib.decompress(self.packed)
        values = np.cumsum(np.frombuffer(data, "<i8", offset=8))
        return Timeline(float(np.frombuffer(data, "<f8", 1)[0]), values[: self.frames + 1], values[self.frames + 1 :])
