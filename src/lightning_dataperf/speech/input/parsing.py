"""Parsing a cut's JSON: quickly into the few fields that planning needs, or into a whole lhotse cut."""

import contextlib
import functools
import json
from collections.abc import Sequence
from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from lightning_dataperf.speech.input import rows
from lightning_dataperf.speech.input.nemo import manifest
from lightning_dataperf.speech.input.rows import CutFacts, LabelNumbers, MalformedCut
from lightning_dataperf.util.log import describe

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SUPERVISION_FIELDS = ("language", "speaker", "gender")
_NOT_UTF8 = "it is not UTF-8. Save the file as UTF-8."
_NOT_CUTS = {"sources": "a recording", "recording_id": "a supervision"}
_OTHER_PATH_FIELDS = ("audio_filename", "video_filepath", "video_filename", "feature_filepath", "feature_file")


def fields_of(text: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text)
    except _DECODE_ERRORS:
        try:
            fields = json.loads(text.decode())  # It takes NaN, which Python writes, and says where a fault is.
        except json.JSONDecodeError as error:
            raise MalformedCut(f"it is not JSON ({error.msg}, column {error.colno}). Write one cut a line.") from None
        except UnicodeDecodeError:
            raise MalformedCut(_NOT_UTF8) from None
        except RecursionError:
            raise MalformedCut("it is nested too deeply to be a cut. Remove it.") from None
    if not isinstance(fields, dict):
        raise MalformedCut(f"it holds a {type(fields).__name__}, not a cut. Write one cut a line.")
    return fields


def cut_of(fields: dict[str, Any]) -> Any:
    from lhotse.cut.set import deserialize_cut

    name = f"cut {fields['id']!r:.100}" if "id" in fields else "the cut"
    if "type" not in fields:
        if what := next((what for field, what in _NOT_CUTS.items() if field in fields), None):
            raise MalformedCut(f"it is {what}, not a cut. Make cuts with `CutSet.from_manifests(...)` and save those.")
        if other := next((field for field in _OTHER_PATH_FIELDS if field in fields), None):
            raise MalformedCut(f"`{other}` is not supported. Name the row's audio with `audio_filepath`.")
        raise MalformedCut(f'{name} has no "type", as a lhotse cut does, and no "audio_filepath", as a NeMo row does.')
    try:
        cut = deserialize_cut(fields)
    except Exception as error:
        raise MalformedCut(f"lhotse cannot read {name} ({describe(error)}). Fix or remove it.") from None
    if fault := rows.start_fault(cut):
        raise MalformedCut(fault)
    return cut


def is_stored(field: str) -> bool:
    """Whether a field can be read straight from the JSON. Others are computed by lhotse's classes."""
    from lhotse import MonoCut, MultiCut, SupervisionSegment

    kinds = (MonoCut, MultiCut, SupervisionSegment)
    built_in = any(hasattr(kind, field) or field in kind.__dataclass_fields__ for kind in kinds)
    return field in _SUPERVISION_FIELDS or not (built_in or field in manifest.OWN_FIELDS + manifest.LOADING_FIELDS)


def parse(texts: Sequence[bytes], field: str | None, labels: LabelNumbers) -> np.ndarray:
    """A typed decoder reads ordinary cuts twenty times faster than lhotse does. Anything else goes through lhotse."""
    decode = decoder(field).decode
    _check_encoding(texts)
    try:
        cuts = list(map(decode, texts))
    except _DECODE_ERRORS:
        with contextlib.suppress(*_DECODE_ERRORS):
            return rows.tabulate(manifest.columns(texts, field), labels)
        facts = (_facts(texts, number, field) for number in range(len(texts)))
        return rows.tabulate(zip(*facts, strict=True), labels)
    rates = [cut.recording.sampling_rate if cut.recording else 0 for cut in cuts]
    return rows.tabulate(
        ([cut.id for cut in cuts], [cut.duration for cut in cuts], rates, _labels(cuts, field)), labels
    )


def _check_encoding(texts: Sequence[bytes]) -> None:
    """The typed decoders do not look inside the fields that they skip."""
    try:
        b"".join(texts).decode()
    except UnicodeDecodeError as error:
        fault = MalformedCut(_NOT_UTF8)
        fault.number = int(np.cumsum(list(map(len, texts))).searchsorted(error.start, "right"))
        raise fault from None


def _facts(texts: Sequence[bytes], number: int, field: str | None) -> CutFacts:
    with contextlib.suppress(*_DECODE_ERRORS):
        cut = decoder(field).decode(texts[number])
        return cut.id, cut.duration, cut.recording.sampling_rate if cut.recording else 0, _label(cut, field)
    try:
        if manifest.is_row(fields := fields_of(texts[number])):
            return manifest.facts(fields, field)
        cut = cut_of(fields)
        try:
            facts = rows.facts_of(cut, field)
            np.uint32(rows.rate_of(cut))  # The sampling rate must fit its column.
        except Exception as error:
            raise MalformedCut(f"cut {cut.id!r:.100} is not valid ({describe(error)}). Fix or remove it.") from None
    except MalformedCut as error:
        error.number = number
        raise
    return facts


def _labels(cuts: list[Any], field: str | None) -> list[str]:
    if field is None:
        return [rows.NO_LABEL] * len(cuts)
    if field in _SUPERVISION_FIELDS:
        first = [cut.supervisions[0].label if cut.supervisions else None for cut in cuts]
        if all(type(label) is str and label.strip() for label in set(first)):
            return first  # type: ignore[return-value]
    return [_label(cut, field) for cut in cuts]


def _label(cut: Any, field: str | None) -> str:
    if field is None:
        return rows.NO_LABEL
    own = field in _SUPERVISION_FIELDS
    holders = [*(each if own else each.custom for each in cut.supervisions), cut.custom]
    return next(filter(None, (rows.as_label(holder.label) for holder in holders if holder)), rows.NO_LABEL)


@functools.cache
def decoder(field: str | None) -> "msgspec.json.Decoder[Any]":
    """A typed decoder as strict as lhotse's classes, so that a bad cut fails at set-up and not in a worker."""
    label: Any = str | int | None
    unread = msgspec.Raw

    def struct(needed: dict[str, Any], optional: dict[str, Any], closed: bool = True) -> Any:
        fields: list[Any] = [*needed.items(), *((name, kind, None) for name, kind in optional.items())]
        return msgspec.defstruct("Part", fields, rename={"label": field or ""}, forbid_unknown_fields=closed, gc=False)

    custom = struct({}, {"label": label}, closed=False) | None
    named = {"label" if name == field else name: label for name in _SUPERVISION_FIELDS}
    timed = {"id": str, "start": float, "duration": Annotated[float, msgspec.Meta(ge=0)]}
    supervision = struct(
        {**timed, "recording_id": str},
        {**named, "channel": int | list[int], "text": str | None, "custom": custom, "alignment": unread},
    )
    source = struct({"type": str, "channels": list[int], "source": str}, {"video": unread})
    rate = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    sources = GenericAlias(list, source)
    recording = struct(
        {"id": str, "sources": sources, "sampling_rate": rate, "num_samples": int, "duration": float},
        {"channel_ids": list[int], "transforms": unread},
    )
    supervisions = GenericAlias(list, supervision)
    timed["start"] = timed["duration"]  # A supervision may start before its cut, but no cut before its recording.
    cut = struct(
        {**timed, "type": Literal["MonoCut", "MultiCut"], "channel": int | list[int], "supervisions": supervisions},
        {"recording": recording, "features": unread, "custom": custom},
    )
    return msgspec.json.Decoder(cut)
