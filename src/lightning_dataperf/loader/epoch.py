"""One pass over a loader: its indices, its seeds, and how far it is expected to go."""

import copy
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
        self.indices, self.first, self.horizon = indices, 0, moment.horizon
        """The loop is expected to ask for the positions from `first` to before `horizon`."""
        self._seeds, self._pass = seeds, seeds.begin_pass(moment.place, moment.offset)
        self._place = seeds.place(indices.base_seed, self._pass.place)
        self._held: list[Any] = []

    def part(self, first: int, length: int) -> "Epoch":
        """The same pass with the same seeds, for a loader that takes several epochs from one iterator."""
        part = copy.copy(self)
        part.first, part.horizon = first, first + length
        return part

    def seed(self, position: int) -> BatchSeed:
        return BatchSeed(self._place, self._pass.offset + position, self._pass.held)

    def hold(self, generators: Sequence[Any]) -> None:
        """Take the generators that the dataset holds now. Those that this pass has seen keep their places."""
        if generators != self._held:
            known = dict(zip(map(id, self._held or generators), self._pass.held, strict=False))
            places = self._seeds.held_places(generators, self._pass.place)
            self._held = list(generators)
            self._pass.held = tuple(map(known.get, map(id, generators), places))

    def drew_from(self, numbers: Iterable[int]) -> None:
        """A delivered batch drew from these held generators."""
        if fresh := sorted({number for number in numbers if number < len(self._held)} - set(self._pass.counted)):
            self._pass.counted += tuple(fresh)
            for history in resets.histories(self._held[number] for number in fresh):
                history.count_pass()
