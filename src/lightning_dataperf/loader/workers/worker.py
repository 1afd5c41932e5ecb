"""A worker process: takes requests, loads batches into their slots, and replies."""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import set_worker_info
from lightning_dataperf.introspect.watch import Change, made_by_a_library
from lightning_dataperf.loader.check import leaves
from lightning_dataperf.loader.fetch import Fetcher, Loaded
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport.arena import Mapping, SlotWriter
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.transport.collate import Allocate, nowhere
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.loader.tuning.model import QUICK_LOAD_S
from lightning_dataperf.loader.workers import handover
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Cancel, Ready, Recheck, Reply, Request, Unsupported
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import LoadTimer
from lightning_dataperf.process import checking, child
from lightning_dataperf.util import generators
from lightning_dataperf.util.log import describe

_THOROUGH_BATCHES = 2


class LoadingCode(NamedTuple):
    """The user's objects. They travel together, since a `worker_init_fn` may refer to the dataset."""

    fetcher: Fetcher
    worker_init_fn: Any
    settings: dict[str, str]
    """What the dataset's code read in the main process, and must read in a new one too."""


@dataclass
class WorkerConfig:
    """What a worker starts from. A forked one inherits `code` and `mapping`; any other gets them as files."""

    worker_id: int | None
    """`None` for a probe that loads as the main process does."""
    worker_count: int
    seed: BatchSeed
    seeds_itself: bool
    """The dataset seeds its own generators for each batch, as our speech datamodule's does."""
    code: LoadingCode | None = None
    mapping: Mapping | None = None
    code_file: Any = None
    arena_file: Any = None


@labels.worker_target
@labels.stage("start")
def run_worker(channel: Channel, config: WorkerConfig, parent: child.Parent) -> None:
    if copy := start(channel, config, parent):
        _Server(channel, copy).serve()


def start(channel: Channel, config: WorkerConfig, parent: child.Parent) -> "DatasetCopy | None":
    """Set this process up, and tell the main process how that went."""
    child.attach(parent)
    try:
        copy = DatasetCopy(config, _adopt(config.code) if config.code else _receive(config))
    except Exception as error:
        channel.send(Unsupported(describe(error)), block=True)
        return None
    outcome = copy.initialise()
    channel.send(outcome, block=True)
    return copy if isinstance(outcome, Ready) else None


def _adopt(code: LoadingCode) -> LoadingCode:
    child.stop_sharing_descriptors()
    code.fetcher.scan.watch.spare_shared_pages()
    return code


def _receive(config: WorkerConfig) -> LoadingCode:
    code: LoadingCode = handover.load(config.code_file)
    if config.arena_file is not None:
        config.mapping = Mapping(config.arena_file.detach())
    for name, value in code.settings.items():
        if code.fetcher.scan.settings.get(name) != value:
            raise ValueError(f"`{name}` has another value in a new process")
    code.fetcher.scan.watch.read_contents()
    return code


