"""The sources at a path: a manifest, a pattern of shards, a Shar folder or a URL."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_dataperf.speech.input.cut_source import CutSource

MAX_SHARDS = 1_000_000
_REMOTE = re.compile(r"pipe:|[a-zA-Z][\w+.-]*://")
_RANGE = re.compile(r"(?:_OP_|[{(\[<])(\d{1,18})\.\.(\d{1,18})(?:_CL_|[})\]>])")
_SHAR_FILE = re.compile(r"([^.]+)\.\d+\.(?:tar|jsonl)(?:\.(?!idx$)\w+)?")


def is_remote(path: str) -> bool:
    return bool(_REMOTE.match(path))


def is_yaml(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith((".yaml", ".yml"))


def located(path: str, folder: str) -> str:
    """NeMo's rule: a relative path starts from the manifest's folder if it is there, else from the working one."""
    if os.path.isabs(path) or "://" in path:
        return path
    beside = os.path.join(folder, path)
    return beside if os.path.exists(beside) else os.path.expanduser(path)


def expand(pattern: str) -> list[str]:
    """`a_{0..2}.tar` or `a__OP_0..2_CL_.tar` as three paths. Both ends count, and leading zeros are kept."""
    if os.path.exists(pattern):
        return [pattern]
    parts = _RANGE.split(pattern)
    texts, ends = parts[::3], list(zip(parts[1::3], parts[2::3], strict=True))
    ranges = [range(int(first), int(last) + 1) for first, last in ends]
    if not 0 < math.prod(map(len, ranges)) <= MAX_SHARDS:
        raise ValueError(f"{pattern} must name 1 to {MAX_SHARDS:,} shards, lowest number first, as in {{0..511}}.")
    widths = [max(map(len, pair)) if any(re.match(r"0\d", end) for end in pair) else 0 for pair in ends]
    numbers = ([str(number).zfill(width) for number in each] for each, width in zip(ranges, widths, strict=True))
    return ["".join(map(str.__add__, texts, (*chosen, ""))) for chosen in itertools.product(*numbers)]


def sources(where: str, text: str) -> list[CutSource]:
    from lhotse import CutSet

    if is_remote(text):
        return [CutSource(text, cuts=CutSet.from_jsonl_lazy(text), stream=True)]
    return [source for path in expand(os.path.expanduser(text)) for source in _local(where, os.path.abspath(path))]


def _local(where: str, path: str) -> list[CutSource]:
    from lhotse import CutSet, load_manifest

    if os.path.isfile(path):
        if is_yaml(path):
            return [CutSource(path, cuts=load_manifest(path, CutSet) or [])]
        return [CutSource(path, manifest=path)]
    if not os.path.isdir(path):
        hint = " Expand the pattern first: `sorted(glob(...))`." if "*" in path else ""
        hint += " For several paths, pass a list." if "," in path else ""
        raise FileNotFoundError(f"{where}: there is no file or folder {path}.{hint}")
    if not any(Path(path).glob("cuts.*.jsonl*")):
        raise ValueError(
            f"{where}: {path} is not a Shar folder, since it has no cuts.000000.jsonl.gz. "
            "For a folder of manifests, pass a list of their paths."
        )
    fields: dict[str, list[str]] = {}
    for file in sorted(os.listdir(path)):  # lhotse would take a stray README for a field.
        if shard := _SHAR_FILE.fullmatch(file):
            fields.setdefault(shard[1], []).append(os.path.join(path, file))
    return shar_sources(where, path, fields)


def shar_sources(where: str, name: str, fields: Mapping[str, Sequence[Any]]) -> list[CutSource]:
    if len({len(files) for files in fields.values()}) > 1:
        counts = ", ".join(f"{len(files)} of {field}" for field, files in fields.items())
        raise ValueError(f"{where}: shards are missing from {name}, which has {counts}. Copy it again.")
    return [shar_shard(dict(zip(fields, files, strict=True))) for files in zip(*fields.values(), strict=True)]


def shar_shard(files: Mapping[str, Any], cut_map_fn: Any = None, slice_length: int | None = None) -> CutSource:
    """A stream. It can also be indexed if its files are local, its tars uncompressed and its cuts as listed."""
    from lhotse.shar import LazySharIterator

    fields = {field: [file] for field, file in files.items()}
    reader = LazySharIterator(fields, seed=0, cut_map_fns=[cut_map_fn], slice_length=slice_length)
    listed = os.fspath(files["cuts"])
    if not os.path.isfile(listed) or cut_map_fn is not None or slice_length is not None:
        return CutSource(listed, cuts=reader, stream=True)
    others = {field: os.path.abspath(file) for field, file in files.items() if field != "cuts"}
    seeks = all(file.endswith((".tar", ".jsonl", ".jsonl.gz")) and os.path.isfile(file) for file in others.values())
    return CutSource(listed, None, reader, os.path.abspath(listed), stream=True, shar_files=others if seeks else None)
