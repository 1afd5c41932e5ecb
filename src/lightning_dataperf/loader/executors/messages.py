"""The messages between the main process and a worker."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.seeds import BatchSeed
from lightning_dataperf.loader.transport.arena import Slot
from lightning_dataperf.loader.transport.packing import Packed
from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.process.side_effects import FileState


class Request(NamedTuple):
    """Load this batch into this slot."""

    indices: Packed
    seed: BatchSeed
    slot: Slot | None


class Ready(NamedTuple):
    """The worker has started."""

    states: dict[str, str]
    """Of each generator that `worker_init_fn` seeded or made."""


class Unsupported(NamedTuple):
    """This worker cannot do what the user's loader does."""

    reason: str


class Effects(NamedTuple):
    """What a load did besides making its batch."""

    changed: str | None = None
    """One of the user's own objects."""
    changed_a_library: bool = False
    made_generator: str | None = None
    forbidden: str | None = None
    """What a `SideEffectGuard` stopped or noticed."""
    files_read: Sequence[FileState] = ()


class Reply(NamedTuple):
    """A worker answers each request, in the order given."""

    batch: Packed | None
    failure: Failure | Unsupported | None
    cost: LoadCost = LoadCost()
    drew_from: Sequence[str] = ()
    effects: Effects = Effects()
    needed_bytes: int = 0
