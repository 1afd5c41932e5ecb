"""`dataperf run --tune` in a script that has no Trainer."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import forget_persistent_iterator
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import Attachment, LoaderIterator
from lightning_dataperf.loader.seeds import EpochPosition, LoaderSeeds
from lightning_dataperf.loader.sharding import data_rank
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.registry import TunerRegistry
from lightning_dataperf.report.schema import Decision, LoaderPlacement


class PlainTuner:
    """Attaches to each DataLoader as it first starts. One that is built anew takes a finished one's name."""

    def __init__(self, ray_address: str | None) -> None:
        self.tuners = TunerRegistry((0, None), Policy, lambda name: LoaderSeeds(None), ray_address=ray_address)
        self._in_use: weakref.WeakValueDictionary[str, Attachment] = weakref.WeakValueDictionary()
        self._attached: dict[int, tuple[weakref.ref[Any], Attachment]] = {}
        self._iterators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Each loader's latest iterator, while the script still has it."""
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def decisions(self) -> list[Decision]:
        return self.tuners.decisions

    @property
    def _placements(self) -> list[LoaderPlacement]:
        return list(self.tuners.placements().values())

    def iterator_maker(self, loader: DataLoader[Any], loop: str) -> Callable[[Callable[[], Any]], Any] | None:
        """What to call with the stock way to make this loader's iterator. `None` if the script tunes it itself."""
        if wrappers.is_claimed(loader):
            return None
        if (key := id(loader)) not in self._attached:
            if loop != "train":
                self._detach_earlier_builds(loader)
            reference = weakref.ref(loader, lambda _: self._attached.pop(key, None))
            self._attached[key] = (reference, self._attach(loader, loop))
        return partial(self._make_iterator, loader, self._attached[key][1])

    def made(self, iterator: Any) -> bool:
        return iterator in self._made

    def close(self) -> None:
        while self._attached:
            reference, attachment = self._attached.popitem()[1]
            if (loader := reference()) is not None:
                _detach(attachment, loader)

    def _make_iterator(self, loader: DataLoader[Any], attachment: Attachment, make: Callable[[], Any]) -> Any:
        iterator = attachment.make_iterator(loader, make)
        with contextlib.suppress(TypeError):  # Not every iterator takes a weak reference.
            self._iterators[id(loader)] = iterator
            self._made.add(iterator)
        return iterator

    def _detach_earlier_builds(self, loader: DataLoader[Any]) -> None:
        """Hugging Face's `Trainer` builds a loader for each evaluation, and keeps the old ones."""
        for key, (reference, attachment) in list(self._attached.items()):
            name, earlier = attachment.tuner.name, reference()
            idle = key not in self._iterators and not name.startswith("train")
            if idle and earlier is not None and _contents(earlier) == _contents(loader):
                del self._attached[key], self._in_use[name]
                _detach(attachment, earlier)

    def _attach(self, loader: DataLoader[Any], loop: str) -> Attachment:
        names = (lightning.loader_name(loop, index) for index in range(len(self._in_use) + 1))
        name, rank = next(name for name in names if name not in self._in_use), data_rank(loader, 0)
        attachment = Attachment(self.tuners.of(name), lambda: EpochPosition((rank,)))
        self._in_use[name] = attachment
        return attachment


def _detach(attachment: Attachment, loader: DataLoader[Any]) -> None:
    attachment.close()
    forget_persistent_iterator(loader, LoaderIterator)


def _contents(loader: Any) -> tuple[object, ...]:
    """A Hugging Face dataset is copied for each loader, and its fingerprint stays the same."""
    dataset = loader.dataset
    return getattr(dataset, "__dict__", {}).get("_fingerprint") or id(dataset), type(loader.collate_fn)
