"""The loaders, which pick this rank's clips for each pass."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.datamodule.base import check_has_batches
from lightning_dataperf.datamodule.resume import StatefulLoader
from lightning_dataperf.measure import labels
from lightning_dataperf.video.loading.batches import BatchPlan
from lightning_dataperf.video.planning.clips import Clips, shard, step_ranges, training_steps

_Load = Callable[[Iterator[BatchPlan], int], Generator[dict[str, Any], None, None]]
"""Decodes batches, given their plans and the seed for `transform`."""


@labels.generator_loader
@labels.datamodule("video")
class VideoEvaluationLoader:
    """Yields this rank's shard of the clips, in the same order in every pass."""

    shuffle = False

    def __init__(self, clips: Clips, batch_size: int, ranks: tuple[int, int], load: _Load, key: int) -> None:
        self._clips, self._load, self._key, (self._rank, self._world_size) = clips, load, key, ranks
        self._shard, self._batch_size = shard(range(clips.total), *ranks), batch_size

    def __len__(self) -> int:
        return math.ceil(len(self._shard) / self._batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        size, delivered = self._batch_size, 0
        plans = (BatchPlan(step, self._clips.at(self._shard[step * size :][:size])) for step in range(len(self)))
        with contextlib.closing(self._load(plans, shuffle.key_for(self._key, self._rank))) as batches:
            for batch in batches:
                delivered += 1
                yield batch
        check_has_batches(delivered, self._world_size)


@labels.generator_loader
@labels.datamodule("video")
class VideoTrainingLoader(StatefulLoader):
    """Yields a new epoch in each pass, or the rest of a resumed one. A place is `epoch * (clips + 1) + done`."""

    def __init__(self, clips: Clips, batch_size: int, ranks: tuple[int, int], load: _Load, datamodule: Any) -> None:
        self._clips, self._batch_size, self._load, (self._rank, self._world_size) = clips, batch_size, load, ranks
        self.datamodule, self._position = datamodule, datamodule._position

    def __len__(self) -> int:
        return training_steps(self._clips.total, self._batch_size, self._world_size)[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        position, total = self._position, self._clips.total
        epoch, done = divmod(position.next, total + 1)
        restored, position.restored = position.restored, False
        first = math.ceil(done / (self._batch_size * self._world_size))
        if done and not (restored and any(self._steps(done)) and self.datamodule._resumes_epoch_after(first)):
            epoch, done, first = epoch + 1, 0, 0
        key, base = shuffle.key_for(position.seed, epoch), epoch * (total + 1)
        plans = (self._plan(step, places, key) for step, places in enumerate(self._steps(done), first))
        with contextlib.closing(self._load(plans, shuffle.key_for(key, self._rank))) as batches:
            for places, batch in zip(self._steps(done), batches, strict=False):
                position.advance(base + places.start, base + places.stop)
                yield batch

    @property
    def sampler(self) -> "VideoTrainingLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Only matters when a run resumes at a later epoch from a checkpoint without the datamodule's state."""
        if not self._position.next:
            self._position.restart(self._position.seed, epoch * (self._clips.total + 1))

    def _steps(self, done: int) -> Iterator[range]:
        return step_ranges(done, self._clips.total, self._batch_size, self._world_size)

    def _plan(self, step: int, places: range, key: int) -> BatchPlan:
        own = shard(places, self._rank, self._world_size)
        at_random = (shuffle.key_for(key, own.start, number) % self._clips.total for number in itertools.count())
        replacements = (self._clips.at([place], key)[0] for place in at_random)
        return BatchPlan(step, self._clips.at(own, key, self._clips.rules.shuffled), replacements)
