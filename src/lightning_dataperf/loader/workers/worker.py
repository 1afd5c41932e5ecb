"""A worker process: takes orders, loads batches into their slots, and replies."""

import pickle
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader import seeding
from lightning_dataperf.loader.reader import Reader
from lightning_dataperf.loader.transport.arena import Mapping, SlotWriter
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.loader.tuning.model import QUICK_LOAD_S
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.loader.workers.messages import Cancel, Order, Ready, Reply, Unfit
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.probe import Probe
from lightning_dataperf.process import child
from lightning_dataperf.util.log import describe

_THOROUGH_BATCHES = 2


@dataclass
class Brief:
    """What a worker starts from. A forked one inherits it; any other gets it as its first message."""

    reader: Reader
    worker_init_fn: Any
    worker_id: int
    worker_count: int
    key: bytes
    inspect: bool
    mapping: Mapping | None = None
    blas_libraries: list[str] | None = None
    arena_file: Any = None
    settings: dict[str, str] | None = None
    set_up: bool = False


@labels.worker_target
@labels.stage("start")
def run(channel: Channel, brief: Brief | None, parent_pid: int, from_main_thread: bool) -> None:
    child.leave_signals_to_parent()
    child.die_with_parent(parent_pid, from_main_thread)
    try:
        brief = _adopt(brief) if brief else _receive(channel)
    except Exception as error:
        channel.send(Unfit(describe(error)), block=True)
        return
    if failure := _initialise(brief):
        channel.send(failure, block=True)
        return
    channel.send(Ready(brief.set_up), block=True)
    _Server(channel, brief).serve()


def _adopt(brief: Brief) -> Brief:
    child.keep_sharing_pages()
    child.stop_sharing_descriptors()
    brief.reader.survey.watch.spare_shared_pages()
    return brief


def _receive(channel: Channel) -> Brief:
    brief: Brief = pickle.loads(channel.receive(block=True)[0])
    if brief.arena_file is not None:
        brief.mapping = Mapping(brief.arena_file.detach())
    ours = brief.reader.survey.settings
    for name, value in (brief.settings or {}).items():
        if ours.get(name) != value:
            raise ValueError(f"`{name}` has another value in a new process")
    brief.reader.survey.watch.read_contents()
    return brief


def _initialise(brief: Brief) -> Failure | None:
    child.keep_large_allocations()
    child.yield_to_parent()
    child.use_one_thread()
    child.limit_blas(child.thread_pool_libraries() if brief.blas_libraries is None else brief.blas_libraries)
    seeding.seed_all(brief.key, ())
    _set_worker_info(brief, brief.key)
    if brief.worker_init_fn is not None and not lightning.seeds_only(brief.worker_init_fn):
        try:
            brief.worker_init_fn(brief.worker_id)
        except Exception as error:
            return Failure.of(error)
        brief.set_up = bool(brief.reader.survey.watch.changes(libraries=True, thorough=True))
        if brief.set_up:  # It may have made new generators.
            brief.reader.resurvey()
            brief.reader.survey.watch.read_contents()
    return None


def _set_worker_info(brief: Brief, key: bytes) -> None:
    seed = seeding.integer_seed(key)
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=brief.worker_id, num_workers=brief.worker_count, seed=seed, dataset=brief.reader.dataset
    )


class _Server:
    def __init__(self, channel: Channel, brief: Brief) -> None:
        self._channel, self._brief, self._reader = channel, brief, brief.reader
        self._served = 0
        # A `collate_fn` that keeps what it made must not find it overwritten, so one of the user's proves itself first.
        self._in_place = brief.reader.collate_fn is default_collate

    @labels.stage("idle")
    def serve(self) -> None:
        orders: deque[Order] = deque()
        while True:
            for message in self._channel.receive(block=not orders):
                if isinstance(message, Cancel):
                    for _ in orders:
                        self._channel.send(Reply(), block=True)
                    orders.clear()
                else:
                    orders.append(message)
            if self._channel.closed:
                return
            if orders:
                self._channel.send(self._fill(orders.popleft()), block=True)

    @labels.stage("transport")
    def _fill(self, order: Order) -> Reply:
        probe = Probe()
        mapping, first = self._brief.mapping, self._served == 0
        writer = SlotWriter(None)
        if mapping and order.slot:
            writer = SlotWriter(mapping.view(order.slot), partial(mapping.prepare, order.slot))
        _set_worker_info(self._brief, order.key)  # Datasets seed generators from it.
        allocate = writer.allocate if self._in_place else _nowhere
        loaded = self._reader.load(unpack(order.indices), order.key, allocate, first and self._brief.inspect)
        changes = self._reader.survey.watch.changes(libraries=False, thorough=self._served < _THOROUGH_BATCHES)
        if first and changes:
            known = len(self._reader.survey.generators)
            self._reader.resurvey()
            self._reader.survey.watch.read_contents()
            if len(self._reader.survey.generators) > known:  # Made on first use, so this batch drew from it unseeded.
                loaded = self._reader.load(unpack(order.indices), order.key, allocate)
        self._in_place |= first and not changes
        self._served += 1
        batch, failure = None, None
        if loaded.error is not None:
            failure = Failure.of(loaded.error)
        else:
            try:
                batch = pack(loaded.batch, writer)
            except Exception as error:
                return Reply(failure=Unfit(f"its batches cannot leave a worker ({describe(error)})"))
        # Packing a small batch costs as much as loading it, and the main process would not have to pack.
        cost = probe.cost() if loaded.cost.wall_s > QUICK_LOAD_S else loaded.cost
        return Reply(batch, failure, cost, writer.needed_bytes, tuple(changes), first, loaded.long_sum, loaded.drew)


def _nowhere(size: int) -> None:
    return None
