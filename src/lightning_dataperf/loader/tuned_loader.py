"""TunedLoader.

Its state is `{"format": 1, "rank": 0, "world_size": 1, "random": ..., "loader": ...}`. `random` has the global
generators, and `loader` is what `Resumable.state` gives.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from types import TracebackType
from typing import Any

from torch.utils.data import Dataset

from lightning_dataperf.compat import accelerate, lightning
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import AttachedLoader, Attachment
from lightning_dataperf.loader.managed import ManagedLoader, make_resumable
from lightning_dataperf.loader.resume import random_state
from lightning_dataperf.loader.resume.resumable import Resumable
from lightning_dataperf.loader.seeds import EpochPosition, LoaderSeeds
from lightning_dataperf.loader.sharding import data_rank, is_sharded
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.registry import TunerRegistry
from lightning_dataperf.loader.tuning.tuner import MakePolicy, Tuner
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.loop import LoopTimer
from lightning_dataperf.process import host
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.report.schema import Decision, LoaderPlacement, Report
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import warn_fallback

STATE_FORMAT = 1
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

    With a Lightning `Trainer`, add `WorkerTuner` instead. Other attributes pass through to your loader. To
    `isinstance` this is no `DataLoader`, so that no framework rebuilds it without the tuner.

    Args:
        loader: Your `DataLoader`, or a library's wrapper of one. With several ranks it must be sharded already.
        min_workers: Never use fewer workers than this, even if memory is short, unless workers would change the data.
        max_workers: Never use more. By default the limit is this rank's share of the machine.
        seed: For random augmentation. By default it follows the random state, as the stock loader's does. If you
            pass it, give two loaders in one loop different seeds.
        sharded: `True` says that this rank's loader is meant to be as it is, where we cannot see any sharding.
        ray_address: "auto", or the "host:port" of a running Ray cluster, whose other nodes then load too whenever this
            one cannot keep up. The dataset and its code are sent there. `max_workers` counts only the local workers.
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
        ray_address: str | None = None,
    ) -> None:
        is_dataset = isinstance(loader, Dataset) and not wrappers.inner_loaders(loader)
        if is_dataset or isinstance(loader, (str, bytes)) or not isinstance(loader, Iterable):
            raise TypeError(
                f"`loader` must be a DataLoader; got {type(loader).__name__}. "
                "For a dataset, write `TunedLoader(DataLoader(dataset, batch_size=...))`."
            )
        if isinstance(loader, ManagedLoader):
            raise TypeError("`loader` is already tuned. Pass the DataLoader itself.")
        self._range = arguments.worker_range(min_workers, max_workers)
        self._seed = arguments.optional_whole_number("seed", seed)
        self._ray_address = arguments.ray_address("ray_address", ray_address, max_workers)
        self._sharded = sharded
        self._fabric = lightning.unwrap_fabric(loader)
        self._counters: dict[str, Any] = {"epoch": None, "passes": 0}
        """The epoch that the user set, and the passes since then."""
        self._reset(self._fabric[0] if self._fabric else loader)

    def _reset(self, loader: Any) -> None:
        super().__init__(loader)
        seed, address = self._seed, self._ray_address  # The registry must not hold `self`.
        self._tuners = TunerRegistry(self._range, self._make_policy, lambda _: LoaderSeeds(seed), ray_address=address)
        self._thread, self._timer = threading.get_ident(), LoopTimer()
        self._position: list[EpochPosition] = []
        """Of the current pass. The attachments hold this list, and not us, so that dropping us stops the workers."""
        self._loaded: tuple[int | None, random_state.Snapshot] | None = None
        """The epoch and the random state that `load_state_dict` was given, until that pass goes on."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this, and that is all that we see of accelerate's `prepare`."""
        if accelerate.is_preparing(sys._getframe(1)) and not accelerate.is_prepared(self.loader):
            raise TypeError(
                "accelerate cannot prepare a TunedLoader: it would neither shard it nor sync gradients at its last "
                "batch. Prepare the DataLoader first: `TunedLoader(accelerator.prepare(loader))`."
            )
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and none of the workers."""
        kept = ("loader", "_range", "_seed", "_ray_address", "_sharded", "_fabric")
        return {name: vars(self)[name] for name in kept} | {"_counters": dict(self._counters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset(self.loader)

    @property
    def decisions(self) -> list[Decision]:
        """Each change of settings, with its `.step` (batches so far), `.workers`, `.remote_workers` and `.reason`."""
        return self._tuners.decisions

    @property
    def _placements(self) -> list[LoaderPlacement]:
        return list(self._tuners.placements().values())

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, for augmentation and for the sampler. If you never call this, each pass is one epoch on."""
        epoch = arguments.whole_number("epoch", epoch)
        if self._loaded is not None and self._loaded[0] != epoch:  # The script goes on with another epoch.
            self._loaded = None
            make_resumable(self).leave_pass()
        if self._loaded is None:
            self._counters.update(epoch=epoch, passes=0)
        lightning.set_sampler_epoch(self.loader, epoch)
        if not wrappers.is_bare(self.loader) and callable(own := getattr(self.loader, "set_epoch", None)):
            own(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where this rank's loop is in its data, with the global random state. It loads under `weights_only=True`.

        A loader that has a `state_dict` of its own gives that instead.
        """
        rank, world_size = host.rank_and_world_size()
        random = self._loaded[1] if self._loaded else random_state.snapshot(random_state.GLOBAL)
        return {
            "format": STATE_FORMAT,
            "rank": rank,
            "world_size": world_size,
            "random": random_state.encoded(random, random_state.GLOBAL),
            "loader": make_resumable(self).state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next pass goes on from that state. Call this last before the loop: it sets the global random state."""
        if not isinstance(state_dict, dict) or not {"format", "loader"} <= state_dict.keys():
            raise ValueError("`state_dict` must be what `TunedLoader.state_dict()` returned.")
        if state_dict["format"] != STATE_FORMAT:
            raise ValueError(
                f"`state_dict` has format {state_dict['format']!r}, and this release reads {STATE_FORMAT}. "
                "Upgrade lightning-dataperf."
            )
        resumable, state, (rank, world_size) = make_resumable(self), state_dict["loader"], host.rank_and_world_size()
        self._loaded, foreign = None, state_dict["rank"] != rank
        random = {} if foreign else random_state.decoded(state_dict["random"], random_state.GLOBAL)
        if changes := ["the number of ranks"] if state_dict["world_size"] != world_size else resumable.changes(state):
            self._counters.update(state["counters"])
            warnings.warn(
                f"TunedLoader: {' and '.join(changes)} changed since the state was saved, so the resume is not exact. "
                "The next pass starts from its first batch, in a new order.",
                stacklevel=2,
            )
        else:
            resumable.load(state, foreign)
            if resumable.in_a_pass:
                self._loaded = (self._epoch_and_repeats()[0], random)
        random_state.restore(random)

    def report(self) -> Report:
        """The data time of the steps that have ended, in `DataTimeMonitor`'s form, under `loops["train"]`."""
        rank, world_size = host.rank_and_world_size()
        loops = {"train": self._timer.report()}
        tuning: dict[str, Any] = {"decisions": self.decisions, "placements": self._placements}
        machine: dict[str, Any] = {"cores": host.Host().cores(), "machine_cores": host.machine_cores()}
        return Report(loops, clock=self._timer.clock, rank=rank, world_size=world_size, **tuning, **machine)

    def close(self) -> None:
        super().close()
        self._timer.end_step()
        self._tuners.conclude()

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
            lightning.hide_loader_states(Patches(), trainer, TunedLoader)
            return iter(())
        self._check_sharding(None)
        return self._timer.time(self._begin_epoch, self.__len__, cuda_api.in_use())

    @property
    def _tuner(self) -> Tuner:
        return self._tuners.of("loader")

    def _attach(self) -> None:
        """On first use, when the process group exists and the dataset is as the loop will see it."""

        def attach(number: int) -> Attachment:
            tuner = self._tuners.of(wrappers.inner_name("loader", number))
            inner = None if wrappers.is_bare(self.loader) else (number, tuner.seeds)
            attachment = Attachment(tuner, partial(_position_of, self._position, inner))
            attachment.thread = self._thread
            return attachment

        self._attached = self._attached or AttachedLoader(self.loader, attach)

    def _new_resumable(self) -> Resumable:
        self._attach()
        resumable = super()._new_resumable()
        resumable.counters = self._counters
        return resumable

    def _epoch_and_repeats(self) -> tuple[int, int]:
        epoch, passes = self._counters["epoch"], self._counters["passes"]
        return (passes, 0) if epoch is None else (epoch, passes)

    def _begin_epoch(self) -> Iterator[Any]:
        if self._resumable is not None and self._resumable.empty:
            return iter(())
        counters, loaded, self._loaded = self._counters, self._loaded, None
        if self._fabric:
            lightning.set_sampler_epoch(self.loader, sum(self._epoch_and_repeats()))
        elif (
            counters["epoch"] is None
            and type(told := getattr(getattr(self.loader, "sampler", None), "epoch", 0)) is int
        ):
            counters["passes"] = max(counters["passes"], told)  # A framework that resumes tells only the sampler.
        first = not self._position
        rank = data_rank(self.loader, 0 if self._seed is None else host.rank_and_world_size()[0])
        self._position[:] = [EpochPosition((rank, *self._epoch_and_repeats()))]
        if first:
            self._attach()
            self._warn_of_repeats()
            self._record_passes()
        try:
            batches = self._batches()
        finally:
            counters["passes"] += 1
        if loaded is not None:  # The run that never stopped did nothing between the checkpoint and its next batch.
            random_state.restore(loaded[1])
        if self._fabric and (target := self._fabric[1]) is not None:
            return (lightning.move_to_device(batch, target) for batch in batches)
        return batches

    def _record_passes(self) -> None:
        if "state_dict" not in vars(self):
            try:
                make_resumable(self)
            except Exception as error:
                warn_fallback("the loader's position cannot be recorded, so `state_dict()` will not work", error)

    def _warn_of_repeats(self) -> None:
        if self._seed is not None and self._counters["epoch"] is None and wrappers.is_bare(self.loader):
            if _first_passes.get(self.loader) == (self._seed, self._position[0]) and self._resumable is None:
                self._tuner.tell_once(
                    "repeats",
                    "this DataLoader has been wrapped before with this `seed`, so any random augmentation repeats "
                    "that run's. Wrap it once, outside the epoch loop, or call `set_epoch`.",
                )
            _first_passes[self.loader] = (self._seed, self._position[0])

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


def _position_of(current: list[EpochPosition], inner: tuple[int, LoaderSeeds] | None) -> EpochPosition:
    """A wrapper may hold several DataLoaders, and start each many times in one pass. Each time needs other seeds."""
    if inner is None:
        return current[0]
    key = (*current[0].key, inner[0])
    return EpochPosition((*key, inner[1].repeats(key)))
