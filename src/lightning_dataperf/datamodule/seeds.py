"""Agreeing on a seed with no Trainer. A collective would hang a script in which only rank 0 makes some loader."""

import time
from collections import Counter
from collections.abc import Mapping

import torch.distributed as dist

from lightning_dataperf.process.rank_store import RankStore
from lightning_dataperf.util.log import warn_fallback

_PATIENCE_S, _POLL_S = 120.0, 0.01
_times_asked: Counter[str] = Counter()


def of_rank_zero(seed: int, digests: Mapping[str, str]) -> int:
    """The seed of rank 0's datamodule with the same `digests`. If there are several, they pair up in order."""
    if not (dist.is_available() and dist.is_initialized()):
        return seed
    data, rank = repr(sorted(digests.items())), dist.get_rank()
    _times_asked[data] += 1
    store, name, deadline = RankStore("seed"), f"{data} {_times_asked[data]}", time.monotonic() + _PATIENCE_S
    if rank == 0:
        store.post(name, str(seed))
    while not (posted := store.read([name])) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    if not posted:
        warn_fallback(f"rank {rank} keeps its own seed", TimeoutError("rank 0 has made no loader of the same data"))
    return int(posted.get(name, seed))
