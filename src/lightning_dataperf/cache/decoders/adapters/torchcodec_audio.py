"""torchcodec's `AudioDecoder`, as it decodes a whole file. Hugging Face's `Audio` is a subclass of it.

What a decoder returns depends on what it has read before. So the number of earlier reads is part of the key, and the
reads that hits have skipped are made up for before the decoder next does any work.
"""

import dataclasses
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.cache.decoders import calls, sources, versions
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_SUFFIXES = (".aac", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".webm")
"""FFmpeg also opens playlists, which name other files."""
_CACHED_READS = 2


@dataclasses.dataclass
class _History:
    """A decoder that has so far only been asked for the whole file."""

    source: sources.EncodedInput
    settings: object
    reads: int = 0
    decoded: int = 0

    def catch_up(self, read_all: Callable[[], object]) -> None:
        while self.decoded < self.reads:
            read_all()
            self.decoded += 1


_histories: dict[int, _History] = {}
"""By the decoder's `id`, while it lives."""


def install(patches: Patches, torchcodec: Any) -> None:
    if torchcodec.ffmpeg_major_version is not None:
        version = versions.installed("torchcodec"), torchcodec._core.get_ffmpeg_library_versions()
        decoder = torchcodec.decoders.AudioDecoder
        patches.wrap(decoder, "__init__", partial(_open, version))
        patches.wrap(decoder, "get_samples_played_in_range", partial(_read, torchcodec.AudioSamples))
        patches.on_remove(_histories.clear)


@labels.hidden
def _open(version: object, inner: Callable[..., None], decoder: Any, /, *args: Any, **kwargs: Any) -> None:
    options = dict(kwargs)
    file = args[0] if len(args) == 1 else options.pop("source", None)
    suffix = os.path.splitext(file)[1] if isinstance(file, (str, os.PathLike)) else ""
    source = sources.pinned(file) if suffix.lower() in _SUFFIXES else None
    source = sources.of_bytes(file) if type(file) is bytes else source
    _histories.pop(id(decoder), None)
    inner(decoder, *args, **kwargs)
    if source is not None and all(option is None or type(option) is int for option in options.values()):
        _histories[id(decoder)] = _History(source, ("torchcodec audio", version, suffix, sorted(options.items())))
        weakref.finalize(decoder, _histories.pop, id(decoder), None)


@labels.hidden
def _read(samples_type: type, inner: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    call, read_all = partial(inner, decoder, *args, **kwargs), partial(inner, decoder)
    # Hugging Face asks for an empty range to learn the sampling rate, which reads nothing.
    if (history := _histories.get(id(decoder))) is None or (args == (0, 0) and not kwargs):
        return call()
    del _histories[id(decoder)]  # After any other read, or one that fails, the decoder is on its own.
    if args or kwargs or history.reads >= _CACHED_READS:
        history.catch_up(read_all)
        return call()

    def compute() -> dict[str, Any]:
        history.catch_up(read_all)
        history.decoded += 1
        return dict(vars(call()))

    fields = calls.cached("torchcodec audio", (history.settings, history.reads), [history.source], compute)
    history.reads += 1
    _histories[id(decoder)] = history
    return samples_type(**fields)
