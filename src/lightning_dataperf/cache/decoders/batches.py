"""Noticing that a loop has had its first batches, whichever loop it is."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from lightning_dataperf.process.imports import when_imported
from lightning_dataperf.process.patches import Patches

FIRST_BATCHES = 5
"""More than Lightning's sanity check, whose data may be of another kind."""
_ITERATORS = {
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    "lightning_dataperf.loader.attach": "LoaderIterator",
}


def after_first_batches(action: Callable[[], None]) -> Patches:
    """Calls `action` once, in this process. The patches remove themselves then."""
    patches, pid, left = Patches(), os.getpid(), FIRST_BATCHES

    def next_batch(inner: Callable[[Any], Any], iterator: Any) -> Any:
        nonlocal left
        batch = inner(iterator)
        if os.getpid() == pid and not (left := left - 1):
            patches.remove()
            action()
        return batch

    def watch(name: str, module: ModuleType) -> None:
        patches.wrap(getattr(module, name), "__next__", next_batch)

    for module, name in _ITERATORS.items():
        when_imported(patches, module, partial(watch, name), lambda error: None)  # The cache's last line then says it.
    return patches
