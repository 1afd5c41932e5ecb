"""Caching one call whose result depends only on its settings and on the bytes of its files.

Example::

    source = sources.of(path)
    samples = calls.cached("my decoder", (version, rate), [source], lambda: decode(path, rate))

This is all that the adapters for audio, MONAI and torchcodec know of the cache.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar

from lightning_dataperf.cache.decoders import active, keys, values, warned
from lightning_dataperf.cache.decoders.sources import Source
from lightning_dataperf.cache.storage.entry import Body
from lightning_dataperf.measure import labels

if TYPE_CHECKING:
    from lightning_dataperf.cache.decoders.client import Client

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
    sources: Sequence[Source],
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
    kind = kind, sum(source.size for source in sources).bit_length()
    if (client := active.client()) is None or (lookup := client.lookup(kind)) is None:
        return compute()
    notes, variant = _Notes(client), ascii(variant)

    def key_of() -> bytes:
        return keys.of_bytes((_FORMAT, settings), b"".join([source.digest(notes) for source in sources]))

    if (key := lookup.key(key_of)) is None:
        return compute()
    # A long file is hashed only once, which must not count against a kind of call that the cache then serves.
    hashed_once_s = lookup.key_s if notes.has_new else 0.0
    if (found := client.get(key)) is not None:
        try:
            if found.outline["variant"] == variant:
                result: _T = values.rebuild(found.outline["value"], found.body, ids)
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

    with warned.watch() as warnings, active.off_in_this_thread(_refusals[kind] < _MAX_REFUSALS):
        writes, began = warned.writes_by_this_thread(), lookup.clock()
        result = compute()
        cost_s, printed = lookup.clock() - began, warned.writes_by_this_thread() != writes
    # A call that has warned must warn again, and bytes that changed meanwhile may have given either result.
    repeatable = not (warnings or printed) and lookup.key(key_of) == key
    lookup.settle_miss(cost_s)
    outline, body = {"cost_s": cost_s, "variant": variant}, Body()
    _refusals[kind] += 1
    try:
        if repeatable and may_store(result):
            outline["value"] = values.flatten(result, body.add_bytes, ids)
            _refusals[kind] = 0
            if lookup.store(key, outline, body):
                client.payoff.note(kind, cost_s, hashed_once_s)
    except values.Unstorable:
        pass
    except Exception as error:
        client.fail(error)
    return result


class _Notes:
    """The digests of long files, as tiny entries, so that other workers and later runs need not read those again."""

    def __init__(self, client: "Client") -> None:
        self._client, self.has_new = client, False

    def get(self, identity: object) -> bytes | None:
        found = self._client.get(keys.of_bytes(identity, b""))
        return None if found is None else bytes.fromhex(found.outline["digest"])

    def put(self, identity: object, digest: bytes, cost_s: float) -> None:
        self.has_new = True
        if self._client.may_store():
            self._client.put(keys.of_bytes(identity, b""), {"digest": digest.hex(), "cost_s": cost_s}, Body())
