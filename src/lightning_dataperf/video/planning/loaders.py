"""The loaders, which pick this rank's clips for each pass."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.base import check_has_batches
from lightning_dataperf.datamodule.resume import Position, StatefulLoader
from lightning_dataperf.measure import labels
from lightning_dataperf.video.loading.batches import BatchPlan, Clip
from lightning_dataperf.video.planning import clips
from lightning_dataperf.video.planning.clips import Clips


@dataclass
class ClipSource:
    """What a loader needs from its datamodule: the clips, this rank, and the function that decodes."""

    clips: Clips
    batch_size: int
    rank: int
    world_size: int
    load: Callable[[Iterator[BatchPlan], int], Generator[dict[str, Any], None, None]]
    """Takes the batches' plans, and the seed for `transform`."""

    def at(self, places: range, key: int = 0, shuffled: bool = False) -> list[Clip]:
        rows, firsts = self.clips.at(np.array(places), key, shuffled)
        return list(zip(rows.tolist(), firsts.tolist(), strict=True))


@labels.datamodule("video")
class VideoEvaluationLoader:
    """Yields this rank's shard of the clips, in the same order in every pass."""

    def __init__(self, source: ClipSource, key: int) -> None:
        self._source, self._key = source, key
        self._shard = clips.shard(0, source.clips.total, source.rank, source.world_size)

    def __len__(self) -> int:
        return math.ceil(len(self._shard) / self._source.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        source, size, delivered = self._source, self._source.batch_size, 0
        plans = (BatchPlan(step, source.at(self._shard[step * size :][:size])) for step in range(len(self)))
        with contextlib.closing(source.load(plans, shuffle.key_for(self._key, source.rank))) as batches:
            for batch in batches:
                delivered += 1
                yield batch
        check_has_batches(delivered, source.world_size)


@labels.datamodule("video")
class VideoTrainingLoader(StatefulLoader):
    """Yields a new epoch in each pass, or the rest of a resumed one. A place is `epoch * (clips + 1) + done`."""

    def __init__(self, source: ClipSource, position: Position, shuffled: bool, datamodule: Any) -> None:
        self._source, self._position, self._shuffled, self.datamodule = source, position, shuffled, datamodule

    def __len__(self) -> int:
        return clips.training_steps(self._source.clips.total, self._source.batch_size, self._source.world_size)[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        source, position = self._source, self._position
        epoch, done = divmod(position.next, source.clips.total + 1)
        restored, position.restored = position.restored, False
        first = math.ceil(done / (source.batch_size * source.world_size))
        if done and not (restored and self._end(done) > done and self.datamodule._resumes_epoch_after(first)):
            epoch, done, first = epoch + 1, 0, 0
        key, base = shuffle.key_for(position.seed, epoch), epoch * (source.clips.total + 1)
        planned, delivered = itertools.tee(self._steps(done))
        plans = (self._plan(step, places, key) for step, places in enumerate(planned, first))
        with contextlib.closing(source.load(plans, shuffle.key_for(key, source.rank))) as batches:
            for places, batch in zip(delivered, batches, strict=False):
                position.advance(base + places.start, base + places.stop)
                yield batch

    @property
    def sampler(self) -> "VideoTrainingLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Epochs are counted here. This matters only if a run resumes at a later one without our state."""
        if not self._position.next:
            self._position.restart(self._position.seed, epoch * (self._source.clips.total + 1))

    def _end(self, done: int) -> int:
        return clips.step_end(done, self._source.clips.total, self._source.batch_size, self._source.world_size)

    def _steps(self, done: int) -> Iterator[range]:
        while (end := self._end(done)) > done:
            yield range(done, end)
            done = end

    def _plan(self, step: int, places: range, key: int) -> BatchPlan:
        source = self._source
        own = clips.shard(places.start, places.stop, source.rank, source.world_size)
        draws = (shuffle.key_for(key, own.start, number) % source.clips.total for number in itertools.count())
        replacements = (source.at(range(draw, draw + 1), key)[0] for draw in draws)
        return BatchPlan(step, source.at(own, key, self._shuffled), replacements)
