"""The listings of a datamodule's splits, each read once, and the classes that they share."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_dataperf.video.input import classes, sources
from lightning_dataperf.video.input.classes import Labels
from lightning_dataperf.video.input.columns import ListFormat
from lightning_dataperf.video.input.listing import Listing


class SplitListings:
    """Reads splits on demand. The first that was given, usually the training split, defines the classes."""

    def __init__(self, given: Mapping[str, Any], form: ListFormat) -> None:
        self._given = {split: value for split, value in given.items() if value is not None}
        self._form, self._read = form, dict[str, Listing]()
        self._first = next(iter(self._given), None)
        if form != ListFormat() and not any(map(sources.is_file_list, self._given.values())):
            raise ValueError("`columns` and `path_pattern` describe file lists, and no split is one. Leave them out.")

    def listing(self, split: str) -> Listing:
        if split not in self._read:
            self._read[split] = sources.read(f"{split}_files", self._given[split], self._form)
        return self._read[split]

    def forget(self) -> None:
        """After an error, so that a list which has been fixed is read again."""
        self._read.clear()

    def classes(self) -> list[str] | None:
        if self._first is None:
            return None
        return sources.class_folders(self._given[self._first]) or classes.names_in(self.listing(self._first))

    def labels(self, split: str) -> Labels:
        own, shared = self.listing(split), None
        if own.label_texts and not own.class_folders:
            shared = self.classes()
        elif own.class_folders:  # A folder can do without the training split.
            with contextlib.suppress(OSError, ValueError):
                shared = self.classes() if self._first == "train" else None
            shared = shared or own.class_folders
        elif own.has_labels and split != self._first and not sources.has_only_paths(self._given[split]):
            shared = self._numerals_as_names(own)
        training = f"the training {'folder' if sources.class_folders(self._given.get('train')) else 'list'}"
        return Labels(own, shared, training if self._first == "train" else f"`{self._first}_files`")

    def lacks_labels(self, split: str) -> bool:
        """Whether it is a list of bare paths, and the first split is not."""
        assert self._first is not None
        return sources.has_only_paths(self._given[split]) and not sources.has_only_paths(self._given[self._first])

    def _numerals_as_names(self, own: Listing) -> list[str] | None:
        """With classes named "1", "2" and "A" in the training list, a list of just 1 and 2 holds names.

        Other numbers are refused, since they need not follow the order of the sorted names.
        """
        assert self._first is not None
        shared = None
        with contextlib.suppress(OSError, ValueError):
            shared = self.classes() if sources.is_file_list(self._given[self._first]) else None
        if not shared:
            return None
        labels = np.frombuffer(own.numbers)[1::5]
        written, places = np.unique(labels, return_inverse=True)
        if not set(names := [str(int(each)) for each in written]) <= set(shared):
            raise ValueError(
                f"{own.title} has numbers as labels, and `{self._first}_files` has class names. "
                "Give both the same kind of label."
            )
        own.label_texts, labels[:] = {name: place for place, name in enumerate(names)}, places
        return shared
