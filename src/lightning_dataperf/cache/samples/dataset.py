"""CachedDataset."""

import logging
import operator
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from lightning_dataperf.cache.samples.cache import Cache
from lightning_dataperf.cache.samples.sources import Sources
from lightning_dataperf.util import arguments, folders
from lightning_dataperf.util.log import say


@dataclass(frozen=True)
class Stats:
    """What `CachedDataset.stats` returns."""

    hits: int
    misses: int
    bytes: int


class CachedDataset(Dataset[Any]):
    """Loads each sample once for a whole node, and then serves it from a memory-mapped file.

    Example::

        photos = Photos(paths)  # Reads and decodes, and draws no random numbers.
        loader = DataLoader(CachedDataset(photos, transform=random_crop, files=paths), shuffle=True)

    Args:
        dataset: A map-style dataset that does the costly, repeatable part. It stays available as `.dataset`, and its
            public attributes, such as `.classes`, can be read through the cache.
        transform: The random part, or its dotted path. It gets the whole sample, and may edit it in place.
        files: The path or paths that each sample comes from: a sequence, a function of the index, the name of the
            dataset's attribute, or one file for all. Numbers and `None` beside the paths are ignored, so "samples"
            works for `ImageFolder`. With it, the cache outlives the run and checks itself.
        key: Any text that versions the data. With `key` alone the cache outlives the run, but we cannot tell when the
            data changes: change `key` when it does. With neither, the cache lasts for this job.
        cache_dir: A folder on a local disk. By default `$LIGHTNING_DATAPERF_CACHE_DIR`, else
            `~/.cache/lightning-dataperf`, or the temporary folder if that is on a network mount.
        max_bytes: Samples past this size load as before. By default the cache leaves as much space free as it takes.
        trust_key: Share samples with other ranks and runs although some of the dataset's state cannot be seen, as in
            an LMDB environment or an OpenCV filter. Then change `key` whenever that state changes.
    """

    def __init__(
        self,
        dataset: Any,
        transform: Callable[[Any], Any] | str | None = None,
        files: Sequence[Any] | Callable[[int], Any] | str | os.PathLike[str] | None = None,
        key: str | int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        max_bytes: int | float | None = None,
        trust_key: bool = False,
    ) -> None:
        if isinstance(dataset, (IterableDataset, str)) or not all(
            hasattr(dataset, name) for name in ("__getitem__", "__len__")
        ):
            raise TypeError(
                f"`dataset` must be map-style, with `__getitem__` and `__len__`; got a {type(dataset).__name__}."
            )
        if key is not None and (type(key) not in (str, int) or key == ""):
            raise TypeError(f"`key` must be a text, such as 'v1', or a whole number; got {key!r}.")
        if not isinstance(trust_key, bool):
            raise TypeError(f"`trust_key` must be True or False; got {trust_key!r}.")
        limit, root = arguments.optional_bytes("max_bytes", max_bytes), folders.cache_root(cache_dir)
        self.transform = None if transform is None else arguments.function("transform", transform)
        self._dataset = dataset
        sources = None if files is None else Sources(files, dataset)
        self._cache = Cache(dataset, sources, None if key is None else str(key), trust_key, root, limit)

    @property
    def dataset(self) -> Any:
        return self._dataset

    def __getattr__(self, name: str) -> Any:
        """The dataset's public attributes, such as `classes`."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        self._cache.expect_pass()  # Samplers ask as each epoch begins.
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        try:
            place, length = operator.index(index), len(self._dataset)
        except TypeError:
            if hasattr(index, "__index__"):
                raise
            raise TypeError(f"CachedDataset takes one whole number as an index; got {index!r:.80}.") from None
        if not -length <= place < length:
            raise IndexError(f"index {place} is out of range for a dataset of {length} samples")
        sample = self._cache.read(place % length)
        try:
            return sample if self.transform is None else self.transform(sample)
        except (TypeError, AttributeError) as error:
            _explain_whole_sample(error, sample)
            raise

    def warm(self, workers: int | None = None, progress: bool = True) -> "CachedDataset":
        """Fill the cache now. The ranks of a node that call this share the work, and each returns when it is done.

        Call it in `setup`. It needs no collective, and it stops when the cache is full.

        Args:
            workers: Processes to load with, or 0 for this one. By default this rank's share of the cores.
            progress: Whether a node's first rank shows a progress bar.
        """
        from lightning_dataperf.cache.samples.warm import warm

        workers = arguments.optional_whole_number("workers", workers)
        if self._cache.usable:
            warm(self._cache, workers, progress)
        return self

    def stats(self) -> Stats:
        """Reads through this object and its workers that were `hits` and `misses`, and the whole cache's `bytes`."""
        return Stats(*self._cache.counters.totals(), self._cache.stored_bytes())


def _explain_whole_sample(error: Exception, sample: Any) -> None:
    """For a transform that complains of the sample's type. A note leaves the error's type and message as they are."""
    kind = type(sample).__name__
    if isinstance(sample, (tuple, list, dict)) and re.search(rf"\b{kind}\b", str(error)):
        if isinstance(sample, dict):
            example = "lambda sample: {**sample, KEY: augment(sample[KEY])}"
        else:
            example = "lambda sample: (augment(sample[0]), *sample[1:])"
        note = (
            f"CachedDataset gives `transform` the whole sample, here a {kind} of {len(sample)}, and not the image "
            f"alone. Pass a function that picks the image out, such as `{example}`."
        )
        if sys.version_info >= (3, 11):
            error.add_note(note)
        else:
            say(note, level=logging.ERROR)
