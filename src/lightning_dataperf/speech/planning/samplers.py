"""Which batches a rank takes, and what happens as each one reaches the loop."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning_dataperf.datamodule.base import check_has_batches
from lightning_dataperf.datamodule.resume import StatefulLoader, TrainingPosition
from lightning_dataperf.loader.planned import PlannedLoader, PlannedSampler
from lightning_dataperf.measure import labels
from lightning_dataperf.speech.loading.checks import BatchChecker
from lightning_dataperf.speech.loading.dataset import Job, JobDataset, LoadedJob
from lightning_dataperf.speech.loading.metrics import SpeechMetrics
from lightning_dataperf.speech.planning.index_plan import IndexPlan
from lightning_dataperf.speech.planning.stream_plan import StreamPlan

Plan = IndexPlan | StreamPlan
_MAX_EMPTY_BATCHES = 100


@labels.datamodule("speech")
class TrainingSampler(PlannedSampler):
    """Yields this rank's training batches. In each step, the ranks take the stream's next batches in turn."""

    def __init__(
        self,
        plan: Plan,
        dataset: JobDataset,
        position: TrainingPosition,
        metrics: SpeechMetrics,
        checker: BatchChecker,
        steps: int,
        ranks: tuple[int, int],
    ) -> None:
        super().__init__(*ranks)
        self._plan, self._dataset, self._position, self._metrics, self._steps = plan, dataset, position, metrics, steps
        self._checker = checker

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        start = self._position.next
        self._plan.release(start)
        return map(self._job, range(start + self.rank, start + self._steps * self.num_replicas, self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Only matters when a run resumes at a later epoch from a checkpoint without the datamodule's state."""
        if epoch and not self._position.next and not self._position.restored:
            self._position.restart(self._position.seed, epoch * self._steps * self.num_replicas)

    def deliver(self, loaded: Iterator[LoadedJob]) -> Iterator[Any]:
        self._metrics.begin_epoch()
        for job in loaded:
            start = job.place - self.rank
            self._checker.check(job)
            batch = self._replacement(job.place) if job.empty else job.batch
            for place in range(start, start + self.num_replicas) if self._metrics.active else ():
                self._metrics.add(*self._plan.contents(place))
            self._position.advance(start, start + self.num_replicas)
            self._plan.release(self._position.next)
            yield batch

    def _job(self, place: int) -> Job:
        return self._plan.job(place)._replace(seed=(self._plan.seed, "train"))

    def _replacement(self, place: int) -> Any:
        """Every rank must take this step, so a batch with no readable cut is replaced by a later one."""
        for ahead in range(1, _MAX_EMPTY_BATCHES):
            job = self._dataset[self._job(place + ahead * self.num_replicas)]
            self._checker.check(job._replace(skipped={}))
            if not job.empty:
                return job.batch
        name, fault = next(iter(job.skipped.items()))
        raise RuntimeError(
            f"{_MAX_EMPTY_BATCHES} batches in a row had no readable audio. Check the paths; a relative one starts "
            f"from the working directory. One of them is {name} ({fault})."
        )


@labels.datamodule("speech")
class FixedOrderSampler(PlannedSampler):
    """Yields the same batches in every pass, for evaluation and `overfit_batches`."""

    def __init__(
        self, jobs: Callable[[], Iterable[Job]], length: int | None, checker: BatchChecker, ranks: tuple[int, int]
    ) -> None:
        super().__init__(*ranks)
        self._jobs, self._length, self._checker = jobs, length, checker

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no known length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._jobs())

    def deliver(self, loaded: Iterator[LoadedJob]) -> Iterator[Any]:
        delivered = 0
        for job in loaded:
            self._checker.check(job)
            if not job.empty:
                delivered += 1
                yield job.batch
        check_has_batches(delivered, self.num_replicas)


class SpeechTrainingLoader(PlannedLoader, StatefulLoader):
    """The DataLoader over a `TrainingSampler`."""
