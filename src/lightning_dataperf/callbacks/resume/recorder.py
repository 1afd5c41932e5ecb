"""Following the fit loop, so that a checkpoint at any moment can say where the run would have gone on from."""

import enum
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from lightning_dataperf.callbacks.resume.hooks import EpochHooks, training_flags
from lightning_dataperf.callbacks.resume.ranks import Offers
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.epoch_metrics import EpochMetrics
from lightning_dataperf.compat.fit_loop import FitLoop
from lightning_dataperf.compat.torch import write_count
from lightning_dataperf.datamodule.resume import StatefulLoader
from lightning_dataperf.loader.managed import ManagedLoader, TrainerLoader, make_resumable
from lightning_dataperf.loader.resume import random_state
from lightning_dataperf.loader.resume.random_state import Snapshot
from lightning_dataperf.loader.resume.resumable import LoaderMark, Resumable

_POSITIONS_KEPT = 3
"""A rank is at most one step ahead of rank 0, and there may be a validation between the two."""


class Next(str, enum.Enum):
    """What the run does next."""

    STEP = "step"
    VALIDATION = "validation"
    """All that follows a step: validation if it is due, and then `AFTER_VALIDATION`."""
    AFTER_VALIDATION = "after validation"
    AFTER_EPOCH = "after epoch"
    EPOCH = "epoch"


class _BeforeFetch(NamedTuple):
    """The random state and each training loader's position, just before Lightning asked for a batch."""

    random: Snapshot
    loaders: dict[str, LoaderMark]


class _ResumePoint(NamedTuple):
    """A point from which the run can go on."""

    next: Next
    progress: dict[str, Any]
    validations: int
    """How many this call of `fit` has finished."""
    random: Snapshot
    fetch: _BeforeFetch | None
    """That of the next batch to train on, if Lightning has asked for it already."""
    val: dict[str, Any] | None = None
    """The validation loaders' states, if a validation has moved them since."""

    @property
    def within_epoch(self) -> bool:
        return self.next not in (Next.AFTER_EPOCH, Next.EPOCH)

    @property
    def key(self) -> str:
        return f"{self.progress['epoch']} {self.progress['total_batches']} {self.validations} {self.within_epoch}"


