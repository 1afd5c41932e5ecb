"""A corpus's training cuts, filtered, checked and put into groups."""

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_hexdigest

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.input import checks
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.input.rows import NO_LABEL

ONE_GROUP = "all"


@dataclass
class Groups:
    """In an order that depends on the cuts alone, not on how they were listed or stored."""

    names: list[str]
    sizes: np.ndarray
    seconds: np.ndarray
    members: np.ndarray
    """Row numbers: group after group, and each from short to long."""
    filtered: int
    """How many cuts the duration filters left out."""

    @property
    def starts(self) -> np.ndarray:
        starts: np.ndarray = np.cumsum(self.sizes) - self.sizes
        return starts

    def by_name(self) -> dict[str, np.ndarray]:
        parts = zip(self.names, np.split(self.members, self.starts[1:]), strict=False)
        return {name: members for name, members in parts if len(members)}

    def digest(self, corpus: Corpus) -> str:
        """Of each cut's ID, duration and group. Audio may move, and text may be corrected."""
        cuts = shuffle.mix(corpus.rows["key"], corpus.rows["duration"].view(np.uint64))[self.members]
        return xxh3_64_hexdigest(cuts.data, shuffle.key_for(self.names, self.sizes.tolist()))


def gather(corpus: Corpus, checker: checks.Checker, whole: bool = True) -> Groups:
    """`whole` says that there are no other sources, so a group that is empty here is empty."""
    options = checker.options
    durations, labels = (np.ascontiguousarray(corpus.rows[name]) for name in ("duration", "label"))
    kept = options.keeps(durations)
    filtered = len(kept) - int(np.count_nonzero(kept))
    names = list(corpus.labels)
    if names == [NO_LABEL] and options.group_by in ("language", None):
        names = [ONE_GROUP]
    elif NO_LABEL in names:
        checker.labelled(kept & (labels == names.index(NO_LABEL)), corpus.name)
    order = sorted((number for number, name in enumerate(names) if name != NO_LABEL), key=names.__getitem__)
    if options.weights is not None:
        if whole:
            checks.weights_match(options.weights, [names[number] for number in order])
        wanted = np.array([options.weights.get(name) != 0 for name in names])
        kept &= wanted[labels]
        order = [number for number in order if wanted[number]]
    checker.durations(durations, kept, corpus.name)
    checker.rates(corpus.rows["rate"], kept, corpus.name)

    ranks = np.zeros(len(names), np.int64)
    ranks[order] = np.arange(len(order))
    numbers = slice(None) if kept.all() else np.flatnonzero(kept)
    group, durations = ranks.take(labels[numbers]), durations[numbers]
    sizes, names = np.bincount(group, minlength=len(order)), [names[number] for number in order]
    if whole and not (len(sizes) and sizes.all()):
        what = f"The group {names[sizes.argmin()]!r}" if len(sizes) else "The training set"
        raise ValueError(
            f"{what} is empty once `min_cut_duration` and `max_cut_duration` are applied. "
            "Widen them, or take that group's cuts out of the manifest."
        )
    seconds = np.bincount(group, durations, len(order))
    members = _in_order(group, durations, corpus.rows["key"][numbers])
    members = (members if isinstance(numbers, slice) else numbers[members]).astype(np.uint32)
    return Groups(names, sizes, seconds, members, filtered)


def _in_order(group: np.ndarray, durations: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """By group, then by the leading bits of the duration, then by the hash of the ID: all in one sort."""
    group_bits = max(int(group.max(initial=0)).bit_length(), 1)
    order = group.view(np.uint64)  # Overwrites it.
    order <<= np.uint64(12)
    order |= durations.astype(np.float32).view(np.uint32) >> np.uint32(19)
    order <<= np.uint64(52 - group_bits)
    order |= keys >> np.uint64(12 + group_bits)
    members = np.argsort(order)
    ordered = order.take(members)
    # The quick sort puts equal ones in an order that depends on the processor.
    return np.argsort(order, kind="stable") if (ordered[1:] == ordered[:-1]).any() else members
