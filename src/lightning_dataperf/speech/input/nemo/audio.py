"""Finding a NeMo row's audio and reading its header. This is done for a batch's cuts, and never at set-up."""

import contextlib
import io
import os
from typing import IO, Any

from lightning_dataperf.speech.input import tags
from lightning_dataperf.speech.input.cut_source import EntryOptions
from lightning_dataperf.speech.input.nemo import channels, manifest
from lightning_dataperf.speech.input.nemo.manifest import NemoRow
from lightning_dataperf.speech.input.paths import located
from lightning_dataperf.util.log import describe

_FAULT = "dataperf_unreadable"


def from_file(row: NemoRow, folder: str, entry: EntryOptions | None) -> Any:
    """The rate, channels and length are the file's own, whatever the row says."""
    from lhotse import AudioSource, Recording

    path = located(row.path, folder)
    try:
        if "://" in path:
            recording = Recording.from_bytes(
                AudioSource("url", [0], path)._prepare_for_reading(0, None).read(), row.path
            )
        elif os.path.exists(path):
            recording = Recording.from_file(path, row.path)
        else:
            hint = ". For a tarred set, name the tars in an `input_cfg`" if "shard_id" in row.custom else ""
            beside = "" if os.path.isabs(path) else f", in {folder} or in the working directory"
            return unreadable(row, entry, f"{path} does not exist{beside}{hint}")
    except Exception as error:
        return unreadable(row, entry, f"{path}: {decoder_fault(error)}")
    return _within(row, recording, row.offset or 0.0, entry)


def from_member(row: NemoRow, member: IO[bytes], tar: str, entry: EntryOptions | None) -> Any:
    from lhotse import Recording

    part = None if row.offset is None else _segment(member, row.offset, row.duration)
    member.seek(0)
    try:
        recording = Recording.from_bytes(part or member.read(), row.id if part else row.path)
    except Exception as error:
        return unreadable(row, entry, f"{row.path} in {tar}: {decoder_fault(error)}")
    return _within(row, recording, 0.0 if part else row.offset or 0.0, entry)


def fault_of(cut: Any) -> str | None:
    """Why a cut's audio could not be opened. The cut carries it, so that `on_error` applies wherever it was read."""
    fault: str | None = (vars(cut).get("custom") or {}).get(_FAULT)
    return fault


def decoder_fault(error: Exception) -> str:
    """lhotse tries each of its decoders, and lists their errors after a line of its own."""
    lines = describe(error).splitlines()
    return next((line for line in lines if line.startswith("Exception #")), lines[0]).rpartition(">): ")[2][:300]


def locate_files(cut: Any, folder: str) -> None:
    """In an `input_cfg`, a lhotse cut's relative paths start where a NeMo row's do."""
    for part in tags.parts_of(cut):
        for value in (*vars(part).values(), *(part.custom or {}).values()):
            stored = getattr(value, "array", value)
            if getattr(stored, "storage_path", None):
                stored.storage_path = located(stored.storage_path, folder)
            for source in getattr(value, "sources", ()):
                source.source = located(source.source, folder) if source.type == "file" else source.source


def _segment(member: IO[bytes], offset: float, duration: float) -> bytes | None:
    """Only the row's part of what may be hours of audio, as a WAV file. `None` if libsndfile cannot read that."""
    import soundfile
    from lhotse.utils import compute_num_samples

    with contextlib.suppress(RuntimeError), soundfile.SoundFile(member) as file:
        file.seek(compute_num_samples(offset, file.samplerate))
        samples, part = file.read(compute_num_samples(duration, file.samplerate), "float32"), io.BytesIO()
        soundfile.write(part, samples, file.samplerate, "FLOAT", format="WAV")
        return part.getvalue() if len(samples) else None
    return None


def _within(row: NemoRow, recording: Any, start: float, entry: EntryOptions | None) -> Any:
    """Manifests round their durations, so a row may end a little past its audio."""
    from lhotse.audio import get_audio_duration_mismatch_tolerance

    duration = min(row.duration, recording.duration - start)
    if duration <= 0 or row.duration - duration > get_audio_duration_mismatch_tolerance():
        return unreadable(row, entry, f"{row.path} has only {max(duration, 0):g} s of the row's {row.duration:g} s")
    if (selector := row.custom.get(channels.FIELD)) is None and entry is not None:
        selector = entry.tags.get(channels.FIELD)
    try:
        if selector == channels.AVERAGE and recording.num_channels > 1:
            recording, start = channels.averaged(recording, start, duration), 0.0
        chosen = channels.selected(recording, selector)
    except Exception as error:
        return unreadable(row, entry, f"{row.path}: {decoder_fault(error)}")
    return manifest.cut_of(row, recording, chosen, start, duration, entry)


def unreadable(row: NemoRow, entry: EntryOptions | None, fault: str) -> Any:
    cut = manifest.unopened_cut(row, row.path, entry)
    cut.recording, cut.custom[_FAULT] = None, fault
    return cut
