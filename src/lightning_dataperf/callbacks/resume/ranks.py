"""Bringing every rank's state to the rank that writes the checkpoint, with no collective."""

import base64
import pickle
import sys
import time
from typing import Any

from lightning_dataperf.process.rank_store import RankStore

PATIENCE_S, PATIENCE_AFTER_FAILURE_S = 60.0, 5.0
_POLL_S = 0.002


def gather(state: Any, moment: object, rank: int, world_size: int, patience_s: float) -> dict[str, Any]:
    """By rank. Rank 0 waits for those that are saving at the same `moment`, and the others get only their own."""
    found = {str(rank): state}
    if world_size == 1:
        return found
    store, prefix, deadline = RankStore("resume"), f"{moment!r} ", time.monotonic() + patience_s
    if rank:
        store.post(str(rank), prefix + base64.b64encode(pickle.dumps(state)).decode())
        return found
    while (
        missing := [name for name in map(str, range(world_size)) if name not in found]
    ) and time.monotonic() < deadline:
        for name, text in store.read(missing).items():
            if text.startswith(prefix):
                found[name] = _interned(pickle.loads(base64.b64decode(text.removeprefix(prefix))))
        time.sleep(_POLL_S)
    return found


def _interned(value: Any) -> Any:
    """Ranks often have equal random states, and a checkpoint holds one object once."""
    if type(value) is dict:
        return {key: _interned(member) for key, member in value.items()}
    if type(value) is list:
        return list(map(_interned, value))
    return sys.intern(value) if type(value) is str else value
