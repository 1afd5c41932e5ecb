"""Loading a batch's audio into one padded array, with one channel for each cut."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_EXACT_SUFFIXES, _EXACT_HEADERS = (".wav", ".flac"), (b"RIFF", b"fLaC")


class _FileSegment(NamedTuple):
    """The samples of a cut within a mono WAV or FLAC file, which can be read without lhotse."""

    file: str | bytes
    """Its path, or its contents."""
    rate: int
    first: int
    length: int


def load_padded(cuts: Sequence[Any]) -> tuple[np.ndarray, list[int]]:
    """lhotse takes longer to choose a decoder than to read a short file, so plain ones go straight into the batch."""
    parts = [_segment_of(cut) or _through_lhotse(cut) for cut in cuts]
    lengths = [part.length if isinstance(part, _FileSegment) else len(part) for part in parts]
    padded = np.zeros((len(cuts), max(lengths)), np.float32)
    for cut, part, row, length in zip(cuts, parts, padded, lengths, strict=True):
        if not isinstance(part, _FileSegment):
            row[:length] = part
        elif not _read_into(row[:length], part):
            row[:length] = _through_lhotse(cut)
    return padded, lengths


def _through_lhotse(cut: Any) -> np.ndarray:
    channels = cut.load_audio()
    signal: np.ndarray = channels[0] if len(channels) == 1 else channels.mean(axis=0)
    return signal


def _segment_of(cut: Any) -> _FileSegment | None:
    from lhotse import MonoCut
    from lhotse.audio.backend import CompositeAudioBackend, get_current_audio_backend
    from lhotse.utils import compute_num_samples

    recording = cut.recording if type(cut) is MonoCut else None
    if recording is None or recording.transforms or len(recording.sources) != 1:
        return None
    source, rate = recording.sources[0], recording.sampling_rate
    if source.type == "memory":
        plain = source.source[:4] in _EXACT_HEADERS
    else:
        plain = source.type == "file" and str(source.source).endswith(_EXACT_SUFFIXES)
    if not plain or source.channels != [cut.channel] or type(get_current_audio_backend()) is not CompositeAudioBackend:
        return None
    return _FileSegment(
        source.source, rate, compute_num_samples(cut.start, rate), compute_num_samples(cut.duration, rate)
    )


def _read_into(row: np.ndarray, segment: _FileSegment) -> bool:
    """False if the file differs from its manifest. lhotse then corrects for that, or says what is wrong."""
    import soundfile

    source = io.BytesIO(segment.file) if isinstance(segment.file, bytes) else segment.file
    with contextlib.suppress(OSError, RuntimeError), soundfile.SoundFile(source) as file:
        if file.channels == 1 and file.samplerate == segment.rate and 0 <= segment.first <= file.frames - len(row):
            file.seek(segment.first)
            return len(file.read(out=row)) == len(row)
    return False
