"""One pass over a loader: its indices, and where it stands in the run."""

import math
from dataclasses import dataclass

from lightning_dataperf.loader import seeding
from lightning_dataperf.loader.feed import Feed


@dataclass(eq=False)
class Stream:
    feed: Feed
    place: tuple[object, ...] = ()
    """The seed, rank, epoch and whatever else tells this pass from all others."""
    offset: int = 0
    horizon: float = math.inf
    """How many batches we expect to be asked for."""

    def key(self, position: int) -> bytes:
        return seeding.batch_key(*self.place, self.offset + position)
