"""The proxy that takes the place of the user's loader, and hands each pass to that loader's placement."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_dataperf.compat import accelerate, lightning
from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import Placed, Tuning
from lightning_dataperf.loader.elastic import Elastic
from lightning_dataperf.loader.pinning import Mode, Pinner, with_lookahead
from lightning_dataperf.loader.resume.resumable import Resumable


class ManagedLoader(lightning.TornDownLikeADataLoader):
    """The base of `TunedLoader` and `TrainerLoader`. `.dataset` and the rest work through it."""

    def __init__(self, loader: Any, placed: Placed | None = None, tunings: Sequence[Tuning] = ()) -> None:
        self.loader, self._placed, self._tunings = loader, placed, tunings
        self._pinner: Pinner | None = None
        self._resumable: Resumable | None = None
        # From Python 3.12 on, Lightning decides which loaders go into a checkpoint without asking `__getattr__`.
        if accelerate.keeps_own_state(loader):
            vars(self).update(state_dict=loader.state_dict, load_state_dict=getattr(loader, "load_state_dict", None))

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if lightning.trainer_probing(sys._getframe(1)) else self._batches()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True  # Without this, Python would ask an endless sampler for its length.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "loader" or not hasattr(self.loader, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.loader, name, value)

    def close(self) -> None:
        """Stop the workers and free the shared memory. Batches that you keep stay valid, and you can iterate again."""
        if self._placed is not None:
            self._placed.close()
        if self._pinner is not None:
            self._pinner.close()

    def _torn_down(self) -> None:
        self.close()

    def _new_resumable(self) -> Resumable:
        return Resumable(self.loader, self._placed, self._tunings)

    def _batches(self) -> Iterator[Any]:
        if self._resumable is not None:  # It counts the batches, so none may be taken early.
            batches = self._resumable.start()
        else:
            batches = iter(self.loader) if self._placed is None else self._placed.start()
            if self._pinner is not None and not isinstance(self._placed, Elastic):
                batches = with_lookahead(batches, self.loader)
        # Any other placement sees to the loader's own `pin_memory`.
        pins = self._pinner is None and isinstance(self._placed, Elastic) and self.loader.pin_memory
        if pins and (cuda := cuda_api.cuda()):
            self._pinner = Pinner(cuda, lambda starts_pass: Mode.PINNED, as_stock=True)
        return batches if self._pinner is None else self._pinner.over(batches)


class TrainerLoader(ManagedLoader):
    """What our callbacks hand to Lightning. To `isinstance` it has the class of the user's loader."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        tuned = isinstance(self._placed, Elastic) and lightning.advising_on_workers(sys._getframe(1))
        return TrainerLoader if tuned else self.loader.__class__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self.loader,)


def conclude(loader: ManagedLoader) -> None:
    """Say what each of its DataLoaders has settled on."""
    for tuning, inner in zip(loader._tunings, wrappers.inner_loaders(loader.loader), strict=False):
        tuning.tuner.conclude(inner)


def use_pinner(loader: ManagedLoader, pinner: Pinner | None) -> None:
    """Have `pinner` see to pinning in place of the loader's own `pin_memory`."""
    loader._pinner = pinner


def make_resumable(loader: ManagedLoader) -> Resumable:
    """From now on, each pass over `loader` is recorded."""
    if loader._resumable is None:
        loader._resumable = loader._new_resumable()
    return loader._resumable
