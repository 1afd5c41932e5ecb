"""The seeds of all the loaders of one trainer, and their place in a checkpoint.

Format 2 is `{"format": 2, "ranks": {"0": {"train": {"first": {"torch": ...}, "early": [...], ...}}}}`. `first` has a
digest of each generator's first state, and `early` the states that came again, with their seed keys.
"""

import json
from collections import defaultdict
from typing import Any

import torch.distributed as dist

from lightning_dataperf.loader.seeds import FORMAT, LoaderSeeds, SeedKey
from lightning_dataperf.process.rank_store import RankStore
from lightning_dataperf.util.log import say

_OLD_FORMAT = "the checkpoint is from release 0.4.0, so random augmentation goes on with other numbers."


class RunSeeds:
    """Each rank may have drawn seeds of its own. It posts them, so that the rank which saves a checkpoint has all."""

    def __init__(self, seed: int | None, rank: int, world_size: int) -> None:
        self._seed, self._rank, self._world_size, self._fit = seed, rank, world_size, False
        self._loaders: dict[str, LoaderSeeds] = {}
        self._known: dict[str, dict[str, SeedKey]] = defaultdict(dict)
        """By loop. Lightning gives training the random state that the sanity check had, and a resume skips that."""

    def begin_call(self, fit: bool) -> None:
        self._fit = fit
        for seeds in self._loaders.values():
            seeds.in_a_fit = fit
            if fit:
                seeds.forget_states()

    def of(self, name: str) -> LoaderSeeds:
        if name not in self._loaders:
            self._loaders[name] = LoaderSeeds(self._seed, self._known[name.partition("[")[0]], self._post)
            self._loaders[name].in_a_fit = self._fit
        return self._loaders[name]

    def state(self) -> dict[str, Any]:
        posted = self._store.read(list(map(str, range(self._world_size)))) if self._store else {}
        ranks = {rank: json.loads(text) for rank, text in posted.items()}
        return {"format": FORMAT, "ranks": ranks | {str(self._rank): self._own_state()}}

    def load(self, state: dict[str, Any], quiet: bool) -> None:
        """A rank that the saved run did not have takes rank 0's first states. Its own rank sets its draws apart."""
        if state["format"] not in (1, FORMAT):
            raise ValueError(f"the checkpoint's seeds have format {state['format']}, and this release reads {FORMAT}")
        if state["format"] == 1 and not quiet:
            say(_OLD_FORMAT, self._rank)
        own = state["ranks"].get(str(self._rank))
        for name, saved in (own or state["ranks"]["0"]).items():
            self.of(name).load(saved if own else saved | {"early": []})

    @property
    def _store(self) -> RankStore | None:
        return RankStore("seeds") if self._world_size > 1 and dist.is_initialized() else None

    def _own_state(self) -> dict[str, Any]:
        return {name: seeds.state(exact=False) for name, seeds in self._loaders.items()}

    def _post(self) -> None:
        if self._store:
            self._store.post(str(self._rank), json.dumps(self._own_state()))
