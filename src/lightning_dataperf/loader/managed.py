"""The proxy that takes the place of the user's loader, and hands each pass to that loader's placement."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from lightning_dataperf.compat import cuda as cuda_api
from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.check.evidence import Evidence
from lightning_dataperf.loader.elastic import Elastic
from lightning_dataperf.loader.epoch import Moment
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.fixed import Fixed
from lightning_dataperf.loader.pinning import Mode, Pinner, with_lookahead
from lightning_dataperf.loader.placement import Kind, place
from lightning_dataperf.loader.seeding import Seeds
from lightning_dataperf.loader.tuning.tuner import Tuner


class Placed(Protocol):
    """`Elastic` or `Fixed`. The main-process placement needs no object: it is the user's loader as it is."""

    def start(self) -> Iterator[Any]: ...

    def close(self) -> None: ...


def set_up(loader: Any, tuner: Tuner, seeds: Seeds, moment: Callable[[], Moment]) -> Placed | None:
    """Scan the dataset and place the loader. `moment` is called at the first batch of each pass."""
    try:
        placement = place(loader, None, Evidence(), tuner.max_workers)
        if placement.kind is Kind.ELASTIC and not tuner.failed:
            fetcher = Fetcher(
                loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.num_workers > 0
            )
            if not tuner.evidence.applies_to(fetcher.scan):
                tuner.evidence = Evidence()
            # What only running has shown is left to the scheduler, so that seeds do not depend on when it showed.
            placement = place(loader, fetcher.scan, Evidence(), tuner.max_workers)
            if placement.kind is Kind.ELASTIC:
                return Elastic(loader, fetcher, tuner, seeds, moment)
        if not tuner.failed:
            tuner.leave_alone(placement.reason, placement.outcome)
            return Fixed(loader, tuner) if placement.kind is Kind.FIXED else None
    except Exception as error:
        tuner.fail(error)
    return None


class ManagedLoader(lightning.TornDownLikeADataLoader):
    """What our callbacks hand to Lightning, and the base of `TunedLoader`. `.dataset` and the rest work through it."""

    def __init__(self, loader: Any, placed: Placed | None = None) -> None:
        self.loader, self._placed = loader, placed
        self._pinner: Pinner | None = None
        # From Python 3.12 on, Lightning decides which loaders go into a checkpoint without asking `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(loader, name):
                vars(self)[name] = getattr(loader, name)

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

    def _batches(self) -> Iterator[Any]:
        batches = iter(self.loader) if self._placed is None else self._placed.start()
        if not isinstance(self._placed, Elastic):  # The stock iterator sees to the loader's own `pin_memory`.
            return batches if self._pinner is None else self._pinner.over(with_lookahead(batches, self.loader))
        if self._pinner is None and self.loader.pin_memory and (cuda := cuda_api.cuda()):
            self._pinner = Pinner(cuda, lambda starts_pass: Mode.PINNED)
        return batches if self._pinner is None else self._pinner.over(batches)


def use_pinner(loader: ManagedLoader, pinner: Pinner | None) -> None:
    """Have `pinner` see to pinning in place of the loader's own `pin_memory`."""
    loader._pinner = pinner
