"""lhotse's `Recording.load_audio`, up to and including a resampling that comes first.

lhotse's own method still runs, on a copy of the recording whose sources read from the cache. So it still works out the
offsets, applies the later transforms, which may be random, and checks the length.
"""

import contextlib
import copy
import io
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lhotse.audio import AudioSource, Recording, backend, get_audio_duration_mismatch_tolerance
from lhotse.augmentation import AudioTransform, Resample
from lhotse.augmentation import torchaudio as resampling

from lightning_dataperf.cache.decoders import audio, versions
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches

_LIBRARIES = versions.installed("lhotse", "numpy", "scipy", "torch", "torchaudio"), audio.libsndfile_version()
_HAS_TORCHAUDIO = resampling.is_torchaudio_available()
_thread = threading.local()


def install(patches: Patches, lhotse: Any) -> None:
    patches.wrap(Recording, "load_audio", _load_audio)
    patches.wrap(backend.LibsndfileBackend, "read_audio", _note_libsndfile)


@labels.hidden
def _load_audio(inner: Callable[..., Any], recording: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(Exception):  # lhotse says what is wrong with such a recording.
        recording = _with_cached_sources(recording, args[0] if args else kwargs.get("channels"))
    return inner(recording, *args, **kwargs)


@labels.hidden
def _note_libsndfile(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """lhotse's other backends end in programs and libraries whose versions we do not know."""
    result = inner(*args, **kwargs)
    _thread.used_libsndfile = True
    return result


def _with_cached_sources(recording: Any, channels: Any) -> Any:
    current = backend.get_current_audio_backend()
    backends = [type(each) for each in (current, *getattr(current, "backends", ()))]
    if recording.has_video or any(kind.__module__ != backend.__name__ for kind in backends):
        return recording
    if not all(type(source) is AudioSource and source.type in ("file", "memory") for source in recording.sources):
        return recording
    version = _LIBRARIES, [kind.__name__ for kind in backends], get_audio_duration_mismatch_tolerance()
    twin = copy.copy(recording)
    twin.sources = [_CachedSource(source, version) for source in recording.sources]
    if len(twin.sources) == 1 and type(channels) in (type(None), int, list, tuple) and (step := _resample(recording)):
        twin.sources[0].resample(step, [channels] if type(channels) is int else channels)
        twin.transforms = [_DoneResample(recording.transforms[0], step), *recording.transforms[1:]]
    return twin


def _resample(recording: Any) -> Any:
    first = recording.transforms[0] if recording.transforms else None
    if type(first) is dict and first["name"] == "Resample":
        first = AudioTransform.from_dict(first)
    by_sox = getattr(resampling, "get_current_resampling_backend", str)() == "sox"
    return first if type(first) is Resample and not by_sox else None


def _resampler_threads() -> str | None:
    """With torchaudio installed, lhotse resamples by a convolution whose last bits may depend on these."""
    return f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()}" if _HAS_TORCHAUDIO else None


class _StandIn:
    """lhotse's errors quote the recording, so this shows as what it stands for."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __repr__(self) -> str:
        return repr(self._original)


class _DoneResample(_StandIn, AudioTransform):  # type: ignore[misc]
    """A resampling that the source has already done. It still takes part in working out the offsets."""

    def __init__(self, original: Any, step: Any) -> None:
        super().__init__(original)
        self.reverse_timestamps = step.reverse_timestamps

    def __call__(self, samples: Any, sampling_rate: int) -> Any:
        return samples


del AudioTransform.KNOWN_TRANSFORMS[_DoneResample.__name__]  # lhotse lists every subclass, for manifests.


@labels.hidden
class _CachedSource(_StandIn):
    """A source whose samples are cached."""

    has_video = False

    def __init__(self, source: Any, version: object) -> None:
        super().__init__(source)
        self.channels, self._version, self._dropped = source.channels, version, list[int]()
        self._step: Any = None

    def resample(self, step: Any, channels: Any) -> None:
        """From now on it gives only these channels, already resampled."""
        self._step = step
        if channels is not None:
            self._dropped = [row for row, channel in enumerate(self.channels) if channel not in channels]
            self.channels = [channel for channel in self.channels if channel in channels]

    def load_audio(self, offset: Any = 0.0, duration: Any = None, **options: Any) -> Any:
        source, step = self._original, self._step

        def compute() -> Any:
            _thread.used_libsndfile = False
            samples = source.load_audio(offset=offset, duration=duration, **options)
            if step is None:
                return samples
            return step(np.vstack([np.delete(samples, self._dropped, axis=0) if self._dropped else samples]))

        in_memory = source.type == "memory" and type(source.source) is bytes
        settings = {"type": source.type, "dropped": str(self._dropped)}
        if step is not None:
            settings.update(rate=step.source_sampling_rate, threads=_resampler_threads())
        return audio.read(
            "lhotse",
            self._version,
            io.BytesIO(source.source) if in_memory else source.source,
            compute,
            settings,
            (offset, duration),
            step and step.target_sampling_rate,
            lambda: _thread.used_libsndfile,
        )
