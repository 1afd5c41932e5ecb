"""Making a dataset's random draws depend on the batch's place alone, and not on the worker that loads it."""

from typing import Any

from lightning_dataperf.loader import seeding
from lightning_dataperf.loader.safety.survey import survey
from lightning_dataperf.util import generators


class Draws:
    def __init__(self) -> None:
        self._own: list[Any] = []
        self._loads = 0

    def load(self, dataset: Any, cuts: Any, key: bytes) -> Any:
        """lhotse's transforms make their generators on first use, so a batch that brings a new one is loaded again."""
        self._loads += 1
        if self._loads & (
            self._loads - 1
        ):  # Looking is slow for a dataset that holds much, so we look ever less often.
            return self._seeded(dataset, cuts, key)
        self._own = known = survey(dataset, None).generators
        batch = self._seeded(dataset, cuts, key)
        self._own = survey(dataset, None).generators
        return self._seeded(dataset, cuts, key) if len(self._own) > len(known) else batch

    def _seeded(self, dataset: Any, cuts: Any, key: bytes) -> Any:
        from lhotse import CutSet

        saved = generators.save_all(self._own)
        try:
            seeding.seed_all(key, self._own)
            return dataset[CutSet(list(cuts))]
        finally:
            generators.restore_all(saved)
