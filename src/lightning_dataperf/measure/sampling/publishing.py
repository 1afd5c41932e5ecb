"""Making torch's loader say which sample it loads, and Pillow how large a picture is, while stacks are sampled."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_dataperf.compat.workers import IterableFetcher, MapFetcher, is_stock_fetch
from lightning_dataperf.measure import labels
from lightning_dataperf.process.imports import when_imported
from lightning_dataperf.process.patches import Patches, unpatched
from lightning_dataperf.util import datasets, generators

_patches, _readers = Patches(), set[object]()
_fetchers: weakref.WeakSet[Any] = weakref.WeakSet()
_drew: dict[int, bool] = {}


def start(reader: object) -> None:
    """All readers share one set of patches. A forked worker has its parent's already."""
    if not _readers:
        _patches.wrap(MapFetcher, "fetch", partial(_fetch, is_stock_fetch(unpatched(MapFetcher.fetch))))
        _patches.wrap(IterableFetcher, "fetch", _fetch_from_stream)
        when_imported(_patches, "PIL.ImageFile", _patch_pillow, lambda error: None)  # Sizes are then unknown.
    _readers.add(reader)


def stop(reader: object) -> None:
    _readers.discard(reader)
    if not _readers:
        _patches.remove()
        _drew.clear()


def draws(dataset: object) -> bool:
    """Whether the first batch of its latest pass drew from a global random generator."""
    return _drew.get(id(dataset), False)


@labels.hidden
def _fetch(is_stock: bool, inner: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    """Only torch's own loop gets the iterator that publishes each index. Other code gets the sampler's own object."""
    dataset, batched = fetcher.dataset, fetcher.auto_collation
    before = None if fetcher in _fetchers else generators.fingerprints(generators.NAMED)
    with labels.Fetch(dataset, indices) if batched else labels.Fetch(dataset, None, indices) as fetch:
        batch = inner(fetcher, fetch.each() if batched and is_stock and datasets.loads_one_by_one(dataset) else indices)
    if before is not None:
        _fetchers.add(fetcher)
        _drew[id(dataset)] = bool(generators.drawn_from(generators.NAMED, before))
    return batch


@labels.hidden
def _fetch_from_stream(inner: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    with labels.Fetch(fetcher.dataset, None):
        return inner(fetcher, indices)


def _patch_pillow(module: Any) -> None:
    _patches.wrap(module.ImageFile, "load_prepare", _note_picture)


@labels.hidden
def _note_picture(inner: Callable[[Any], None], picture: Any) -> None:
    if (fetch := labels.fetch_of(threading.get_ident())) is not None and fetch.index is not None:
        with contextlib.suppress(Exception):  # A plugin's own mode.
            earlier = fetch.decoded[1] if fetch.decoded[0] is fetch.index else 0
            fetch.decoded = (fetch.index, earlier + picture.width * picture.height * len(picture.getbands()))
    inner(picture)
