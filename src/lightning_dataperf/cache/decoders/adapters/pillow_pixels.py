"""The pixels of one file that Pillow has loaded: in the cache, freshly decoded, or still to be decoded."""

import io
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from lightning_dataperf.cache.decoders import active, keys
from lightning_dataperf.cache.decoders.adapters.pillow_stream import Stream
from lightning_dataperf.cache.decoders.client import Lookup
from lightning_dataperf.cache.storage import pictures
from lightning_dataperf.cache.storage.entry import Body, Entry
from lightning_dataperf.measure import labels

_CODECS = {
    ("PIL.JpegImagePlugin", "JpegImageFile"): "jpeg",
    ("PIL.MpoImagePlugin", "MpoImageFile"): "jpeg",  # A camera's JPEG with a preview after it.
    ("PIL.PngImagePlugin", "PngImageFile"): "zip",
}
_LIBRARIES = ("jpeglib_version", "libjpeg_turbo_version", "zlib_version")
_VERSION = (Image.__version__, *(getattr(Image.core, name, None) for name in _LIBRARIES))
_LOCAL_FILES = (io.BytesIO, io.BufferedReader)
_WHOLE = "whole"
being_loaded: set[int] = set()
"""The IDs of the images that we have asked Pillow to load, which our wrapper of `load` passes by."""


class Resize(NamedTuple):
    """The arguments of `Image.resize`."""

    width: int
    height: int
    resample: int | None
    reducing_gap: float | None


@labels.hidden
def load(image: Any, defer: Callable[[Any, "Pixels"], None]) -> None:
    """Loads an image that we cover, and has `defer` take its pixels away. Any other image is Pillow's alone."""
    codec, client = _CODECS.get((type(image).__module__, type(image).__name__)), active.client()
    if codec is None or client is None or image._im is not None or image.fp is None or not image.tile:
        return
    # Reading a remote file twice may be slow, and that wait is no CPU time.
    clock = time.thread_time if type(image.fp) in _LOCAL_FILES else time.perf_counter
    lookup = client.lookup((codec, (image.width * image.height).bit_length()), clock)
    if lookup is None or not _is_plain(image, codec) or (key := lookup.key(key_of := _key_function(image))) is None:
        _load_with_pillow(image)
        return
    pixels = Pixels(image, lookup, key)
    if pixels.first is not None:
        pixels.replay_with(image, defer)
    elif lookup.gives_up():
        _load_with_pillow(image)
    elif pixels.decode_with(image, key_of):
        defer(image, pixels)


@labels.hidden
def _load_with_pillow(image: Any) -> None:
    """Pillow allocates the pixels itself, so an error leaves the image as it would without us."""
    being_loaded.add(id(image))
    try:
        image.load()
    finally:
        being_loaded.discard(id(image))


def _is_plain(image: Any, codec: str) -> bool:
    """One still picture, in one piece. Pillow cannot map a 1-bit picture, and those decode quickly."""
    tile = image.tile[0]
    whole = len(image.tile) == 1 and tile[0] == codec and pictures.fills(tile, image.size)
    stock = codec not in Image.DECODERS and not {"load", "load_read", "load_prepare", "load_end"} & set(vars(image))
    return whole and stock and image.mode != "1" and not (codec == "zip" and image.png.im_n_frames)


def _key_function(image: Any) -> Callable[[], bytes]:
    """`draft` changes the size, the mode and `decoderconfig`. A seek in an MPO file changes the tile."""
    settings = (_VERSION, image.mode, image.size, tuple(image.tile[0]), image.decoderconfig, image.decodermaxblock)
    return partial(_key, (*settings, bool(ImageFile.LOAD_TRUNCATED_IMAGES)), image.fp)


def _key(settings: object, file: Any) -> bytes:
    position = file.tell()
    try:
        file.seek(0)
        return keys.of_file(settings, file.read)
    finally:
        file.seek(position)


