"""FastLoading."""

from typing import Any

from lightning_dataperf.callbacks.base import RunCallback
from lightning_dataperf.fast import session as fast
from lightning_dataperf.measure.records import KernelStats
from lightning_dataperf.process.patches import Patches


class FastLoading(RunCallback):
    """Loads the same bytes in less CPU time, so a seeded run ends with the same weights. No dataset is edited.

    Example::

        Trainer(callbacks=[FastLoading()]).fit(model, loader)

        with FastLoading() as fast:  # Any other loop. Workers that start inside it take part.
            for batch in loader:
                ...
        print(fast.stats().ran)

    Workers send their batches through reused shared memory. With the `fast` extra, compiled
    kernels replace the slowest functions of Pillow and torchvision.
    """

    _LIVE = ("_session",)

    def __init__(self) -> None:
        super().__init__()
        self._session: fast.FastSession | None = None
        self._in_spawned_rank = KernelStats()

    def __enter__(self) -> "FastLoading":
        self._session = fast.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._session is not None:
            self._session.stop()

    def stats(self) -> KernelStats:
        """The latest run's kernels: those that `ran` in this process or its workers, and those `turned_off`."""
        own, other = self._session.stats() if self._session else KernelStats(), self._in_spawned_rank
        return KernelStats(own.ran or other.ran, own.turned_off or other.turned_off)

    def _attach(self, trainer: Any, patches: Patches) -> None:
        self._session = fast.start()
        patches.on_remove(self._session.stop)

    def _detach(self, trainer: Any, status: str) -> None:
        """Removing the patches has stopped it."""

    def _results(self) -> dict[str, Any]:
        return {"_in_spawned_rank": self.stats()}
