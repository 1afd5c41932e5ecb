"""Caching one call whose result depends only on its settings and on the bytes of its files.

Example::

    source = sources.of(path)
    samples = calls.cached("my decoder", (version, rate), [source], lambda: decode(path, rate))

This is all that the adapters for audio, MONAI and torchcodec know of the cache. `arrays.py` shares `serve`.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

from lightning_dataperf.cache.decoders import active, keys, values, warned
from lightning_dataperf.cache.decoders.sources import EncodedInput, Notes
from lightning_dataperf.cache.storage.entry import Body, Entry
from lightning_dataperf.measure import labels

_T = TypeVar("_T")
_FORMAT = 1
"""Part of each key. It changes whenever `values` writes something else."""
_MAX_REFUSALS = 2
_refusals = collections.Counter[Hashable]()
"""For each kind, its unstorable results in a row. After a few, the adapters beneath it store theirs instead."""


@labels.hidden
def cached(
    kind: Hashable,
    settings: object,
    sources: Sequence[EncodedInput],
    compute: Callable[[], _T],
    *,
    variant: object = None,
    may_store: Callable[[_T], bool] = lambda result: True,
    ids: Sequence[int] = (),
) -> _T:
    """The stored result if there is one, and else that of `compute`, whose exceptions and warnings pass through.

    Args:
        kind: Calls of one kind, on files of one rough size, are about as costly as each other.
        settings: What the result depends on, apart from `sources`. Its `repr` must show all of it.
        variant: More such settings, which may be random. Only the first variant that is met is stored.
        may_store: Gives false for a result that depended on something else after all.
        ids: The `id` of each object that the result may refer to by that number. A hit has this call's.
    """
    variant = ascii(variant)

    def key_of(notes: Notes) -> bytes:
        return keys.of_bytes((_FORMAT, settings), b"".join([source.digest(notes) for source in sources]))

    def write(result: _T, body: Body) -> dict[str, Any] | None:
        try:
            storable = may_store(result)
            return {"variant": variant, "value": values.flatten(result, body.add_bytes, ids)} if storable else None
        except values.Unstorable:
            return None

    def read(found: Entry) -> _T:
        return cast(_T, values.rebuild(found.outline["value"], found.body, ids))

    kind = kind, sum(source.size for source in sources).bit_length()
    return serve(kind, key_of, compute, write, read, variant=variant, watch=warned.watch)


@labels.hidden
def serve(
    kind: Hashable,
    key_of: Callable[[Notes], bytes],
    compute: Callable[[], _T],
    write: Callable[[_T, Body], dict[str, Any] | None],
    read: Callable[[Entry], _T],
    *,
    variant: str | None = None,
    watch: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> _T:
    """One call, from its key to its hit, or to its miss and its new entry.

    Args:
        write: Adds a result's bytes to the body, and gives the rest of its entry. `None` if it cannot be stored.
        variant: An entry whose outline has another one is no hit, and keeps its place.
        watch: Yields something that turns true if the call warns in Python.
    """
    if (client := active.client()) is None or (lookup := client.lookup(kind)) is None:
        return compute()
    key_now = partial(key_of, notes := Notes(client))
    if (key := lookup.key(key_now)) is None:
        return compute()
    # A long file is hashed only once, which must not count against a kind of call that the cache then serves.
    hashed_once_s = lookup.key_s if notes.has_new else 0.0
    if (found := client.get(key)) is not None:
        try:
            if found.outline.get("variant") == variant:
                result = read(found)
                lookup.settle_hit(found.outline["cost_s"])
                client.payoff.note(kind, found.outline["cost_s"], hashed_once_s)
                return result
        except Exception as error:
            client.fail(error)
    client.count(misses=1)
    if found is not None or not client.may_store():
        began, result = lookup.clock(), compute()
        lookup.settle_miss(lookup.clock() - began)
        return result

    with watch() as warnings, active.off_in_this_thread(_refusals[kind] < _MAX_REFUSALS):
        writes, began = warned.writes_by_this_thread(), lookup.clock()
        result = compute()
        cost_s, printed = lookup.clock() - began, warned.writes_by_this_thread() != writes
    outline, body = None, Body()
    try:
        # A call that has warned must warn again, and bytes that changed meanwhile may have given either result.
        if not (warnings or printed) and lookup.key(key_now) == key:
            outline = write(result, body)
    except Exception as error:
        client.fail(error)
    lookup.settle_miss(cost_s)
    _refusals[kind] = _refusals[kind] + 1 if outline is None else 0
    if outline is not None and lookup.store(key, {"cost_s": cost_s, **outline}, body):
        client.payoff.note(kind, cost_s, hashed_once_s)
    return result
