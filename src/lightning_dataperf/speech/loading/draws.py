"""Making a dataset's random draws depend on the batch's place alone, and not on the worker that loads it."""

from typing import Any

from lightning_dataperf.introspect.scan import DatasetScan, scan_dataset
from lightning_dataperf.loader.seeds import seed_generator
from lightning_dataperf.util import generators


class SeededLoads:
    """Seeds the global generators and the dataset's own for each batch, and restores them afterwards."""

    def __init__(self, watches: bool) -> None:
        self._watches = watches
        self._scan: DatasetScan | None = None
        self._changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SeededLoads, (self._watches,)  # A spawned worker scans its own copy of the dataset.

    def load(self, dataset: Any, cuts: Any, seed: bytes) -> tuple[Any, bool]:
        """The batch, and with `watches` whether random numbers were drawn for it.

        lhotse's transforms make their generators on first use, so a batch that brings a new one is loaded again.
        """
        scan = self._scan = self._scan or scan_dataset(dataset, None)
        loaded = self._seeded(dataset, cuts, seed, scan.generators)
        changes = scan.watch.changes()
        self._changes += bool(changes)
        # Any change may hide a new generator. A dataset that changes all the time is scanned ever less often.
        if changes and (self._changes.bit_count() == 1 or any(change.made_generator for change in changes)):
            self._scan = scan_dataset(dataset, None)
            if self._scan.generators != scan.generators:
                return self._seeded(dataset, cuts, seed, self._scan.generators)
        return loaded

    def _seeded(self, dataset: Any, cuts: Any, seed: bytes, held: list[Any]) -> tuple[Any, bool]:
        from lhotse import CutSet

        saved = generators.save_all(held)
        try:
            streams: dict[str, int] = {}  # Generators in equal states share one, so that they go on drawing alike.
            for number, generator in enumerate((*generators.GLOBAL, *held)):
                state = generators.digest(generator) if number >= len(generators.GLOBAL) else str(number)
                seed_generator(generator, seed, streams.setdefault(state, number))
            seeded = generators.save_all(held) if self._watches else []
            return dataset[CutSet(list(cuts))], bool(generators.moved_since(seeded))
        finally:
            generators.restore_all(saved)
