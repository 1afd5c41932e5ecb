"""A worker process: takes requests, loads batches into their slots, and replies."""

from collections import deque
from collections.abc import Callable
from functools import partial

from torch.utils.data import default_collate

from lightning_dataperf.loader.executors.dataset_copy import DatasetCopy, WorkerSetup
from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.executors.messages import Ready, Reply, Request, Unsupported
from lightning_dataperf.loader.transport.arena import SlotFile, SlotWriter
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.transport.collate import nowhere
from lightning_dataperf.loader.transport.packing import pack, unpack
from lightning_dataperf.measure import labels
from lightning_dataperf.measure.load_cost import QUICK_LOAD_S, LoadTimer
from lightning_dataperf.util.log import describe

Arrive = Callable[[], tuple[WorkerSetup, SlotFile | None, bool]]
"""A launcher's part of a new process's set-up. It gives the user's objects, the slots, and whether it was forked."""


@labels.worker_target
@labels.stage("start")
def run_worker(channel: Channel, arrive: Arrive, worker_id: int) -> None:
    if started := start(channel, arrive, worker_id, probing=False):
        Server(channel, *started).serve()


def start(
    channel: Channel, arrive: Arrive, worker_id: int, probing: bool
) -> tuple[DatasetCopy, SlotFile | None] | None:
    """Set this process up, and tell the main process how that went."""
    try:
        setup, mapping, forked = arrive()
        copy = DatasetCopy(setup, worker_id, forked, probing)
        outcome = copy.initialise()
    except Exception as error:
        outcome = Unsupported(f"a worker could not take over the dataset ({describe(error)})")
    channel.send(outcome, block=True)
    return (copy, mapping) if isinstance(outcome, Ready) else None


class Server:
    """The worker's loop."""

    def __init__(self, channel: Channel, copy: DatasetCopy, mapping: SlotFile | None) -> None:
        self._channel, self._copy, self._mapping = channel, copy, mapping
        # A `collate_fn` that keeps its result must not find it overwritten. The user's gets slots from the second
        # batch on, if the first changed nothing.
        self._in_place = copy.fetcher.collate_fn is default_collate

    @labels.stage("idle")
    def serve(self) -> None:
        requests: deque[Request] = deque()
        while True:
            requests += self._channel.receive(block=not requests)
            if self._channel.closed:
                return
            self._channel.send(self.answer(requests.popleft()), block=True)

    @labels.stage("transport")
    def answer(self, request: Request) -> Reply:
        timer, mapping, writer = LoadTimer(), self._mapping, SlotWriter(None)
        if mapping and request.slot:
            writer = SlotWriter(mapping.view(request.slot), partial(mapping.prepare, request.slot))
        allocate = writer.allocate if self._in_place else nowhere
        loaded, drew_from, effects = self._copy.load(unpack(request.indices), request.seed, allocate)
        self._in_place |= self._copy.loads == 1 and not self._copy.has_changed
        if loaded.error is not None:
            return Reply(None, Failure.of(loaded.error), loaded.cost, drew_from, effects)
        fetcher = self._copy.fetcher
        try:
            batch = pack(loaded.batch, writer, fetcher.with_workers, None if fetcher.with_workers else fetcher.holds)
        except Exception as error:
            return Reply(None, cannot_leave(error))
        # Packing a small batch costs as much as loading it, and the main process would not have to pack.
        cost = timer.cost() if loaded.cost.wall_s > QUICK_LOAD_S else loaded.cost
        return Reply(batch, None, cost, drew_from, effects, writer.needed_bytes)


def cannot_leave(error: Exception) -> Unsupported:
    return Unsupported(f"its batches cannot leave a worker ({describe(error)})")
