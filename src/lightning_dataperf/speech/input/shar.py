"""Reading single cuts' fields from a local Shar shard."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lightning_dataperf.speech.input import index, rows, tars
from lightning_dataperf.speech.input.index import IndexedText, Scanned
from lightning_dataperf.speech.input.rows import ROW

ADVICE = "Copy the files with its number again, the .tar ones above all."


class SharFields:
    """The files beside a shard's cuts. Each has an item for every cut, in the same order."""

    def __init__(self, root: Path, manifest: str, files: Mapping[str, str], cuts: np.ndarray) -> None:
        self._manifest = manifest
        self._tars: dict[str, tuple[tars.Tar, np.ndarray, list[str]]] = {}
        self._texts: dict[str, tuple[IndexedText, np.ndarray]] = {}
        for field, path in files.items():
            try:
                if path.endswith(".tar"):  # A cut has two members: its data, and then a manifest of that.
                    tar, found = tars.Tar(path), tars.load(root, path)
                    self._tars[field] = tar, tars.members_of(found.rows), found.labels
                    keys = found.rows["key"][1::2]
                else:
                    load = functools.partial(index.cached, root, path, ["lines"], functools.partial(_scan_lines, path))
                    found = load()
                    self._texts[field] = IndexedText(found.text, load), tars.members_of(found.rows)
                    keys = found.rows["key"]
            except ValueError as error:
                raise ValueError(f"The Shar shard {manifest} cannot be read: {error}") from None
            if len(keys) < len(cuts):
                raise ValueError(f"The Shar shard {manifest} has data for only {len(keys)} cuts in {path}. {ADVICE}")
            if (differs := keys[: len(cuts)] != cuts["key"]).any():
                line = cuts["line"][differs.argmax()]
                raise ValueError(f"{manifest}, line {line}: {path} has another cut's data in its place. {ADVICE}")

    def attach(self, cut: Any, number: int, with_audio: bool) -> None:
        """As lhotse's own reader does. The tars' fields stay empty unless `with_audio`."""
        from lhotse.serialization import deserialize_item
        from lhotse.shar.utils import fill_shar_placeholder

        for field, (text, lines) in self._texts.items():
            offset, length, _ = lines[number].item()
            with text.open() as file:
                file.seek(offset)
                if (value := json.loads(file.read(length)).get(field)) is not None:
                    setattr(cut, field, value)
        for field, (tar, members, suffixes) in self._tars.items() if with_audio else ():
            (offset, length, suffix), (about_offset, about_length, _) = members[2 * number : 2 * number + 2].tolist()
            if suffixes[suffix] != ".nodata":
                both = tar.read(offset, about_offset + about_length - offset)
                value = deserialize_item(json.loads(both[about_offset - offset :]))
                fill_shar_placeholder(value, both[:length], f"member{suffixes[suffix]}")
                setattr(cut, field, value)
        cut.shard_origin = self._manifest


def _scan_lines(path: str, copy: BinaryIO) -> Scanned:
    from lhotse.serialization import open_best

    found = []
    try:
        with open_best(path, "rb") as file:
            for text in filter(bytes.strip, file):
                found.append((copy.tell(), 0.0, rows.key_of(str(json.loads(text)["cut_id"])), len(text), 0, 0, 0))
                copy.write(text)
    except (ValueError, KeyError, TypeError, EOFError) as error:
        raise ValueError(f"{path} is damaged after {len(found)} items ({error!r}). Copy it again.") from None
    return np.array(found, ROW), [], True
