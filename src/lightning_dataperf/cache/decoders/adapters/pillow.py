"""Pillow's JPEG and PNG decoders, and the `convert`, `copy` and `resize` that may follow them.

We replace only the C decoder. Pillow's own `load` still reads the file, fills `info`, raises and closes as it would.
The pixels are then kept out of the image until something asks for them. Until then nobody can have edited them, so
a copy of the image costs nothing, and its `resize` depends on the file alone.
"""

import functools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from PIL import Image

from lightning_dataperf.cache.decoders.adapters import pillow_pixels
from lightning_dataperf.cache.decoders.adapters.pillow_pixels import Pixels, Resize, being_loaded
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_CONVERTIBLE, _TARGETS = ("L", "RGB", "RGBA", "CMYK"), ("L", "RGB", "RGBA")


@labels.hidden
class _Deferred:
    """An image's claim to pixels that nobody has asked for yet."""

    def __init__(self, image: Any, pixels: Pixels) -> None:
        identity = id(image)
        self.image, self.pixels, self.mode = weakref.ref(image, lambda _: _forget(identity)), pixels, image.mode
        self._core: Any = None
        pixels.holders.add(self)

    def take(self) -> Any:
        """The pixels. The image gets them too, unless it has been given others."""
        with self.pixels.lock:
            if self._core is None:
                self._core = self.pixels.take(self.mode, shared=len(self.pixels.holders) > 1)
                self.pixels.holders.discard(self)
            if (image := self.image()) is not None and _deferred.get(id(image)) is self:
                vars(image).setdefault("_im", self._core)
                _forget(id(image))
            return self._core


@labels.hidden
class PixelAccess:
    """What `load` returns. Nearly every caller drops it, so it asks for the pixels only when it is first indexed."""

    def __init__(self, deferred: _Deferred) -> None:
        self._deferred = deferred

    @functools.cached_property
    def _real(self) -> Any:
        return self._deferred.take().pixel_access(0)

    # Properties, so that a loop over the pixels runs no Python code of ours.
    __getitem__ = property(operator.attrgetter("_real.__getitem__"))
    __setitem__ = property(operator.attrgetter("_real.__setitem__"))


_deferred: dict[int, _Deferred] = {}
_latest: deque[int] = deque(maxlen=32)
_deferring = threading.Event()


def install(patches: Patches, image_file: Any) -> None:
    if not isinstance(vars(Image.Image).get("im"), property):
        raise ImportError(f"it needs Pillow 11 or later, and this is {Image.__version__}")
    Image.Image._im = _PixelsOnDemand()  # type: ignore[assignment]
    _deferring.set()
    patches.on_remove(_uninstall)
    patches.wrap(image_file.ImageFile, "load", _load)
    for name, wrapper in (("convert", _convert), ("copy", _copy), ("resize", _resize)):
        patches.wrap(Image.Image, name, wrapper)


@labels.hidden
class _PixelsOnDemand:
    """`Image._im`, which every use of pixels reads. Python asks us only for an image that lacks the attribute."""

    def __get__(self, image: Any, owner: type | None = None) -> Any:
        if image is None:
            return self
        if (deferred := _deferred.get(id(image))) is not None:
            deferred.take()
        try:
            return vars(image)["_im"]
        except KeyError:
            raise AttributeError(f"{type(image).__name__!r} object has no attribute '_im'") from None


@labels.hidden
def _load(inner: Callable[..., Any], image: Any) -> Any:
    if vars(image).get("_im") is None and id(image) not in being_loaded and (deferred := _unedited(image)):
        return PixelAccess(deferred)
    return inner(image)


@labels.hidden
def _copy(inner: Callable[..., Any], image: Any) -> Any:
    if vars(image).get("_im") is None and (deferred := _unedited(image)):
        with deferred.pixels.lock:
            if "_im" not in vars(image):  # Else another thread has just taken the pixels.
                return _derive(image, deferred, inner)
    return inner(image)


