"""What the main process and a worker say to each other."""

from typing import NamedTuple

from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader.transport.arena import Slot
from lightning_dataperf.loader.transport.packing import Packed
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.measure.probe import LoadCost


class Order(NamedTuple):
    indices: Packed
    key: bytes
    slot: Slot | None


class Cancel(NamedTuple):
    """Skip the orders that you have not begun."""


class Ready(NamedTuple):
    changed: bool
    """Whether `worker_init_fn` changed this copy of the dataset."""


class Unfit(NamedTuple):
    """This worker cannot do what the user's loader does."""

    reason: str


class Reply(NamedTuple):
    """A worker answers each order, in the order given. A cancelled one has no batch and no failure."""

    batch: Packed | None = None
    failure: Failure | Unfit | None = None
    cost: LoadCost = LoadCost()
    needed_bytes: int = 0
    changes: tuple[Change, ...] = ()
    first: bool = False
    long_sum: str | None = None
    drew: bool = False
