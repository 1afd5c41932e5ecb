"""Bringing every rank's state to the rank that writes the checkpoint, with no collective.

A signal handler, such as SLURM's for a requeue, saves while the ranks are at different points of a step. The weights
are rank 0's. So each other rank offers its state at the last few positions, and rank 0 takes the one at its own.
"""

import base64
import itertools
import json
import pickle
import sys
import time
from collections.abc import Mapping
from typing import Any

from lightning_dataperf.process.rank_store import RankStore

PATIENCE_S, PATIENCE_AFTER_FAILURE_S = 60.0, 5.0
_POLL_S = 0.002
_fits = itertools.count()
"""A process group may outlive a call of `fit`, and its store keeps what was posted."""

Offers = Mapping[str, dict[str, Any]]
"""A rank's states, by a text that is equal on ranks at one position. Its present one comes first."""


class RankStates:
    """For one `fit`. Ranks save together, so their n-th saves belong to one checkpoint."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size, self._saves = rank, world_size, 0
        self._topic = f"resume/{next(_fits) if world_size > 1 else 0}"

    def gather(self, offers: Offers, patience_s: float) -> dict[str, Any]:
        """By rank. Rank 0 waits for the others, and they get only their own. With no offer it is empty."""
        self._saves += 1
        position = next(iter(offers), None)
        if self._rank:
            store = RankStore(self._topic)
            store.post(f"{self._rank}/{self._saves % 2}", base64.b64encode(pickle.dumps(offers)).decode())
            store.post(str(self._rank), json.dumps([self._saves, position]))
        if position is None:
            return {}
        others = self._collect(position, offers[position], patience_s) if self._world_size > 1 > self._rank else {}
        return {str(self._rank): offers[position], **others}

    def _collect(self, position: str, own: Mapping[str, Any], patience_s: float) -> dict[str, Any]:
        store, deadline, found = RankStore(self._topic), time.monotonic() + patience_s, {}
        missing = list(map(str, range(1, self._world_size)))
        while missing and time.monotonic() < deadline:
            for rank, text in store.read(missing).items():
                saves, theirs = json.loads(text)
                if saves != self._saves and theirs != position:  # The counts part if only some ranks ask for a state.
                    continue
                missing.remove(rank)
                offers = pickle.loads(base64.b64decode(store.read([name := f"{rank}/{saves % 2}"])[name]))
                if position in offers:  # All ranks must go on with the same hook, or their collectives would not match.
                    found[rank] = _interned(offers[position]) | {"next": own["next"], "progress": own["progress"]}
            time.sleep(_POLL_S)
        return found


def _interned(value: Any) -> Any:
    """Ranks often have equal random states, and a checkpoint holds one object once."""
    if type(value) is dict:
        return {key: _interned(member) for key, member in value.items()}
    if type(value) is list:
        return list(map(_interned, value))
    return sys.intern(value) if type(value) is str else value