class DatasetCopy:
    """The dataset in a worker or a probe. Each load reports what it changed there."""

    def __init__(self, config: WorkerConfig, code: LoadingCode) -> None:
        self.config, self.fetcher, self._worker_init_fn = config, code.fetcher, code.worker_init_fn
        self.loads, self.library_changed = 0, False
        self.lazy_generator: str | None = None
        """Where a library has made a generator on first use. Each worker would make the same one."""

    def initialise(self) -> Ready | Failure:
        config = self.config
        child.keep_large_allocations()
        child.yield_to_parent()
        if config.worker_id is None:
            return Ready(False)
        child.use_one_thread()
        if self.fetcher.scan.shared:
            self.fetcher.scan.watch.accept_library_changes()  # Our own, to the environment.
        config.seed.apply()
        self._set_worker_info(config.seed)
        if self._worker_init_fn is None or lightning.seeds_only(self._worker_init_fn):
            return Ready(False)
        saved = generators.save(self.fetcher.generators)
        try:
            self._worker_init_fn(config.worker_id)
        except Exception as error:
            return Failure.of(error)
        if self.fetcher.had_workers:  # Else the stock loader would never have called it.
            moved = set(map(id, generators.moved_since(saved)))
            self.fetcher.reseeded = {number for number, (each, _) in enumerate(saved) if id(each) in moved}
        changed = bool(self.fetcher.scan.watch.changes(libraries=True, thorough=True))
        if changed or self.fetcher.reseeded:
            self._rescan()
        return Ready(changed)

    def load(
        self, indices: Any, seed: BatchSeed, allocate: Allocate, watch_draws: bool = False
    ) -> tuple[Loaded, list[Change]]:
        self._set_worker_info(seed)  # Datasets seed generators from it.
        loaded = self.fetcher.load(indices, seed, allocate, watch_draws)
        scan = self.fetcher.scan
        changes = scan.watch.changes(libraries=True, thorough=self.loads < _THOROUGH_BATCHES)
        self.library_changed |= any(not change.own for change in changes)
        if not self.config.seeds_itself:
            self.lazy_generator = self.lazy_generator or made_by_a_library(changes)
        if not scan.shared:  # That is never checked, so nothing shows that its libraries' changes are harmless.
            changes = [change for change in changes if change.own]
        self.loads += 1
        if self.loads == 1 and changes and self._rescan():  # This batch drew from the new generators unseeded.
            loaded = self.fetcher.load(indices, seed, allocate, watch_draws)
        return loaded, changes

    def _rescan(self) -> bool:
        """Whether there are new generators."""
        known = len(self.fetcher.generators)
        self.fetcher.rescan(keep_numbers=True)
        self.fetcher.scan.watch.read_contents()
        return len(self.fetcher.generators) > known

    def _set_worker_info(self, seed: BatchSeed) -> None:
        if self.config.worker_id is not None:
            set_worker_info(self.config.worker_id, self.config.worker_count, seed.integer, self.fetcher.dataset)


class _Server:
    """The worker's loop."""

    def __init__(self, channel: Channel, copy: DatasetCopy) -> None:
        self._channel, self._copy = channel, copy
        # A `collate_fn` that keeps its result must not find it overwritten. The user's gets slots from the second
        # batch on, if the first changed nothing.
        self._in_place = copy.fetcher.collate_fn is default_collate

    @labels.stage("idle")
    def serve(self) -> None:
        requests: deque[Request] = deque()
        while True:
            for message in self._channel.receive(block=not requests):
                if isinstance(message, Cancel):
                    for _ in requests:
                        self._channel.send(Reply(), block=True)
                    requests.clear()
                else:
                    requests.append(message)
            if self._channel.closed:
                return
            if requests:
                self._channel.send(self._answer(requests.popleft()), block=True)

    @labels.stage("transport")
    def _answer(self, request: Request) -> Reply:
        timer, mapping, first = LoadTimer(), self._copy.config.mapping, not self._copy.loads
        writer = SlotWriter(None)
        if mapping and request.slot:
            writer = SlotWriter(mapping.view(request.slot), partial(mapping.prepare, request.slot))
        allocate = writer.allocate if self._in_place else nowhere
        loaded, changes = self._copy.load(unpack(request.indices), request.seed, allocate)
        if self._copy.lazy_generator:
            return Reply(lazy_generator=self._copy.lazy_generator)
        self._in_place |= first and not changes
        if loaded.error is not None:
            return Reply(None, Failure.of(loaded.error), loaded.cost, 0, tuple(changes), first)
        try:
            batch = pack(loaded.batch, writer, self._copy.fetcher.had_workers)
        except Exception as error:
            return Reply(failure=cannot_leave(error))
        # Packing a small batch costs as much as loading it, and the main process would not have to pack.
        cost = timer.cost() if loaded.cost.wall_s > QUICK_LOAD_S else loaded.cost
        recheck = self._recheck(request, loaded.batch) if request.recheck and not changes else None
        return Reply(batch, None, cost, writer.needed_bytes, tuple(changes), first, loaded.drew_from, recheck)

    def _recheck(self, request: Request, batch: Any) -> Recheck:
        began, first = time.process_time(), leaves.digests(batch)
        with checking.only_checking():
            again = self._copy.fetcher.load(unpack(request.indices), request.seed, nowhere)
        differing = leaves.differing(first, leaves.digests(again.batch)) if again.error is None else ()
        return Recheck(frozenset(differing), time.process_time() - began)


def cannot_leave(error: Exception) -> Unsupported:
    return Unsupported(f"its batches cannot leave a worker ({describe(error)})")
