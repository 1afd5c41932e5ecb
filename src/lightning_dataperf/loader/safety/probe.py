"""A probe: a throwaway process that loads the samples that it is asked for, and sends back only their digests."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_dataperf.loader.executors import worker
from lightning_dataperf.loader.executors.messages import Effects
from lightning_dataperf.loader.safety.leaves import Leaves, LoadDigests
from lightning_dataperf.loader.seeds import BatchSeed
from lightning_dataperf.loader.transport.channel import Channel
from lightning_dataperf.loader.transport.collate import nowhere
from lightning_dataperf.loader.transport.packing import Packed, pack, unpack
from lightning_dataperf.process import checking
from lightning_dataperf.util.log import describe


class ProbeLoad(NamedTuple):
    """Load these indices with this seed."""

    indices: Packed
    seed: BatchSeed
    keep: bool = False
    """Hold on to the batch, to see whether a later load returns any of the same objects."""


class ProbeResult(NamedTuple):
    """Of one load."""

    leaves: Leaves
    error: str | None
    """What the dataset raised. `collate_fn` may refuse a batch this small, so its error only leaves the batch out."""
    cpu_s: float
    drew_from: Sequence[str]
    effects: Effects
    datasets_own: str | None
    """The path of an object that the kept batch has too."""
    cannot_leave: str | None


@checking.only_checking()
def run_probe(channel: Channel, arrive: worker.Arrive, worker_id: int) -> None:
    if (started := worker.start(channel, arrive, worker_id, probing=True)) is None:
        return
    copy, kept = started[0], LoadDigests()
    while requests := channel.receive(block=True):
        request, digests, refusal = requests[0], LoadDigests(), None
        loaded, drew_from, effects = copy.load(
            indices := unpack(request.indices), request.seed, nowhere, digests.add_sample
        )
        if loaded.error is None:
            digests.add_batch(loaded.batch)
            refusal = _refusal(loaded.batch, copy.fetcher.with_workers) if copy.loads == 1 else None
        wanted = len(indices) if copy.fetcher.loads_one_by_one else 1
        error = describe(loaded.error) if loaded.error and digests.samples < wanted else None
        own = next((path for address, (path, _) in digests.mutable.items() if address in kept.mutable), None)
        kept = digests if request.keep else kept
        channel.send(
            ProbeResult(digests.leaves, error, loaded.cost.cpu_s, drew_from, effects, own, refusal), block=True
        )


def _refusal(batch: object, with_workers: bool) -> str | None:
    try:
        pack(batch, had_workers=with_workers)
    except Exception as error:
        return worker.cannot_leave(error).reason
    return None
