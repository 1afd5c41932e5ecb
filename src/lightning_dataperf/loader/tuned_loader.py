"""TunedLoader."""

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.elastic import Elastic
from lightning_dataperf.loader.epoch import Moment
from lightning_dataperf.loader.managed import ManagedLoader, set_up
from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.loader.sharding import data_rank, is_sharded
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.tuner import MAX_DECISIONS, MakePolicy, Tuner
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.loop import LoopTimer
from lightning_dataperf.process import host
from lightning_dataperf.report.schema import Decision, Report
from lightning_dataperf.util import arguments

_first_passes: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


@labels.tuned_loader
class TunedLoader(ManagedLoader):
    """A `DataLoader` that finds its own worker count as it runs, for plain loops, Fabric and other frameworks.

    Example::

        loader = TunedLoader(DataLoader(dataset, batch_size=64, shuffle=True))
        for epoch in range(10):
            loader.set_epoch(epoch)
            for batch in loader:
                ...
        print(loader.report().to_dict())
        loader.close()

    With a Lightning `Trainer`, add `WorkerTuner` instead.

    Args:
        loader: Your `DataLoader`, already sharded among the ranks if there are several.
        min_workers: Never use fewer workers than this, unless workers would change the data.
        max_workers: Never use more. By default the limit is this rank's share of the machine.
        seed: For random augmentation. By default it follows torch's random state, as the stock loader's does.
        sharded: `True` says that this rank's loader is meant to be as it is, where we cannot see any sharding.
    """

    _make_policy: MakePolicy = Policy

    def __init__(
        self,
        loader: Iterable[Any],
        min_workers: int = 0,
        max_workers: int | None = None,
        seed: int | None = None,
        *,
        sharded: bool = False,
    ) -> None:
        if isinstance(loader, (Dataset, str, bytes)) or not isinstance(loader, Iterable):
            raise TypeError(
                f"`loader` must be a DataLoader; got {type(loader).__name__}. "
                "For a dataset, write `TunedLoader(DataLoader(dataset, batch_size=...))`."
            )
        if isinstance(loader, ManagedLoader):
            raise TypeError("`loader` is already tuned. Pass the DataLoader itself.")
        self._range = arguments.worker_range(min_workers, max_workers)
        self._seed = arguments.optional_whole_number("seed", seed)
        self._sharded = sharded
        self._fabric = lightning.unwrap_fabric(loader)
        self._epoch: int | None = None
        self._passes = 0
        self._reset(self._fabric[0] if self._fabric else loader)

    def _reset(self, loader: Any) -> None:
        super().__init__(loader)
        self._decisions: deque[Decision] = deque(maxlen=MAX_DECISIONS)
        self._tuner = Tuner("loader", self._range, self._decisions.append, self._make_policy)
        self._timer = LoopTimer()
        self._moment: list[Moment] = []
        """Of the current pass. The placement holds this list, and not us, so that dropping us stops the workers."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and none of the workers."""
        kept = ("loader", "_range", "_seed", "_sharded", "_fabric", "_epoch", "_passes")
        return {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset(self.loader)

    @property
    def decisions(self) -> list[Decision]:
        """Each change of settings, with its `.step` (batches so far), `.workers` and `.reason`."""
        return list(self._decisions)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, for augmentation and for the sampler. If you never call this, each pass is one epoch on."""
        self._epoch, self._passes = arguments.whole_number("epoch", epoch), 0
        lightning.set_sampler_epoch(self.loader, epoch)

    def report(self) -> Report:
        """The data time of the steps that have ended, in `DataTimeMonitor`'s form, under `loops["train"]`."""
        rank, world_size = host.rank_and_world_size()
        loops = {"train": self._timer.report()}
        return Report(loops, decisions=self.decisions, clock=self._timer.clock, rank=rank, world_size=world_size)

    def close(self) -> None:
        super().close()
        self._timer.end_step()
        self._tuner.conclude(self.loader)

    def __enter__(self) -> "TunedLoader":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        if trainer := lightning.trainer_probing(sys._getframe(1)):
            self._check_sharding(trainer)
            self._sharded = True
            return iter(())
        self._check_sharding(None)
        cuda = cuda_api.cuda() if torch.cuda.is_initialized() else None
        return self._timer.time(self._begin_epoch, self.__len__, cuda)

    def _begin_epoch(self) -> Iterator[Any]:
        epoch, repeats = (self._passes, 0) if self._epoch is None else (self._epoch, self._passes)
        self._passes += 1
        if self._fabric:
            lightning.set_sampler_epoch(self.loader, epoch + repeats)
        elif self._epoch is None and type(told := getattr(getattr(self.loader, "sampler", None), "epoch", 0)) is int:
            epoch = max(epoch, told)  # A framework that resumes tells only the sampler.
            self._passes = epoch + 1
        first, rank = not self._moment, host.rank_and_world_size()[0]
        self._moment[:] = [Moment((data_rank(self.loader, rank) if self._seed is None else rank, epoch, repeats))]
        if first:
            self._tuner.rank = rank
            self._placed = set_up(self.loader, self._tuner, Seeds(self._seed), partial(self._moment.__getitem__, 0))
            self._warn_of_repeats()
        batches = self._batches()
        if self._fabric and (target := self._fabric[1]) is not None:
            return (lightning.move_to_device(batch, target) for batch in batches)
        return batches

    def _warn_of_repeats(self) -> None:
        if self._seed is not None and self._epoch is None and isinstance(self._placed, Elastic):
            if _first_passes.get(self.loader) == (self._seed, self._moment[0]):
                self._tuner.tell_once(
                    "repeats",
                    "this DataLoader has been wrapped before with this `seed`, so any random augmentation repeats "
                    "that run's. Wrap it once, outside the epoch loop, or call `set_epoch`.",
                )
            _first_passes[self.loader] = (self._seed, self._moment[0])

    def _check_sharding(self, trainer: Any) -> None:
        world_size = host.rank_and_world_size()[1]
        if world_size == 1 or self._sharded or self._fabric or (sharded := is_sharded(self.loader)):
            return
        if trainer is not None and not lightning.shards_loaders(trainer):
            return
        if trainer is None and sharded is None:
            doubt = "cannot see that each rank gets its own samples. If so, pass `sharded=True`; if not, wrap it later."
            self._tuner.tell_once("sharding", doubt)
            return
        raise RuntimeError(
            f"This TunedLoader is not sharded, so all {world_size} ranks would see the same samples: frameworks shard "
            "only a DataLoader. Wrap it later, after sharding. With a Trainer, pass the DataLoader and add "
            "`WorkerTuner()`; with Fabric, write `TunedLoader(fabric.setup_dataloaders(loader))`; in your own loop, "
            "give it a DistributedSampler. If each rank already has its own data, pass `sharded=True`."
        )
