"""The sources inside a lazy CutSet of lhotse 1 or 2."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_dataperf.speech.input import paths
from lightning_dataperf.speech.input.cut_source import CutSource, MuxedSources

MAX_NESTING = 200


def sources(title: str, node: Any, depth: int = 0) -> list[CutSource]:
    """The user's repeat, mux and shuffle are dropped: we do those, and one may be endless."""
    from lhotse import CutSet, lazy, shar
    from lhotse.cut.set import LazyCutMixer
    from lhotse.serialization import deserialize_item

    def inside(*nodes: Any) -> list[CutSource]:
        if depth >= MAX_NESTING:
            raise ValueError(f"`{title}` nests more than {MAX_NESTING} lazy operations. Save it as a manifest.")
        return [source for inner in nodes for source in sources(title, inner, depth + 1)]

    if isinstance(node, CutSet):
        return inside(node.data)
    if isinstance(node, (list, tuple, dict)):
        return [CutSource(title, cuts=list(node.values()) if isinstance(node, dict) else node)]
    if isinstance(node, MuxedSources):
        return [replace(source, flattened=True, weight=None) for source in node.sources]
    if isinstance(node, lazy.LazyManifestIterator):
        return paths.sources(f"`{title}`", os.fspath(node.path))
    if _is_instance(node, lazy, "LazyIndexedManifestIterator"):
        as_listed = node._decode is deserialize_item and not node.skip_decode_errors
        return paths.sources(f"`{title}`", os.fspath(node.path)) if as_listed else [CutSource(title, cuts=node)]
    if isinstance(node, (lazy.LazyIteratorChain, lazy.LazyShuffler)):
        return inside(*_children(node))
    if isinstance(node, (lazy.LazyRepeater, lazy.LazyIteratorMultiplexer, lazy.LazyInfiniteApproximateMultiplexer)):
        return [replace(source, flattened=True) for source in inside(*_children(node))]
    if isinstance(node, shar.LazySharIterator):
        shards = zip(node.shards, node.cut_map_fns, strict=False)
        return [paths.shar_shard(files, function, node.slice_length) for files, function in shards]
    if _is_instance(node, shar, "LazyIndexedSharIterator"):
        return list(map(paths.shar_shard, node.shards))
    if isinstance(node, (lazy.LazyFilter, lazy.LazyMapper, lazy.LazyFlattener)):
        return [_with_operation(node, [source]) for source in inside(*_children(node))]
    if isinstance(node, (lazy.LazySlicer, LazyCutMixer)):
        return [_with_operation(node, inside(*_children(node)))]
    if isinstance(node, Iterator):
        raise TypeError(f"`{title}` is a CutSet over an iterator, which can be read only once. Call `.to_eager()`.")
    return [CutSource(title, cuts=node, stream=True)]


def _is_instance(node: Any, module: Any, name: str) -> bool:
    """Of a class that only lhotse 2 has."""
    return isinstance(node, getattr(module, name, ()))


def _input_name(operation: Any) -> str:
    """lhotse 1 says `iterator` and `iterators`, where lhotse 2 says `source` and `sources`."""
    return next(name for name in ("iterator", "iterators", "source", "sources") if name in vars(operation))


def _children(operation: Any) -> list[Any]:
    name = _input_name(operation)
    return list(getattr(operation, name)) if name.endswith("s") else [getattr(operation, name)]


def _with_operation(operation: Any, inputs: list[CutSource]) -> CutSource:
    """Apply one of the user's lazy operations to these sources."""
    from lhotse import CutSet, lazy
    from lhotse.cut.set import LazyCutMixer

    parts = (CutSet.from_file(source.manifest) if source.cuts is None else source.cuts for source in inputs)
    changed = copy.copy(operation)
    # lhotse's copies share their original's dict.
    changed.__dict__ = vars(operation) | {_input_name(operation): CutSet(lazy.LazyIteratorChain(*parts))}
    stream, flattened = any(source.stream for source in inputs), any(source.flattened for source in inputs)
    mixes_in = isinstance(operation, LazyCutMixer) or any(source.mixes_in for source in inputs)
    return CutSource(inputs[0].title, cuts=changed, stream=stream, flattened=flattened, mixes_in=mixes_in)
