"""Turning the user's `*_cuts` argument into a flat list of sources."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_dataperf.speech import options

_MAX_NESTING = 200
_REMOTE = re.compile(r"pipe:|[a-zA-Z][\w+.-]*://")


@dataclass(frozen=True)
class CutSource:
    """One manifest, list of cuts or stream, which can be read from start to end."""

    title: str
    """What errors call it."""
    group: str | None = None
    cuts: Iterable[Any] | None = None
    """`None` for a plain manifest, which is read through its index."""
    manifest: str | None = None
    """A local file that lists exactly these cuts."""
    stream: bool = False
    flattened: bool = False
    """Whether it was inside a `repeat` or `mux` of the user's, which is ignored."""


@dataclass
class MuxedSources:
    """The sources behind a result of `safe_mux`, so that the datamodule can mix them itself."""

    sources: list[CutSource]


def resolve(argument: str, given: object) -> list[CutSource]:
    named = given.items() if isinstance(given, Mapping) else [(None, given)]
    found = []
    for key, value in named:
        group = options.name(argument, key) if isinstance(given, Mapping) else None
        title = argument if group is None else f"{argument}[{group!r}]"
        if not (sources := _sources(title, value, 0)):
            raise ValueError(f"`{title}` is empty. Give it cuts, or leave it out.")
        found += [replace(source, group=group) for source in sources]
    if not found:
        raise ValueError(f"`{argument}` is empty. Give it at least one source.")
    return found


def _sources(title: str, value: Any, depth: int) -> list[CutSource]:
    from lhotse import CutSet
    from lhotse.cut import Cut

    if isinstance(value, (str, os.PathLike)):
        return _from_path(title, os.fspath(value))
    if isinstance(value, CutSet):
        return _from_lhotse(title, value, depth)
    if isinstance(value, (list, tuple)) and depth < _MAX_NESTING:
        if value and isinstance(value[0], Cut):
            return [CutSource(title, cuts=value)]
        return [each for number, item in enumerate(value) for each in _sources(f"{title}[{number}]", item, depth + 1)]
    raise TypeError(
        f"`{title}` must be a CutSet, the path of a manifest or a Shar folder, or a list of these; got a "
        f"{type(value).__name__}. Only the outermost level may be a dict of groups."
    )


def _from_path(title: str, text: str) -> list[CutSource]:
    from lhotse import CutSet, load_manifest

    if _REMOTE.match(text):
        return [CutSource(text, cuts=CutSet.from_jsonl_lazy(text), stream=True)]
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.isfile(path):
        if path.lower().removesuffix(".gz").endswith((".yaml", ".yml")):
            return [CutSource(path, cuts=load_manifest(path, CutSet) or [])]
        return [CutSource(path, manifest=path)]
    if not os.path.isdir(path):
        hint = " Expand the pattern first: `sorted(glob(...))`." if "*" in text else ""
        raise FileNotFoundError(f"`{title}`: there is no file or folder {path}.{hint}")
    if not any(Path(path).glob("cuts.*.jsonl*")):
        raise ValueError(
            f"`{title}`: {path} is not a Shar folder, since it has no cuts.000000.jsonl.gz. "
            "For a folder of manifests, pass a list of their paths."
        )
    fields: dict[str, list[str]] = {}
    for file in sorted(os.listdir(path)):  # lhotse would take a stray README for a field.
        if shard := re.fullmatch(r"([^.]+)\.\d+\.(tar|jsonl)(\.\w+)?", file):
            fields.setdefault(shard[1], []).append(os.path.join(path, file))
    if len({len(files) for files in fields.values()}) > 1:
        counts = ", ".join(f"{len(files)} of {field}" for field, files in fields.items())
        raise ValueError(f"`{title}`: shards are missing from {path}, which has {counts}. Copy it again.")
    return _from_lhotse(title, CutSet.from_shar(fields=fields), 0)


def _from_lhotse(title: str, node: Any, depth: int) -> list[CutSource]:
    """Unwrap lazy CutSets. The user's repeat, mux and shuffle are dropped: we do those, and one may be endless."""
    from lhotse import CutSet, lazy
    from lhotse.cut.set import LazyCutMixer
    from lhotse.shar import LazySharIterator

    def inside(*nodes: Any) -> list[CutSource]:
        if depth >= _MAX_NESTING:
            raise ValueError(f"`{title}` nests more than {_MAX_NESTING} lazy operations. Save it as a manifest.")
        return [source for inner in nodes for source in _from_lhotse(title, inner, depth + 1)]

    if isinstance(node, CutSet):
        return inside(node.data)
    if isinstance(node, (list, tuple, dict)):
        return [CutSource(title, cuts=list(node.values()) if isinstance(node, dict) else node)]
    if isinstance(node, MuxedSources):
        return [replace(source, flattened=True) for source in node.sources]
    if isinstance(node, lazy.LazyManifestIterator):
        return _from_path(title, os.fspath(node.path))
    if isinstance(node, lazy.LazyIteratorChain):
        return inside(*node.iterators)
    if isinstance(node, lazy.LazyShuffler):
        return inside(node.iterator)
    if isinstance(node, (lazy.LazyRepeater, lazy.LazyIteratorMultiplexer, lazy.LazyInfiniteApproximateMultiplexer)):
        inner = getattr(node, "iterators", None) or [node.iterator]
        return [replace(source, flattened=True) for source in inside(*inner)]
    if isinstance(node, LazySharIterator):
        return [_shard(node, number) for number in range(len(node.shards))]
    if isinstance(node, (lazy.LazyFilter, lazy.LazyMapper, lazy.LazyFlattener)):
        return [_with_operation(node, "iterator", [source]) for source in inside(node.iterator)]
    if isinstance(node, (lazy.LazySlicer, LazyCutMixer)):
        attribute = "source" if isinstance(node, LazyCutMixer) else "iterator"
        return [_with_operation(node, attribute, inside(getattr(node, attribute)))]
    if isinstance(node, Iterator):
        raise TypeError(f"`{title}` is a CutSet over an iterator, which can be read only once. Call `.to_eager()`.")
    return [CutSource(title, cuts=node, stream=True)]


def _shard(reader: Any, number: int) -> CutSource:
    shard = reader.shards[number]
    settings = {"split_for_dataloading": False, "shuffle_shards": False, "seed": 0}
    one = _copy_with(reader, shards=[shard], cut_map_fns=[reader.cut_map_fns[number]], **settings)
    listed = os.fspath(shard["cuts"])
    as_listed = os.path.isfile(listed) and one.cut_map_fns == [None] and one.slice_length is None
    return CutSource(listed, cuts=one, manifest=os.path.abspath(listed) if as_listed else None, stream=True)


def _with_operation(operation: Any, attribute: str, sources: list[CutSource]) -> CutSource:
    """Apply one of the user's lazy operations to these sources."""
    from lhotse import CutSet, lazy

    parts = (CutSet.from_file(source.manifest) if source.cuts is None else source.cuts for source in sources)
    return CutSource(
        sources[0].title,
        cuts=_copy_with(operation, **{attribute: CutSet(lazy.LazyIteratorChain(*parts))}),
        stream=any(source.stream for source in sources),
        flattened=any(source.flattened for source in sources),
    )


def _copy_with(node: Any, **attributes: Any) -> Any:
    changed = copy.copy(node)
    changed.__dict__ = vars(node) | attributes  # lhotse's copies share their original's dict.
    return changed