@labels.hidden
def _convert(inner: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    if vars(image).get("_im") is None and len(args) + len(kwargs) == 1:
        mode = args[0] if args else kwargs.get("mode")
        if type(mode) is str and mode in _TARGETS and (deferred := _unedited(image)):
            with deferred.pixels.lock:
                if "_im" not in vars(image) and (mode == deferred.mode or _may_change_mode(image, deferred)):
                    return _derive(image, deferred, lambda stand_in: inner(stand_in, mode))
    return inner(image, *args, **kwargs)


@labels.hidden
def _resize(inner: Callable[..., Any], image: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        vars(image).get("_im") is None
        and (resize := _shrinking(image.size, args, kwargs))
        and (deferred := _unedited(image))
    ):
        with deferred.pixels.lock:
            if "_im" not in vars(image) and "transparency" not in image.info:
                core = deferred.pixels.resized(deferred.mode, resize, lambda whole: inner(whole, *args, **kwargs))
                return image._new(core)
    return inner(image, *args, **kwargs)


def _may_change_mode(image: Any, deferred: _Deferred) -> bool:
    """Only once, since two conversions may lose more than one would."""
    return deferred.mode == deferred.pixels.mode and deferred.mode in _CONVERTIBLE and "transparency" not in image.info


def _shrinking(source: tuple[int, int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resize | None:
    """The arguments of a plain resize of the whole picture to fewer pixels. `None` for any other call."""

    def parse(size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Resize | None:
        if type(size) not in (tuple, list) or not (box is None or (type(box) is tuple and box == (0, 0, *source))):
            return None
        width, height = map(operator.index, size)
        if not (width > 0 and height > 0 and width * height < source[0] * source[1]):
            return None
        if reducing_gap is not None and not (type(reducing_gap) in (int, float) and reducing_gap >= 1):
            return None
        return Resize(width, height, None if resample is None else Image.Resampling(resample).value, reducing_gap)

    try:
        return parse(*args, **kwargs)
    except (TypeError, ValueError):
        return None


def _unedited(image: Any) -> _Deferred | None:
    """Loads the image if it is one that we cover. `None` unless its pixels are still the file's and nothing else."""
    if "_im" in vars(image):
        _forget_replaced()
        pillow_pixels.load(image, _defer)
    deferred = _deferred.get(id(image))
    if deferred is None or "_im" in vars(image) or image.palette is not None or vars(image).get("tile"):
        return None
    return deferred if (image.mode, image.size) == (deferred.mode, deferred.pixels.size) else None


def _derive(image: Any, deferred: _Deferred, operation: Callable[[Any], Any]) -> Any:
    """Pillow does the operation on one pixel, so that the result's type and metadata are its own."""
    result = operation(image._new(Image.core.new(image.mode, (1, 1))))
    result._size = image.size
    _defer(result, deferred.pixels)
    return result


def _defer(image: Any, pixels: Pixels) -> None:
    del image._im  # First, or another thread would take it for a replaced one.
    deferred = _deferred[id(image)] = _Deferred(image, pixels)
    _latest.append(id(image))
    if not _deferring.is_set():  # Another thread has ended the cache meanwhile.
        deferred.take()


def _forget(identity: int) -> None:
    """The garbage collector may call this anywhere, so it writes nothing."""
    if (deferred := _deferred.pop(identity, None)) is not None and len(deferred.pixels.holders) == 1:
        deferred.pixels.store_later_if_unused()


def _forget_replaced() -> None:
    """`close` and `thumbnail` replace an image's pixels without asking for them, and expect the old ones freed."""
    for identity in _deferred.keys() & _latest.copy():
        if (deferred := _deferred.get(identity)) and (image := deferred.image()) is not None and "_im" in vars(image):
            _forget(identity)


def _uninstall() -> None:
    _deferring.clear()
    for identity, deferred in _deferred.copy().items():
        if (image := deferred.image()) is not None and "_im" not in vars(image):
            deferred.pixels.is_only_kept = True
            deferred.take()
        _forget(identity)
    delattr(Image.Image, "_im")
