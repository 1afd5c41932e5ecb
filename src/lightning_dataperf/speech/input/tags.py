"""The tags of an `input_cfg`: checking them, and setting them on cuts."""

import re
from collections.abc import Mapping
from typing import Any

from lightning_dataperf.speech.input.cut_source import EntryOptions
from lightning_dataperf.speech.input.nemo import channels
from lightning_dataperf.speech.options import QUOTE_HINT

_LANGUAGE_TAG = re.compile(r"(.*_)?lang(uage)?")
_FIXES_IN_LHOTSE = {
    channels.FIELD: "Select channels with `cut.with_channels`",
    "validation_status": "Filter out the cuts that did not pass",
    "alt_text": "Write a cut for each text",
}


def checked(where: str, given: object) -> dict[str, Any]:
    from lhotse.cut import MixedCut, MonoCut, MultiCut

    if not isinstance(given, Mapping):
        raise ValueError(f"{where}: `tags` must map names to values, as in {{lang: en}}; got {given!r:.100}.")
    for name, value in given.items():
        if not isinstance(name, str) or (isinstance(value, bool) and _LANGUAGE_TAG.fullmatch(name)):
            raise ValueError(f"{where}: the tag `{name}: {value}` is not text. {QUOTE_HINT}")
        if any(hasattr(kind, name) or name in kind.__dataclass_fields__ for kind in (MonoCut, MultiCut, MixedCut)):
            raise ValueError(f"{where}: the tag {name!r} would overwrite each cut's own `{name}`. Rename the tag.")
    if fault := channels.fault(given.get(channels.FIELD)):
        raise ValueError(f"{where}: {fault}")
    return dict(given)


def conflict(entry: EntryOptions, own: Mapping[str, Any] | None) -> str | None:
    """The fault, if a tag differs from one of a cut's `own` custom fields, or if those cannot be honoured."""
    for name, value in entry.tags.items():
        if own and own.get(name) is not None and own[name] != value:
            fix = QUOTE_HINT if isinstance(own[name], str) != isinstance(value, str) else "Rename or remove the tag."
            return (
                f"its own `{name}` is {own[name]!r:.100}, which the tag `{name}: {value!r:.100}` of {entry.where} "
                f"would overwrite. {fix}"
            )
    return lhotse_fault(own) if entry.is_lhotse else None


def lhotse_fault(own: Mapping[str, Any] | None) -> str | None:
    """The fault, if NeMo would change a lhotse cut for one of these custom fields. We do so only for its own rows."""
    for name, fix in _FIXES_IN_LHOTSE.items():
        if own and own.get(name) is not None and (name, own[name]) != ("validation_status", "pass"):
            return f"`{name}: {own[name]!r:.100}` is not supported for lhotse cuts. {fix}, or rename the field."
    return None


def attach(cut: Any, entry: EntryOptions | None, where: str) -> Any:
    """Changes the cut, which must be one that we have just read. A language tag also fills in a missing language."""
    if entry is None:
        return cut
    if fault := conflict(entry, cut.custom):
        raise ValueError(f"{where}: cut {cut.id!r}: {fault}")
    for name, value in entry.tags.items():
        setattr(cut, name, value)
    for part in parts_of(cut) if entry.language is not None else ():
        for supervision in part.supervisions:
            supervision.language = supervision.language or str(entry.language)
    return cut


def parts_of(cut: Any) -> list[Any]:
    """The cut itself, or the cuts that a mixed cut is made of."""
    from lhotse.cut import MixedCut

    return [part for track in cut.tracks for part in parts_of(track.cut)] if isinstance(cut, MixedCut) else [cut]
