"""Logging the mix that training really gets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_dataperf.compat import lightning
from lightning_dataperf.datamodule.base import note_skipped
from lightning_dataperf.process.patches import Patches
from lightning_dataperf.util.log import printable, warn_fallback

MAX_LOGGED_GROUPS = 200


class SpeechMetrics:
    """Counts the delivered cuts and seconds of each group, and logs their shares and the skipped cuts."""

    def __init__(self, known: dict[str, str], skips: bool) -> None:
        self._skipped, self._skips = known, skips
        self._patches = Patches()
        self._keys: dict[int, str] = {}
        self._cuts, self._seconds = np.zeros(0), np.zeros(0)
        self.rank = 0

    @property
    def active(self) -> bool:
        return bool(self._keys)

    def attach(self, trainer: Any, names: Sequence[str], shares: np.ndarray) -> None:
        self.detach()
        if trainer.loggers and trainer.is_global_zero:
            largest = sorted(np.argsort(-shares, kind="stable")[:MAX_LOGGED_GROUPS].tolist())
            self._keys = {group: printable(names[group]) for group in largest}
            self._cuts, self._seconds = np.zeros(len(names)), np.zeros(len(names))
            try:
                lightning.wrap_step_logging(self._patches, trainer, functools.partial(self._log, trainer))
            except AttributeError as error:
                self._fail(error)

    def detach(self) -> None:
        self._patches.remove()
        self._keys = {}

    def begin_epoch(self) -> None:
        self._cuts[:], self._seconds[:] = 0, 0

    def add(self, groups: np.ndarray, durations: np.ndarray) -> None:
        np.add.at(self._cuts, groups, 1.0)
        np.add.at(self._seconds, groups, durations)

    def note_skipped(self, faults: dict[str, str]) -> None:
        note_skipped(self._skipped, faults, self.rank, "{name} has unreadable audio ({fault})")

    def _log(self, trainer: Any, inner: Callable[[], None]) -> None:
        inner()
        try:
            if not (lightning.logs_this_step(trainer) and self._cuts.any()):
                return
            step = lightning.logger_step_reader(trainer)()
        except AttributeError as error:
            self._fail(error)
            return
        metrics = {"train/skipped_cuts": float(len(self._skipped))} if self._skips else {}
        for prefix, amounts in (("train/share", self._cuts), ("train/audio_share", self._seconds)):
            shares = (amounts / amounts.sum()).tolist()
            metrics |= {f"{prefix}/{name}": shares[group] for group, name in self._keys.items()}
        for logger in trainer.loggers:
            logger.log_metrics(dict(metrics), step=step)

    def _fail(self, error: Exception) -> None:
        self.detach()
        warn_fallback("the realised shares are not logged", error)
