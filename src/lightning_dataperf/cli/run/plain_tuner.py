"""`dataperf run --tune` in a script that has no Trainer."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import Attachment, Tuning
from lightning_dataperf.loader.epoch import Moment
from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.loader.sharding import data_rank
from lightning_dataperf.loader.tuning.policy import Policy
from lightning_dataperf.loader.tuning.tuner import MAX_DECISIONS, Tuner
from lightning_dataperf.process import host
from lightning_dataperf.report.schema import Decision, LoaderPlacement


class PlainTuner:
    """Attaches to each DataLoader as it first starts. One that is built anew takes over a finished one's tuner."""

    def __init__(self) -> None:
        self._decisions: deque[Decision] = deque(maxlen=MAX_DECISIONS)
        self._tuners: dict[str, tuple[Tuner, Seeds]] = {}
        self._in_use: weakref.WeakValueDictionary[str, Attachment] = weakref.WeakValueDictionary()
        self._attached: dict[int, tuple[weakref.ref[Any], Attachment]] = {}
        self._iterators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Each loader's latest iterator, while the script still has it."""

    @property
    def decisions(self) -> list[Decision]:
        return list(self._decisions)

    @property
    def _placements(self) -> list[LoaderPlacement]:
        return [tuner.placement for tuner, _ in self._tuners.values() if tuner.placement]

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

    def note_pause(self) -> None:
        """The script has turned to another loop, so the time between two batches was no step."""
        for tuner, _ in self._tuners.values():
            tuner.pauses += 1

    def conclude(self) -> None:
        for attachment in list(self._in_use.values()):
            attachment.tuning.tuner.conclude(attachment.settings)

    def close(self) -> None:
        while self._attached:
            reference, attachment = self._attached.popitem()[1]
            if (loader := reference()) is not None:
                attachment.detach(loader)

    def _make_iterator(self, loader: DataLoader[Any], attachment: Attachment, make: Callable[[], Any]) -> Any:
        iterator = attachment.make_iterator(loader, make)
        with contextlib.suppress(TypeError):  # Not every iterator takes a weak reference.
            self._iterators[id(loader)] = iterator
        return iterator

    def _detach_earlier_builds(self, loader: DataLoader[Any]) -> None:
        """Hugging Face's `Trainer` builds a loader for each evaluation, and keeps the old ones."""
        for key, (reference, attachment) in list(self._attached.items()):
            name, earlier = attachment.tuning.tuner.name, reference()
            idle = key not in self._iterators and not name.startswith("train")
            if idle and earlier is not None and _contents(earlier) == _contents(loader):
                del self._attached[key], self._in_use[name]
                attachment.detach(earlier)

    def _attach(self, loader: DataLoader[Any], loop: str) -> Attachment:
        names = (lightning.loader_name(loop, index) for index in range(len(self._in_use) + 1))
        name, rank = next(name for name in names if name not in self._in_use), host.rank_and_world_size()[0]
        if name not in self._tuners:
            self._tuners[name] = (Tuner(name, (0, None), self._decisions.append, Policy), Seeds(None))
        tuner, seeds = self._tuners[name]
        tuner.rank, place = rank, (data_rank(loader, 0), name)
        attachment = Attachment(Tuning(tuner, seeds, lambda: Moment((*place, seeds.repeats(place)))))
        self._in_use[name] = attachment
        return attachment


def _contents(loader: Any) -> tuple[object, ...]:
    """A Hugging Face dataset is copied for each loader, and its fingerprint stays the same."""
    dataset = loader.dataset
    return getattr(dataset, "__dict__", {}).get("_fingerprint") or id(dataset), type(loader.collate_fn)
