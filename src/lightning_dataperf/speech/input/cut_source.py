"""One source of cuts, whichever way the user gave it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class EntryOptions:
    """What an entry of NeMo's `input_cfg` says about its cuts."""

    where: str
    tags: Mapping[str, Any] = field(default_factory=dict)
    text_field: str = "text"
    lang_field: str = "lang"
    is_lhotse: bool = False
    weighted: bool = False
    """Whether the user wrote a weight that bears on its share."""

    @property
    def language(self) -> Any:
        """For cuts that have none of their own."""
        return self.tags.get(self.lang_field, self.tags.get("language"))

    def renamed_fields(self) -> dict[str, str]:
        """The fields that rows must have, by the option that names each. A tag can stand in for the language."""
        text = {"text_field": self.text_field} if self.text_field != "text" else {}
        return text | ({"lang_field": self.lang_field} if self.lang_field != "lang" and self.language is None else {})


NO_ENTRY = EntryOptions("")


@dataclass(frozen=True)
class CutSource:
    """One manifest, list of cuts or stream, which can be read from start to end."""

    title: str
    """What errors call it."""
    group: str | None = None
    cuts: Iterable[Any] | None = None
    """`None` for a manifest that is read through its index."""
    manifest: str | None = None
    """A local file that lists exactly these cuts."""
    stream: bool = False
    flattened: bool = False
    """Whether it was inside a `repeat` or `mux` of the user's, which is ignored."""
    mixes_in: bool = False
    """Whether it has lhotse's lazy `mix`, which would add other noise in each pass."""
    shar_files: Mapping[str, str] | None = None
    """The file of each field, for a Shar shard that can be indexed."""
    tars: tuple[str, ...] = ()
    """The tars that hold a NeMo manifest's audio."""
    entry: EntryOptions | None = None
    weight: float | None = None
    """Its group's share, from an `input_cfg`."""

    def indexed(self) -> "CutSource":
        """A Shar shard that can be indexed stops being a stream. Any other source stays as it is."""
        return self if self.shar_files is None else replace(self, cuts=None, stream=False)


@dataclass
class MuxedSources:
    """The sources behind a result of `safe_mux`, so that the datamodule can mix them itself."""

    sources: list[CutSource]
