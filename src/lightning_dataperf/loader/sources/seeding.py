"""Seeding the batches of one pass, and moving each generator on so that the next pass draws other numbers."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from lightning_dataperf.loader.seeds import GLOBAL_NAMES, BatchSeed, LoaderSeeds, PassSeeds
from lightning_dataperf.util import generators
from lightning_dataperf.util.generators import NAMED


class PassSeeding:
    """Made at the pass's first batch, whose index is above 0 after a resume."""

    def __init__(self, seeds: LoaderSeeds, record: PassSeeds, named: Mapping[str, Any], first_index: int) -> None:
        self._seeds, self._record, self._named = seeds, record, named
        self._states_at_start: Mapping[str, str] = {}
        for name in [name for name, index in record.first_draws.items() if index >= first_index]:
            del record.first_draws[name]  # The run that we resume had loaded further than its checkpoint.
            if not record.from_workers:
                record.keys.pop(name, None)
        if seeds.seed is not None:
            record.keys |= seeds.keys_for(dict.fromkeys(GLOBAL_NAMES, ""), record.epoch_key)

    def set_all_keys(self, in_worker: Mapping[str, str], held_here: Mapping[str, str]) -> None:
        """For a loader with workers: from the states in worker 0, and those that the held generators have here."""
        record, self._states_at_start = self._record, held_here
        states = {name: f"{state}+{record.reuses}" for name, state in in_worker.items()}
        self._set_keys(states, states.keys() - record.keys.keys())
        record.from_workers = True

    def ahead(self, index: int) -> BatchSeed:
        """For a worker. Its batch is void if it draws from a generator that has no key yet."""
        return BatchSeed(dict(self._record.keys), self._record.offset + index)

    @property
    def keyed(self) -> Set[str]:
        return self._record.keys.keys()

    def now(self, index: int) -> BatchSeed:
        """For the main process, where a generator's present state is the one that the stock loader would use.

        Seeding costs as much as a small batch, so it stops if the first batch draws nothing. A later batch then draws
        as the stock loader's would, and those after it are seeded.
        """
        seed = self.ahead(index)
        if (seed.keys or not index) and self._named:
            return seed._replace(keys={**self._seeds.keys_for(self._unkeyed(), self._record.epoch_key), **seed.keys})
        return seed

    def note_draws(self, names: Iterable[str], index: int) -> None:
        """The batch at `index` was delivered, and drew from these generators."""
        record = self._record
        if not (first := [name for name in names if name in self._named and name not in record.first_draws]):
            return
        record.first_draws |= dict.fromkeys(first, index)
        unkeyed = [name for name in first if name not in record.keys]
        if unkeyed:
            self._set_keys(self._unkeyed(), unkeyed)
        for name in first:
            if name in unkeyed or (name not in NAMED and not self._has_moved(name)):
                generators.advance(self._named[name])

    def _has_moved(self, name: str) -> bool:
        """As one that the sampler shares has. Moving that further would change the next pass's order."""
        now = generators.digest(self._named[name])
        return self._states_at_start.get(name, now) != now

    def _unkeyed(self) -> dict[str, str]:
        return {name: generators.digest(each) for name, each in self._named.items() if name not in self._record.keys}

    def _set_keys(self, states: Mapping[str, str], names: Iterable[str]) -> None:
        keys = self._seeds.keys_for(states, self._record.epoch_key)
        self._record.keys |= {name: keys[name] for name in sorted(names)}
        for state, key in {states[name]: keys[name] for name in sorted(names)}.items():
            self._seeds.remember(state, key)
