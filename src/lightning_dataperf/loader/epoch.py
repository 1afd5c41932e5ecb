"""One pass over a loader: its indices, its seeds, and how far it is expected to go."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lightning_dataperf.loader import resets
from lightning_dataperf.loader.indices import IndexStream
from lightning_dataperf.loader.seeding import BatchSeed, Place, Seeds


class Moment(NamedTuple):
    """Where a pass stands in the run, in terms that a resumed run arrives at too."""

    place: Place
    offset: int = 0
    """The batches of this epoch that came before a resume."""
    horizon: float = math.inf
    """How many batches we expect to be asked for."""


class Epoch:
    """Made at the first batch: Lightning calls `iter()` before it knows which epoch it resumes."""

    def __init__(self, indices: IndexStream, seeds: Seeds, moment: Moment) -> None:
        self.indices, self.horizon = indices, moment.horizon
        self._seeds, self._moment = seeds, moment
        self._place = seeds.place(indices.base_seed, moment.place)
        self._held: list[Any] = []
        self._held_places: tuple[tuple[Place, int], ...] = ()
        self._counted: set[int] = set()

    def seed(self, position: int) -> BatchSeed:
        return BatchSeed(self._place, self._moment.offset + position, self._held_places)

    def hold(self, generators: Sequence[Any]) -> None:
        """Take the generators that the dataset holds now. Those that this pass has seen keep their places."""
        if generators != self._held:
            known = dict(zip(map(id, self._held), self._held_places, strict=True))
            places = self._seeds.held_places(generators, self._moment.place)
            self._held = list(generators)
            self._held_places = tuple(map(known.get, map(id, generators), places))

    def drew_from(self, numbers: Iterable[int]) -> None:
        """A delivered batch drew from these held generators."""
        if fresh := {number for number in numbers if number < len(self._held)} - self._counted:
            self._counted |= fresh
            for history in resets.histories(self._held[number] for number in fresh):
                history.count_pass()
