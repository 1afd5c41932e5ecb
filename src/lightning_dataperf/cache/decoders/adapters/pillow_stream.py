"""A stand-in for Pillow's C decoder, which Pillow's `load` feeds with the file's compressed data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import xxhash
from PIL import Image

from lightning_dataperf.measure import labels


@labels.hidden
class Stream:
    """On a miss it passes the data to the real decoder. On a hit it only takes as many reads as that decoder took."""

    pulls_fd = False

    def __init__(self, image: Any, replayed_reads: int | None, keep_data: bool, at_end: Callable[[], None]) -> None:
        """With `keep_data`, a replayed stream can still be decoded later. `at_end` runs while the file is open."""
        self.reads, self.succeeded = 0, False
        self._mode, self._size, self._tile = image.mode, image.size, image.tile[0]
        self._replayed_reads, self._keep_data, self._at_end = replayed_reads, keep_data, at_end
        self._arguments: tuple[Any, ...] = ()
        self._decoder: Any = None
        self._data: list[bytes] = []
        self._digest, self._unconsumed = xxhash.xxh3_128(), 0

    @property
    def digest(self) -> str:
        """Of the data that was really decoded."""
        return self._digest.hexdigest()

    @contextlib.contextmanager
    def in_place_of_decoder(self, image: Any) -> Iterator[None]:
        name = f"dataperf-{id(self)}"
        Image.register_decoder(name, self._open)  # type: ignore[arg-type]
        image.tile = [self._tile._replace(codec_name=name)]
        try:
            yield
        finally:
            del Image.DECODERS[name]
            self._at_end = lambda: None  # It refers to the file.
            if image.tile:
                image.tile = [self._tile]

    def decode_now(self) -> Any:
        """The pixels of a replayed stream."""
        core, left = Image.core.new(self._mode, self._size), b""
        self._replayed_reads, self._digest = None, xxhash.xxh3_128()
        self._open(self._mode, *self._arguments).setimage(core, self._tile.extents)
        try:
            for data in self._data:
                consumed, _ = self.decode(left := left + data)
                if consumed < 0:
                    break
                left = left[consumed:]
        finally:
            self.cleanup()
        return core

    def setimage(self, core: Any, extents: Any) -> None:
        if self._decoder is not None:
            self._decoder.setimage(core, extents)

    def decode(self, data: bytes) -> tuple[int, int]:
        """The number of bytes consumed, or -1 at the end; and an error code, which is negative for an error."""
        self.reads += 1
        if self._decoder is None:
            if self._keep_data:
                self._data.append(data)
            return -1 if self.reads == self._replayed_reads else len(data), 0
        self._digest.update(memoryview(data)[self._unconsumed :])
        consumed, error = self._decoder.decode(data)
        self.succeeded, self._unconsumed = consumed < 0 <= error, len(data) - consumed
        return consumed, error

    def cleanup(self) -> None:
        if self._decoder is not None:
            self._decoder.cleanup()
            self._decoder = None
            self._at_end()

    def _open(self, mode: str, *arguments: Any) -> "Stream":
        self._arguments, self.reads, self._unconsumed = arguments, 0, 0
        if self._replayed_reads is None:
            self._decoder = Image._getdecoder(mode, self._tile.codec_name, arguments)
        return self
