"""Following the fit loop, so that a checkpoint at any moment can say where the run would have gone on from."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import epoch_metrics, lightning
from lightning_dataperf.compat.fit_loop import FitLoop
from lightning_dataperf.datamodule.resume import StatefulLoader
from lightning_dataperf.loader.managed import ManagedLoader, TrainerLoader, make_resumable
from lightning_dataperf.loader.resume import random_state
from lightning_dataperf.loader.resume.random_state import Snapshot
from lightning_dataperf.loader.resume.resumable import Mark, Resumable


class Next(str, enum.Enum):
    """What the run does next."""

    STEP = "step"
    VALIDATION = "validation"
    """All that follows a step: validation if it is due, and then `AFTER_VALIDATION`."""
    AFTER_VALIDATION = "after validation"
    AFTER_EPOCH = "after epoch"
    EPOCH = "epoch"


class _Marks(NamedTuple):
    """The random state and each training loader's place, at one moment."""

    random: Snapshot
    loaders: dict[str, Mark]
    global_step: int
    progress: dict[str, Any]


class Recorder:
    """Its methods that take `inner` wrap the fit loop's, which `compat.fit_loop.HOOKS` names."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.loop = trainer, FitLoop(trainer)
        self.train: dict[str, Resumable] = {}
        self.val: dict[str, Resumable] = {}
        cuda = cuda_api.cuda(trainer.strategy.root_device)
        self.generators = random_state.GLOBAL | ({"cuda": cuda.generator()} if cuda else {})
        self.next: Next | None = None
        """`None` until the first step."""
        self.hold_loaders = False
        """New training loaders yield nothing, until a resume has given them their state."""
        self._request: tuple[int, Snapshot] = (0, {})
        """The epoch and the random state in which `train_dataloader()` was last called."""
        self._epoch_random: Snapshot = {}
        self._fetching: list[_Marks] = []
        """Before the last two times that Lightning asked for a batch."""
        self._before_validation: Snapshot = {}
        self._in_step = self._in_validation = self._ahead = False
        self._stopped: dict[str, Any] | None = None
        """The state at the moment when the run was told to stop within an epoch."""

    def adopt(self, loop: str, index: int, loader: Any) -> ManagedLoader:
        proxy = loader if isinstance(loader, ManagedLoader) else TrainerLoader(loader)
        resumable, name = make_resumable(proxy), lightning.loader_name(loop, index)
        resumable.name, resumable.recording = name, loop == "train"
        resumable.empty = self.hold_loaders and loop == "train"
        (self.train if loop == "train" else self.val)[name] = resumable
        return proxy

    def drop_early_loaders(self) -> None:
        """`estimated_stepping_batches` sets them up before the loop's state is restored, so a resume does it again."""
        self.hold_loaders = False
        if self.train:
            for resumable in self.train.values():
                resumable.empty = False
            self.train = {}
            self.loop.forget_loaders()

    def set_up_data(self, inner: Callable[[], None]) -> None:
        if self.loop.will_request_loader:
            self._request, self._fetching = (self.trainer.current_epoch, self._random()), []
        inner()
        self._epoch_random = self._random()  # Each epoch calls this just before its first hooks.

    def begin_steps(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        if self.trainer.current_epoch or not self._fetching:  # The first epoch's loaders have started already.
            self.mark_fetch()
        inner(fetcher)

    def step(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        self._ahead, self._stopped = self.loop.has_fetched_ahead, None
        self.mark_fetch()
        self.next, self._in_step = Next.VALIDATION, True
        try:
            inner(fetcher)
        except StopIteration:
            self.next, self._in_step = Next.STEP, False
            raise
        self._in_step = False

    def after_step(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        if self.loop.validates_only_to_stop():
            self.next = Next.AFTER_VALIDATION
            self._stopped = self.state()
        try:
            inner(fetcher)
        except SystemExit:  # Lightning raises this for SIGTERM: within validation, or when all is done.
            self.next = self.next if self._in_validation else Next.STEP
            raise
        self.next, self._in_validation = Next.STEP, False

    def validate(self, inner: Callable[[], Any]) -> Any:
        self._before_validation, self._in_validation = self._random(), not self.trainer.sanity_checking
        return inner()

    def end_validation(self, inner: Callable[[], Any]) -> Any:
        if self._in_validation:
            self.next, self._in_validation = Next.AFTER_VALIDATION, False
        return inner()

    def end_epoch(self, inner: Callable[[], None]) -> None:
        if self.next is not None and self.loop.is_stopping and not self.loop.at_last_batch:
            self._stopped = self._stopped or self.state()  # Lightning counts this epoch as done, and it is not.
        else:
            self.next, self._stopped = Next.AFTER_EPOCH, None
            for resumable in self.train.values():
                resumable.leave_pass()
                resumable.empty = False
        try:
            inner()
        except SystemExit:  # Lightning raises this for SIGTERM once the epoch is wholly done.
            self.next = Next.EPOCH
            raise
        self.next = Next.EPOCH

    def mark_fetch(self) -> None:
        # Our datamodules know by themselves which batches the loop has not trained on.
        loaders = {
            name: each.mark(self.loop.fetches_ahead and not isinstance(each.loader, StatefulLoader))
            for name, each in self.train.items()
        }
        marks = _Marks(self._random(), loaders, self.trainer.global_step, self.loop.progress())
        self._fetching = [*self._fetching[-1:], marks]

    def state(self) -> dict[str, Any] | None:
        """This rank's."""
        if self._stopped is not None or self.next is None:
            return self._stopped
        following, progress, random, marks = self.next, self.loop.progress(), self._random(), None
        within = following not in (Next.AFTER_EPOCH, Next.EPOCH)
        if self._in_step and progress["batches"] == (began := self._fetching[-1]).progress["batches"]:
            if began.global_step == self.trainer.global_step:  # The step is taken again.
                following, progress, random = Next.STEP, began.progress, began.random
                marks = self._fetching[0 if self._ahead else -1]
            else:
                progress |= {"batches": progress["batches"] + 1, "total_batches": progress["total_batches"] + 1}
        elif self._in_validation:
            random = self._before_validation
        if not progress["total_batches"]:
            return None
        if marks is None and within and self.loop.has_fetched_ahead:
            marks = self._fetching[-1]
        train = {name: each.state(marks and marks.loaders[name], True) for name, each in self.train.items()}
        return {
            "next": following.value,
            "progress": progress,
            "metrics": self.loop.metrics(),
            "epoch_metrics": epoch_metrics.save(self.trainer) if within else [],
            "random": self._encoded(random),
            "fetch_random": self._encoded(marks.random if marks else random),
            "epoch_random": self._encoded(self._epoch_random) if within else {},
            "request": {"epoch": self._request[0], "random": self._encoded(self._request[1])},
            "train": train,
            "val": {name: each.state() for name, each in self.val.items()},
        }

    def _random(self) -> Snapshot:
        return random_state.snapshot(self.generators)

    def _encoded(self, states: Snapshot) -> dict[str, str]:
        return random_state.encoded(states, self.generators)
