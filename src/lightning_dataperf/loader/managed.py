"""The proxy that takes the place of the user's loader, for tuning, pinning and resuming."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from lightning_dataperf.compat import accelerate, lightning
from lightning_dataperf.loader.attach import AttachedLoader
from lightning_dataperf.loader.pinning import Pinner, with_lookahead
from lightning_dataperf.loader.resume.resumable import Resumable


class ManagedLoader(lightning.TornDownLikeADataLoader):
    """The base of `TunedLoader` and `TrainerLoader`. `.dataset` and the rest work through it."""

    def __init__(self, loader: Any, attached: AttachedLoader | None = None) -> None:
        self.loader, self._attached = loader, attached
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
        for part in (self._attached, self._pinner):
            if part is not None:
                part.close()

    def _torn_down(self) -> None:
        self.close()

    def _new_resumable(self) -> Resumable:
        return Resumable(self.loader, self._attached)

    def _batches(self) -> Iterator[Any]:
        if self._attached is not None and self._attached.is_bare:
            self._attached.attachments[0].pins = self._pinner is None
        if self._resumable is not None:  # It counts the batches, so none may be taken early.
            batches = self._resumable.start()
        else:
            batches = iter(self.loader) if self._attached is None else self._attached.start()
            if self._pinner is not None and not hasattr(batches, "peek"):
                batches = with_lookahead(batches, self.loader)
        return batches if self._pinner is None else self._pinner.over(batches)


class TrainerLoader(ManagedLoader):
    """What our callbacks hand to Lightning. To `isinstance` it has the class of the user's loader."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.loader.__class__  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self.loader,)


def is_tuned(loader: object) -> bool:
    return isinstance(loader, ManagedLoader) and loader._attached is not None


def use_pinner(loader: ManagedLoader, pinner: Pinner | None) -> None:
    """Have `pinner` see to pinning in place of the loader's own `pin_memory`."""
    loader._pinner = pinner


def make_resumable(loader: ManagedLoader) -> Resumable:
    """From now on, each pass over `loader` is recorded."""
    if loader._resumable is None:
        loader._resumable = loader._new_resumable()
    return loader._resumable
