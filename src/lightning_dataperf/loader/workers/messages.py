"""The messages between the main process and a worker."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_dataperf.introspect.watch import Change
from lightning_dataperf.loader.seeding import BatchSeed
from lightning_dataperf.loader.transport.arena import Slot
from lightning_dataperf.loader.transport.packing import Packed
from lightning_dataperf.loader.workers.failure import Failure
from lightning_dataperf.measure.load_cost import LoadCost


class Request(NamedTuple):
    """Load this batch into this slot. With `recheck`, load it twice and compare."""

    indices: Packed
    seed: BatchSeed
    slot: Slot | None
    recheck: bool = False


class Cancel(NamedTuple):
    """Skip the requests that you have not begun."""


class Ready(NamedTuple):
    """The worker has started. `changed` says whether `worker_init_fn` changed its copy of the dataset."""

    changed: bool


class Unsupported(NamedTuple):
    """This worker cannot do what the user's loader does."""

    reason: str


class Recheck(NamedTuple):
    """The leaves that differed in a second load of one batch, and the CPU time that finding out took."""

    differing: frozenset[str]
    cpu_s: float


class Reply(NamedTuple):
    """A worker answers each request, in the order given. A cancelled one has no batch and no failure."""

    batch: Packed | None = None
    failure: Failure | Unsupported | None = None
    cost: LoadCost = LoadCost()
    needed_bytes: int = 0
    changes: tuple[Change, ...] = ()
    first: bool = False
    drew_from: Sequence[int] = ()
    recheck: Recheck | None = None
    lazy_generator: str | None = None
