"""DecodeCache."""

import os
from dataclasses import replace
from typing import Any

from lightning_dataperf.cache.decoders.job import DecodeJob
from lightning_dataperf.cache.decoders.session import Session
from lightning_dataperf.callbacks.base import RunCallback
from lightning_dataperf.compat import lightning
from lightning_dataperf.measure.records import DecodeCacheStats
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util import arguments, folders


class DecodeCache(RunCallback):
    """Keeps decoded pictures, audio and volumes, so that later epochs and runs skip decoding. No dataset is edited.

    Example::

        Trainer(callbacks=[DecodeCache()]).fit(model, loader)

        with DecodeCache() as cache:  # Any other loop. Workers that start inside it take part.
            for batch in loader:
                ...
        print(cache.stats().hits)

    Args:
        cache_dir: A folder on a local disk. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`, or the temporary folder if that is on a network mount.
        max_bytes: The most that the cache may take, for all the jobs that share it. By default it leaves as much space
            free as it takes.
    """

    _LIVE = ("_session",)

    def __init__(self, cache_dir: str | os.PathLike[str] | None = None, max_bytes: int | float | None = None) -> None:
        super().__init__()
        self.cache_dir, self.max_bytes = folders.cache_root(cache_dir), arguments.optional_bytes("max_bytes", max_bytes)
        self._session: Session | None = None
        self._in_spawned_rank = DecodeCacheStats()
        self._blocks, self._in_trainer = 0, False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_blocks": 0, "_in_trainer": False}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == lightning.SET_AS_A_RUN_BEGINS:  # A datamodule's `setup`, which may preload, comes before ours.
            self._in_trainer = True
            self._update()

    def __enter__(self) -> "DecodeCache":
        self._blocks += 1
        self._update()
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks -= 1
        self._update()

    def stats(self) -> DecodeCacheStats:
        """The `hits` and `misses` of this process and its workers, and the `bytes` of the whole cache.

        `full` says that it ran out of room. `saved_s` is the CPU time that it saved, and `fill_s` that of filling it.
        """
        if self._session is None:
            return self._in_spawned_rank
        own, other = self._session.stats(), self._in_spawned_rank
        summed = ("hits", "misses", "saved_s", "fill_s")
        return replace(own, **{name: getattr(own, name) + getattr(other, name) for name in summed})

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._detach(trainer, "failed")  # It may come from `prepare_data`, before there is a run to end.

    def _attach(self, trainer: Any, patches: Patches) -> None:
        self._in_trainer = True
        self._update()

    def _detach(self, trainer: Any, status: str) -> None:
        self._in_trainer = False
        self._update()

    def _update(self) -> None:
        if self._session is None or self._session.owner != os.getpid():  # A forked rank counts for itself.
            self._session = Session(DecodeJob(self.cache_dir, self.max_bytes), os.getpid())
        if not (self._blocks or self._in_trainer):
            self._session.stop()
        elif not self._session.is_on:
            self._session.start()

    def _results(self) -> dict[str, Any]:
        return {"_in_spawned_rank": self.stats()}
