"""A row of a NeMo manifest: what the index needs of it, and its lhotse cut."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from lightning_dataperf.speech.input import rows
from lightning_dataperf.speech.input.cut_source import NO_ENTRY, EntryOptions
from lightning_dataperf.speech.input.nemo import channels
from lightning_dataperf.speech.input.rows import CutFacts, MalformedCut

OWN_FIELDS = ("audio_filepath", "duration", "offset", "sampling_rate", "sample_rate", "_skipme")
"""Every other field of a row is a custom field of its cut."""
LOADING_FIELDS = (channels.FIELD, "validation_status", "alt_text")
"""The custom fields that change which cuts NeMo makes of a row."""
_ASSUMED_RATE = 16_000


class NemoRow(NamedTuple):
    """A checked row. `offset` and `rate` are `None` where it does not give them."""

    path: str
    duration: float
    offset: float | None
    rate: int | None
    custom: dict[str, Any]
    text: str | None = None
    """Its transcript, once that has been read."""

    @property
    def id(self) -> str:
        return _id(self.path, self.offset, self.duration) + channels.id_suffix(self.custom.get(channels.FIELD))


def is_row(fields: dict[str, Any]) -> bool:
    """No lhotse cut has this field."""
    return "audio_filepath" in fields


def parse(fields: dict[str, Any]) -> NemoRow:
    path, duration, offset = fields["audio_filepath"], fields.get("duration"), fields.get("offset")
    rate = fields.get("sampling_rate") or fields.get("sample_rate")
    if not isinstance(path, str) or not path:
        raise MalformedCut(f"its `audio_filepath` must be the path of one file; got {path!r:.100}.")
    if not rows.is_seconds(duration):
        raise MalformedCut(f"the NeMo row needs a `duration` in seconds; got {duration!r:.100}. Fix or remove it.")
    if offset is not None and not rows.is_seconds(offset):
        raise MalformedCut(f"its `offset` must be in seconds, 0 or more; got {offset!r:.100}. Fix or remove it.")
    if rate is not None and not (rows.is_seconds(rate) and rate == int(rate) < 1 << 31):
        raise MalformedCut(f"its `sampling_rate` must be a whole number; got {rate!r:.100}. Fix or remove it.")
    if fault := channels.fault(fields.get(channels.FIELD)):
        raise MalformedCut(fault)
    if fields.get("alt_text") is not None:
        raise MalformedCut("`alt_text` is not supported. Write a row for each of its texts, or rename the field.")
    custom = {name: value for name, value in fields.items() if name not in OWN_FIELDS}
    return NemoRow(path, float(duration), offset, rate and int(rate), custom)  # type: ignore[arg-type]


def facts(fields: dict[str, Any], field: str | None) -> CutFacts:
    if fields.get("_skipme"):
        return "", 0.0, rows.SKIPPED, rows.NO_LABEL
    if fields.get("validation_status") not in (None, "pass"):
        return "", 0.0, rows.NOT_PASSED, rows.NO_LABEL
    row = parse(fields)
    label = rows.as_label(fields.get("lang") if field == "language" else None) or rows.as_label(fields.get(field or ""))
    return row.id, row.duration, row.rate or rows.UNKNOWN_RATE, label if field else rows.NO_LABEL


def columns(texts: Sequence[bytes], field: str | None) -> list[list[Any]]:
    """The columns of `facts`, quickly. Raises msgspec's error unless every text is an ordinary row."""
    found = list(map(_decoder(field).decode, texts))
    ids = [row.path if row.offset is None else _id(row.path, row.offset, row.duration) for row in found]
    rates = [rows.SKIPPED if row.skip else row.sampling_rate or row.sample_rate or rows.UNKNOWN_RATE for row in found]
    labels = [None if row.skip else row.label for row in found] if field else [rows.NO_LABEL] * len(found)
    if not all(type(label) is str and label.strip() for label in set(labels)) and field:
        others = (None if row.skip else getattr(row, "language", None) for row in found)
        labels = [rows.as_label(label) or rows.as_label(other) for label, other in zip(labels, others, strict=True)]
    return [ids, [row.duration for row in found], rates, labels]


def cut_of(
    row: NemoRow, recording: Any, chosen: list[int], start: float, duration: float, entry: EntryOptions | None
) -> Any:
    from lhotse import MonoCut, MultiCut, SupervisionSegment

    kind, channel = (MonoCut, chosen[0]) if len(chosen) == 1 else (MultiCut, chosen)
    supervision = SupervisionSegment(row.id, recording.id, 0.0, duration, channel, row.text)
    supervision.language = rows.as_label(row.custom.get((entry or NO_ENTRY).lang_field)) or None
    return kind(row.id, start, duration, channel, [supervision], recording=recording, custom=row.custom)


def unopened_cut(row: NemoRow, path: str, entry: EntryOptions | None) -> Any:
    """From the row alone. As in NeMo, it has one channel, and 16 kHz unless the row says otherwise."""
    from lhotse import AudioSource, Recording
    from lhotse.utils import compute_num_samples

    start, rate = row.offset or 0.0, row.rate or _ASSUMED_RATE
    source, end = AudioSource("url" if "://" in path else "file", [0], path), start + row.duration
    recording = Recording(row.path, [source], rate, compute_num_samples(end, rate), end)
    return cut_of(row, recording, [0], start, row.duration, entry)


def _id(path: str, offset: float | None, duration: float) -> str:
    return path if offset is None else f"{path}-{round(offset * 100):06d}-{round(duration * 100):06d}"


@functools.cache
def _decoder(field: str | None) -> "msgspec.json.Decoder[Any]":
    seconds = Annotated[float, msgspec.Meta(ge=0, le=rows.MAX_SECONDS)]
    rate = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    fields: list[Any] = [("path", Annotated[str, msgspec.Meta(min_length=1)]), ("duration", seconds)]
    optional = {"offset": seconds, "sampling_rate": rate, "sample_rate": rate, "skip": bool | int | str}
    optional |= dict.fromkeys(["label", "language"] if field == "language" else ["label"], str | int)
    fields += [(name, kind | None, None) for name, kind in optional.items()]
    fields += [(channels.FIELD, None, None), ("alt_text", None, None)]
    fields += [("validation_status", Literal["pass"] | None, None)]
    names = {"path": "audio_filepath", "skip": "_skipme", "label": "lang" if field == "language" else field or ""}
    return msgspec.json.Decoder(msgspec.defstruct("NemoFacts", fields, rename=names, gc=False))
