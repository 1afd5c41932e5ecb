"""The seeds of all the loaders of one trainer, and their place in a checkpoint."""

import json
from typing import Any

import torch.distributed as dist

from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.process.rank_store import RankStore

FORMAT = 1


class RunSeeds:
    """Each rank may have drawn seeds of its own. It posts them, so that the rank which saves a checkpoint has all."""

    def __init__(self, seed: int | None, rank: int, world_size: int) -> None:
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._loaders: dict[str, Seeds] = {}

    def of(self, name: str) -> Seeds:
        if name not in self._loaders:
            self._loaders[name] = Seeds(self._seed, self._post)
        return self._loaders[name]

    def state(self) -> dict[str, Any]:
        posted = self._store.read(list(map(str, range(self._world_size)))) if self._store else {}
        ranks = {rank: json.loads(text) for rank, text in posted.items()}
        return {"format": FORMAT, "ranks": ranks | {str(self._rank): self._own_state()}}

    def load(self, state: dict[str, Any]) -> None:
        """A rank that the saved run did not have takes rank 0's seeds. Its own rank still sets its draws apart."""
        if state["format"] != FORMAT:
            raise ValueError(f"the checkpoint's seeds have format {state['format']}, and this release reads {FORMAT}")
        for name, saved in state["ranks"].get(str(self._rank), state["ranks"]["0"]).items():
            seeds = self.of(name)
            seeds.seed, seeds.origins = saved["seed"], list(saved["origins"])
        self._post()

    @property
    def _store(self) -> RankStore | None:
        return RankStore("seeds") if self._world_size > 1 and dist.is_initialized() else None

    def _own_state(self) -> dict[str, Any]:
        return {name: {"seed": seeds.seed, "origins": list(seeds.origins)} for name, seeds in self._loaders.items()}

    def _post(self) -> None:
        if self._store:
            self._store.post(str(self._rank), json.dumps(self._own_state()))