class Recorder:
    """Its methods that take `inner` wrap the fit loop's, which `compat.fit_loop.HOOKS` names."""

    def __init__(self, trainer: Any, loop: FitLoop) -> None:
        self.trainer, self.loop = trainer, loop
        self.hooks, self.epoch_metrics = EpochHooks(trainer, self._dataloaders), EpochMetrics(trainer)
        self.train: dict[str, Resumable] = {}
        self.val: dict[str, Resumable] = {}
        cuda = cuda_api.cuda(trainer.strategy.root_device)
        self.generators = random_state.GLOBAL | ({"cuda": cuda.generator()} if cuda else {})
        self.next: Next | None = None
        """`None` until the first step."""
        self.hold_loaders = False
        """New training loaders yield nothing, until a resume has given them their state."""
        self.first_flags: dict[str, bool] = {}
        """The model's `training_flags` as the loop began."""
        self._request: tuple[int, Snapshot, dict[str, str]] = (0, {}, {})
        """The epoch, the random state and the small attributes with which `train_dataloader()` was last called."""
        self._epoch_random: Snapshot = {}
        self._fetch: _BeforeFetch | None = None
        self._begun: deque[_ResumePoint] = deque(maxlen=_POSITIONS_KEPT)
        """Where this epoch's latest steps and validations began."""
        self._weights: list[torch.Tensor] = []
        self._step_at_begin = self._writes_at_begin = self._validations = 0
        self._in_step = self._in_validation = self._hooks_are_next = False
        self._stopped: Offers | None = None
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
        for resumable in self.train.values():
            resumable.empty = False
        self.train = {}
        self.loop.forget_loaders()

    def set_up_data(self, inner: Callable[[], None]) -> None:
        if self.loop.will_request_loader:
            self._request, self._fetch = (self.trainer.current_epoch, self._random(), self.hooks.small_values()), None
        inner()
        if self._hooks_are_next:  # Each epoch calls this just before its first hooks, and a finder among them again.
            self._hooks_are_next, self._epoch_random = False, self._random()
            self.hooks.begin()

    def begin_epoch(self, inner: Callable[[], None]) -> None:
        self._begun.clear()
        self._hooks_are_next = True
        self.hooks.run(inner)
        module = self.trainer.lightning_module
        weights = (*module.parameters(), *module.buffers())
        self._weights = [each for each in weights if not (is_lazy(each) or each.is_inference())]

    def begin_steps(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        if self.trainer.current_epoch or self._fetch is None:  # The first epoch's loaders have started already.
            self.mark_fetch()
        inner(fetcher)

    def step(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        earlier, self._stopped = self._fetched_ahead(), None
        fetch = self.mark_fetch()
        self._begin(_ResumePoint(Next.STEP, self.loop.progress(), self._validations, fetch.random, earlier or fetch))
        self.next, self._in_step = Next.VALIDATION, True
        try:
            inner(fetcher)
        except StopIteration:
            self.next, self._in_step = Next.STEP, False
            raise
        self._in_step = False
        self.epoch_metrics.merge()

    def after_step(self, inner: Callable[[Any], None], fetcher: Any) -> None:
        if self.loop.validates_only_to_stop():
            self.next = Next.AFTER_VALIDATION
            self._stopped = self.offers()
        try:
            inner(fetcher)
        except SystemExit:  # Lightning raises this for SIGTERM: within validation, or when all is done.
            self.next = self.next if self._in_validation else Next.STEP
            raise
        self.next, self._in_validation = Next.STEP, False

    def validate(self, inner: Callable[[], Any]) -> Any:
        if not self.trainer.sanity_checking and self.next is not None:
            self._begin(self._now(self.next))
            states = {name: each.state(rescan=False) for name, each in self.val.items()}
            for number, position in enumerate(list(self._begun)):
                self._begun[number] = position._replace(val=position.val or states)
            self._in_validation = True
        return inner()

    def end_validation(self, inner: Callable[[], Any]) -> Any:
        if self._in_validation:
            self.next, self._in_validation = Next.AFTER_VALIDATION, False
            self._validations += 1
        return inner()

    def end_epoch(self, inner: Callable[[], None]) -> None:
        if self.next is not None and self.loop.is_stopping and not self.loop.at_last_batch:
            self._stopped = self._stopped or self.offers()  # Lightning counts this epoch as done, and it is not.
        else:
            self.next, self._stopped = Next.AFTER_EPOCH, None
            self._begun.clear()
            for resumable in self.train.values():
                resumable.leave_pass()
                resumable.empty = False
        self.epoch_metrics.log_the_rest()
        try:
            inner()
        except SystemExit:  # Lightning raises this for SIGTERM once the epoch is wholly done.
            self.next = Next.EPOCH
            raise
        self.next = Next.EPOCH
        self.epoch_metrics.forget_ours()

    def mark_fetch(self) -> _BeforeFetch:
        # Our datamodules know by themselves which batches the loop has not trained on.
        loaders = {name: each.mark(not isinstance(each.loader, StatefulLoader)) for name, each in self.train.items()}
        self._fetch = _BeforeFetch(self._random(), loaders)
        return self._fetch

    def offers(self) -> Offers:
        """This rank's state. A rank above 0 adds those at the positions where rank 0 may be."""
        if self._stopped is not None or self.next is None:
            return self._stopped or {}
        present = now = self._now(self.next)
        if self._in_step and now.progress["batches"] == self._begun[-1].progress["batches"]:
            done = {name: now.progress[name] + 1 for name in ("batches", "total_batches")}
            now = now._replace(progress=now.progress | done)
            present = self._begun[-1] if self._step_at_begin == self.trainer.global_step else now
        elif self._in_validation:
            present = now = self._begun[-1]
        offers = {}
        if present.progress["total_batches"]:
            repeats = bool(self._begun) and present is self._begun[-1]
            changed = repeats and self._writes_at_begin != sum(map(write_count, self._weights))
            offers[present.key] = self._state(present) | {"changes_weights_again": changed}
        for position in (now, *self._begun) if offers and self.trainer.global_rank else ():
            if position.key not in offers:
                offers[position.key] = state = self._state(position)
                for name, each in self.train.items():
                    if isinstance(each.loader, StatefulLoader):  # Ranks share that state, and rank 0's is saved.
                        state["train"][name].pop("own", None)
        return offers

    def _begin(self, position: _ResumePoint) -> None:
        self._begun.append(position)
        self._step_at_begin, self._writes_at_begin = self.trainer.global_step, sum(map(write_count, self._weights))

    def _dataloaders(self) -> dict[str, Any]:
        return {
            lightning.loader_name(name, number): loader
            for name, each in (self.train | self.val).items()
            for number, loader in enumerate(each.parts.inner)
        }

    def _fetched_ahead(self) -> _BeforeFetch | None:
        return self._fetch if self.loop.has_fetched_ahead else None

    def _now(self, following: Next) -> _ResumePoint:
        position = _ResumePoint(following, self.loop.progress(), self._validations, self._random(), None)
        return position._replace(fetch=self._fetched_ahead()) if position.within_epoch else position

    def _state(self, position: _ResumePoint) -> dict[str, Any]:
        within, fetch = position.within_epoch, position.fetch
        flags = training_flags(self.trainer.lightning_module)
        if self.trainer.validating:
            flags |= {f"{path}/training": mode for path, mode in self.loop.modes_before_validation().items()}
        return {
            "next": position.next.value,
            "progress": position.progress,
            "metrics": self.loop.metrics(),
            "epoch_metrics": self.epoch_metrics.save() if within else [],
            "before_hooks": self.hooks.before if within else {},
            "attributes": self.hooks.after if within else self.hooks.now(),
            "flags": {name: flag for name, flag in flags.items() if flag != self.first_flags.get(name)},
            "random": self._encoded(position.random),
            "fetch_random": self._encoded(fetch.random if fetch else position.random),
            "epoch_random": self._encoded(self._epoch_random) if within else {},
            "request": {
                "epoch": self._request[0],
                "random": self._encoded(self._request[1]),
                "attributes": {key: text for key, text in self._request[2].items() if key in self.hooks.after},
            },
            "train": {name: each.state(fetch and fetch.loaders[name], True) for name, each in self.train.items()},
            "val": position.val or {name: each.state() for name, each in self.val.items()},
        }

    def _random(self) -> Snapshot:
        return random_state.snapshot(self.generators)

    def _encoded(self, states: Snapshot) -> dict[str, str]:
        return random_state.encoded(states, self.generators)
