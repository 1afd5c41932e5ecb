"""`librosa.load`, with its resampling. Where it falls back on audioread it warns, so that result is never stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.cache.decoders import audio, versions
from lightning_dataperf.measure import labels
from lightning_dataperf.process.patches import Patches


def install(patches: Patches, module: Any) -> None:
    libraries = versions.installed("librosa", "numpy", "resampy", "samplerate", "scipy", "soxr")
    audio.replace(patches, module, "load", partial(_load, (libraries, audio.libsndfile_version())))


@labels.hidden
def _load(
    version: object, call: Callable[[], Any], /, path: Any, sr: Any, offset: Any, duration: Any, **options: Any
) -> Any:
    return audio.read("librosa", version, path, call, options, (offset, duration), sr)
