"""Which cores this node's ranks are bound to. Launchers bind in too many ways to tell that from their variables."""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass, field
from typing import Any

_PATIENCE_S, _POLL_S = 2.0, 0.01

Mask = frozenset[int]


@dataclass
class _Exchange:
    """This process's part in one process group."""

    group: int | None = None
    """Its `id`, since a reference would keep a destroyed group's connections open."""
    connected: bool = False
    waited: bool = False
    masks: list[Mask] = field(default_factory=list)


_exchange = _Exchange()


def own() -> Mask:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def post() -> None:
    """Tell the other ranks of this node, once. That takes no collective, so a rank that never does hangs nobody."""
    global _exchange
    if (group := _group()) == _exchange.group:
        return
    _exchange = _Exchange(group)
    if group is not None and not multiprocessing.current_process().daemon:  # A loader's worker is no rank.
        with contextlib.suppress(Exception):  # With no store, the cores are divided evenly.
            line = json.dumps([sys.modules["torch.distributed"].get_rank(), sorted(own())])
            _store().append(socket.gethostname(), line + "\n")
            _exchange.connected = True


def of_node(ranks: int) -> list[Mask] | None:
    """The masks of all its `ranks`, or `None` while any is unknown. The first call waits a moment for them."""
    post()
    known = _exchange
    if len(known.masks) < ranks and known.connected:
        deadline, known.waited = time.monotonic() + _PATIENCE_S * (not known.waited), True
        with contextlib.suppress(Exception):
            while len(masks := _posted()) < ranks and time.monotonic() < deadline:
                time.sleep(_POLL_S)
            known.masks = masks
    return known.masks if len(known.masks) >= ranks else None


def _group() -> int | None:
    dist = sys.modules.get("torch.distributed")
    return id(dist.group.WORLD) if dist is not None and dist.is_available() and dist.is_initialized() else None


def _posted() -> list[Mask]:
    """Each rank's latest, since a store can outlive a restart of the ranks."""
    lines = _store().read([socket.gethostname()]).get(socket.gethostname(), "").splitlines()
    return list(map(frozenset, dict(map(json.loads, lines)).values()))


def _store() -> Any:
    from lightning_dataperf.process.rank_store import RankStore  # It imports torch.

    return RankStore("affinity")


def _after_fork() -> None:
    """A child keeps what is known, and must not use its parent's connection."""
    _exchange.group, _exchange.connected = _group(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
