"""Which clips a rank takes, pass after pass."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.base import check_not_idle
from lightning_dataperf.datamodule.position import Position
from lightning_dataperf.measure import labels
from lightning_dataperf.video.loading.batches import Clip, Loaded, Order
from lightning_dataperf.video.planning import clips
from lightning_dataperf.video.planning.clips import Clips


@dataclass
class Supply:
    """What a loader needs of its datamodule."""

    clips: Clips
    batch_size: int
    rank: int
    world_size: int
    load: Callable[[Iterator[Order], int], Generator[Loaded, None, None]]
    """Takes the orders, and the key of `transform`'s draws."""
    note_skipped: Callable[[dict[str, str]], None]

    def at(self, places: range, key: int = 0, shuffled: bool = False) -> list[Clip]:
        rows, firsts = self.clips.at(np.array(places), key, shuffled)
        return list(zip(rows.tolist(), firsts.tolist(), strict=True))


@labels.datamodule("video")
class EvaluationLoader:
    """Every pass begins at the first clip of this rank's shard."""

    def __init__(self, supply: Supply, key: int) -> None:
        self._supply, self._key = supply, key
        self._shard = clips.shard(0, supply.clips.total, supply.rank, supply.world_size)

    def __len__(self) -> int:
        return math.ceil(len(self._shard) / self._supply.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        supply, size, delivered = self._supply, self._supply.batch_size, 0
        orders = (Order(step, supply.at(self._shard[step * size :][:size])) for step in range(len(self)))
        with contextlib.closing(supply.load(orders, shuffle.key_for(self._key, supply.rank))) as batches:
            for batch, faults in batches:
                supply.note_skipped(faults)
                if batch is not None:
                    delivered += 1
                    yield batch
        check_not_idle(delivered, supply.world_size)


@labels.datamodule("video")
class TrainingLoader:
    """Every pass is a new epoch, except the first after a resume. A place is `epoch * (clips + 1) + clips done`."""

    def __init__(self, supply: Supply, position: Position, shuffled: bool, owner: Any) -> None:
        self._supply, self._position, self._shuffled, self._owner = supply, position, shuffled, owner

    def __len__(self) -> int:
        return clips.training_steps(self._supply.clips.total, self._supply.batch_size, self._supply.world_size)[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        supply, position = self._supply, self._position
        epoch, done = divmod(position.next, supply.clips.total + 1)
        restored, position.restored = position.restored, False
        first = math.ceil(done / (supply.batch_size * supply.world_size))
        if done and not (restored and self._end(done) > done and self._owner._goes_on_after(first)):
            epoch, done, first = epoch + 1, 0, 0
        key, base = shuffle.key_for(position.seed, epoch), epoch * (supply.clips.total + 1)
        planned, delivered = itertools.tee(self._steps(done))
        orders = (self._order(step, places, key) for step, places in enumerate(planned, first))
        with contextlib.closing(supply.load(orders, shuffle.key_for(key, supply.rank))) as batches:
            for places, (batch, faults) in zip(delivered, batches, strict=False):
                assert batch is not None
                supply.note_skipped(faults)
                position.advance(base + places.start, base + places.stop)
                yield batch

    @property
    def sampler(self) -> "TrainingLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Epochs count themselves, unless a run resumes at a later one with no state of ours."""
        if not self._position.next:
            self._position.restart(self._position.seed, epoch * (self._supply.clips.total + 1))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._owner.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._owner.load_state_dict(state_dict)

    def _end(self, done: int) -> int:
        return clips.step_end(done, self._supply.clips.total, self._supply.batch_size, self._supply.world_size)

    def _steps(self, done: int) -> Iterator[range]:
        while (end := self._end(done)) > done:
            yield range(done, end)
            done = end

    def _order(self, step: int, places: range, key: int) -> Order:
        supply = self._supply
        own = clips.shard(places.start, places.stop, supply.rank, supply.world_size)
        spots = (shuffle.key_for(key, own.start, number) % supply.clips.total for number in itertools.count())
        stand_ins = (supply.at(range(spot, spot + 1), key)[0] for spot in spots)
        return Order(step, supply.at(own, key, self._shuffled), stand_ins)
