"""Matching the rows of a tarred NeMo set to the members of its tars."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.input import index, rows, tars
from lightning_dataperf.speech.input.cut_source import EntryOptions
from lightning_dataperf.speech.input.index import Scanned
from lightning_dataperf.speech.input.nemo import audio
from lightning_dataperf.speech.input.nemo.manifest import NemoRow

_PART_SUFFIX = re.compile(r"-sub\d+(?=(\.\w+)?$)")  # NeMo adds it to the name in each further row of one member.
_ANY_SHARD = -1
_KEYS = ("name", "whole name", "stem", "whole stem")
"""How a row finds its member, in turn. NeMo's `--force_codec` changes a member's suffix, and not its row's."""
Lines = Callable[[], Iterable[tuple[int, dict[str, Any]]]]
"""Reads the line and the fields of each row."""


class TarredAudio:
    """Where each row's audio is. The match is saved as an index, so a later start reads no tar's."""

    def __init__(self, root: Path, manifest: str, paths: Sequence[str], lines: Lines, size: int) -> None:
        """A saved match that does not have `size` rows is from a release that left other rows out."""
        self._tars = list(map(tars.Tar, paths))
        match = functools.partial(_match, root, manifest, paths, lines)
        found = index.cached(root, manifest, ["members", *paths], match, paths, lambda saved: len(saved.rows) == size)
        self._members = tars.members_of(found.rows)

    def cut(self, number: int, row: NemoRow, entry: EntryOptions | None) -> Any:
        offset, length, tar = self._members[number].item()
        with self._tars[tar].member(offset, length) as member:
            return audio.from_member(row, member, self._tars[tar].path, entry)


def shard_number(path: str) -> int:
    """As in NeMo, the last number after an underscore in the file's name. Else its last number."""
    name = os.path.basename(path)
    return int((re.findall(r"_(\d{1,18})", name) or re.findall(r"\d{1,18}", name) or [_ANY_SHARD])[-1])


def _match(root: Path, manifest: str, paths: Sequence[str], lines: Lines, _: BinaryIO) -> Scanned:
    """For each row of the manifest, its member's row, with the number of its tar as the label."""
    tables, stems, names, shards = [], [], [], []
    for number, path in enumerate(paths):
        table, suffixes, *_rest = tars.load(root, path)
        stems.append(table["key"])
        names.append(table["key"] ^ np.array(list(map(rows.key_of, suffixes)), np.uint64)[table["label"]])
        shards.append(np.full(len(table), shard_number(path)))
        table["label"] = number
        tables.append(table)
    members, shard = np.concatenate(tables), np.concatenate(shards)
    columns = [("line", "i8"), ("shard", "i8"), *((key, "u8") for key in _KEYS)]
    wanted = np.fromiter((_wanted(manifest, line, fields, len(paths) > 1) for line, fields in lines()), columns)
    found = np.full(len(wanted), -1)
    for key in _KEYS:
        if (lacking := found < 0).any():
            own = np.concatenate(stems if key.endswith("stem") else names)
            known = np.concatenate([_in_shard(own, shard), _in_shard(own, np.full(len(own), _ANY_SHARD))])
            found[lacking] = _places(known, _in_shard(wanted[key][lacking], wanted["shard"][lacking]))
    if absent := set(wanted["line"][found < 0].tolist()):
        line, fields = next((line, fields) for line, fields in lines() if line in absent)
        of_shard = f" numbered {fields['shard_id']}" if "shard_id" in fields else ""
        place = f"not in {paths[0]}" if len(paths) == 1 else f"in no tar{of_shard} of {paths[0]} to {paths[-1]}"
        raise ValueError(
            f"{manifest}, line {line}: {fields['audio_filepath']!r:.200} is {place}. Rows without audio: "
            f"{len(absent):,}. Check `tarred_audio_filepaths`, copy the tars again, or remove the rows."
        )
    return members[found % max(len(members), 1)], [], False


def _wanted(manifest: str, line: int, fields: dict[str, Any], by_shard: bool) -> tuple[int, ...]:
    name, shard = fields.get("audio_filepath"), fields.get("shard_id") if by_shard else None
    if name is None or not (shard is None or re.fullmatch(r"\d{1,18}", str(shard))):
        raise ValueError(f"{manifest}, line {line}: a tarred row needs `audio_filepath`, and a number as `shard_id`.")
    (stem, suffix), (whole, _) = (
        map(rows.key_of, tars.split_name(each)) for each in (name, _PART_SUFFIX.sub("", name))
    )
    return line, _ANY_SHARD if shard is None else int(shard), stem ^ suffix, whole ^ suffix, stem, whole


def _in_shard(names: np.ndarray, shards: np.ndarray) -> np.ndarray:
    return shuffle.mix(names, shards.astype(np.int64).view(np.uint64))


def _places(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Of each wanted key, or -1. Where a name comes twice the later one counts, as it does for `tar`."""
    if not len(known):
        return np.full(len(wanted), -1)
    order = np.argsort(known, kind="stable")
    places = order[known[order].searchsorted(wanted, "right") - 1]
    return np.where(known[places] == wanted, places, -1)