@labels.hidden
class Pixels:
    """Shared by an image and its unedited copies. What is stored depends on what they ask for first.

    The file's own key leads to that first entry, the whole picture or a resized one. Every entry also says how the
    decoder read the file, so any of them lets `load` skip it. Further entries have keys derived from the file's.
    """

    def __init__(self, image: Any, lookup: Lookup, key: bytes) -> None:
        self.mode, self.size = image.mode, image.size
        self.holders: weakref.WeakSet[object] = weakref.WeakSet()
        """The claims of the images that may still ask."""
        self.is_only_kept = False
        """Set as the cache ends, when the images get their pixels without having asked."""
        self._lookup, self._client, self._key = lookup, lookup.client, key
        self._core: Any = None
        self._locks: dict[int, threading.RLock] = {}
        self._found = self._client.get(key)
        self.first: str | None = self._found.outline["what"] if self._found else None
        self._decode: dict[str, Any] = self._found.outline["decode"] if self._found else {}
        self._decoded = self._whole_is_settled = self._was_resized = self._may_be_stored = False

    @property
    def lock(self) -> threading.RLock:
        """Held around `take` and `resized`. A forked child has its own, as the thread that held ours is gone."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def decode_with(self, image: Any, key_of: Callable[[], bytes]) -> bool:
        """Loads the image with the real decoder. Returns whether the result may be stored."""
        lookup, keys_after = self._lookup, list[bytes | None]()
        wanted = self._client.may_store()
        stream = Stream(image, None, False, lambda: keys_after.append(lookup.key(key_of) if wanted else None))
        self._client.count(misses=1)
        load_began = lookup.clock()
        with stream.in_place_of_decoder(image):
            _load_with_pillow(image)
        decode_s = max(lookup.clock() - load_began - lookup.key_s * wanted, 0.0)
        lookup.settle_miss(decode_s)
        # Bytes that changed meanwhile may have given either picture.
        if stream.succeeded and keys_after == [self._key]:
            self._decode = {"seconds": decode_s, "reads": stream.reads, "digest": stream.digest}
            self._core, self._decoded, self._may_be_stored = image.im, True, True
            lookup.expect_store(decode_s, pictures.size_in_memory(self.mode, *self.size))
        return self._may_be_stored

    def replay_with(self, image: Any, defer: Callable[[Any, "Pixels"], None]) -> None:
        """Loads the image without decoding it."""
        self._core = self._from_cache(_WHOLE) if self.first == _WHOLE else None
        self._stream = Stream(image, self._decode["reads"], self._core is None, lambda: None)
        image.im = self._core if self._core is not None else Image.core.new(image.mode, (1, 1))
        try:
            with self._stream.in_place_of_decoder(image):
                image.load()
        finally:
            if image.tile:  # Reading failed, and Pillow will try again if it is asked to.
                image._im = None
            else:
                self._may_be_stored = True
                defer(image, self)
        self._lookup.settle_hit(self._decode["seconds"])

    def take(self, mode: str, shared: bool) -> Any:
        """The whole picture, for the caller to keep and edit. `shared` says that another image may ask for it too."""
        core = self._whole()
        if not (self.is_only_kept and (self._was_resized or self.first)):
            self._store_whole()
        if mode != self.mode:
            return _image_of(core).convert(mode).im
        if shared and not self._decoded and (mapped := self._from_cache(_WHOLE)) is not None:
            return mapped
        if shared:
            return core.copy()
        self._core = None
        return core

    def resized(self, mode: str, resize: Resize, operation: Callable[[Any], Any]) -> Any:
        """`operation` does the resize on an image."""
        what, lookup = f"{mode} {tuple(resize)}", self._lookup
        looks_fixed, began = self._client.resizes.looks_fixed((self.size, mode), resize), lookup.clock()
        self._was_resized = True
        if (found := self._entry(what)) is not None and (core := self._core_of(found)) is not None:
            lookup.settle(self._decode["seconds"], found.outline["resize_s"] - (lookup.clock() - began))
            return core
        whole, began = _image_of(self._whole()), lookup.clock()
        result = operation(whole if mode == self.mode else whole.convert(mode))
        resize_s, share = lookup.clock() - began, resize.width * resize.height / (self.size[0] * self.size[1])
        if looks_fixed and self._client.resizes.claim_space(self._key, share):
            self._store(what, result, resize_s)
        else:
            self._store_whole()
        return result.im

    def store_later_if_unused(self) -> None:
        """A picture that was decoded and never looked at may be used next time."""
        if self._decoded and not (self._whole_is_settled or self._was_resized):
            self._client.postponed.append(self._store_unused)

    def _store_unused(self) -> None:
        with self.lock:
            if self._core is not None and not self._was_resized:
                self._store_whole()

    def _whole(self) -> Any:
        if self._core is None:
            self._core = self._from_cache(_WHOLE)
        if self._core is None:
            self._core, self._decoded = self._stream.decode_now(), True
            self._may_be_stored = self._stream.succeeded and self._stream.digest == self._decode["digest"]
            if not self.is_only_kept:
                self._client.count(hits=-1, misses=1)
                self._lookup.settle(self._decode["seconds"], -self._decode["seconds"])
        return self._core

    def _from_cache(self, what: str) -> Any:
        return None if (found := self._entry(what)) is None else self._core_of(found)

    def _entry(self, what: str) -> Entry | None:
        """Each call gives memory of its own."""
        if self.first is None:
            return None
        if what == self.first and (found := vars(self).pop("_found", None)) is not None:
            return found  # type: ignore[no-any-return]
        found = self._client.get(self._key_for(what))
        return found if found is not None and found.outline["what"] == what else None

    def _core_of(self, found: Entry) -> Any:
        try:
            return pictures.core_of(found.body, *found.outline["picture"])
        except Exception as error:
            self._client.fail(error)
            return None

    def _store_whole(self) -> None:
        if self._decoded and not self._whole_is_settled:
            self._whole_is_settled = True
            self._store(_WHOLE, _image_of(self._core), 0.0)

    def _store(self, what: str, image: Any, resize_s: float) -> None:
        if self._may_be_stored and self._client.may_store():
            body, cost_s = Body(), resize_s + self._decode["seconds"] * self._decoded
            outline = {"what": what, "cost_s": cost_s, "resize_s": resize_s, "decode": self._decode}
            if self._lookup.store(self._key_for(what), {**outline, "picture": pictures.flatten(image, body)}, body):
                self.first = self.first or what

    def _key_for(self, what: str) -> bytes:
        return self._key if self.first in (None, what) else keys.of_bytes(what, self._key)


def _image_of(core: Any) -> Any:
    return Image.Image()._new(core)
