"""The training cuts in groups: filtered and checked, with each group's share of the mix."""

import bisect
import functools
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_hexdigest

from lightning_dataperf.datamodule import shuffle
from lightning_dataperf.speech.input import checks
from lightning_dataperf.speech.input.corpus import Corpus
from lightning_dataperf.speech.input.rows import NO_LABEL
from lightning_dataperf.speech.options import MixOptions

ONE_GROUP = "all"
_BLOCK_ROWS = 1 << 13


class Groups:
    """The kept cuts of each group, in an order that does not depend on how they were listed or stored.

    `members` has their row numbers: group after group, and each from short to long. Groups begin there at `starts`.
    """

    def __init__(self, corpus: Corpus, checker: checks.CutChecker, whole: bool = True) -> None:
        """Filter, check and group the cuts. `whole` says that there is no other source, so no group may be empty."""
        self.corpus, options = corpus, checker.options
        durations, labels = np.ascontiguousarray(corpus.rows["duration"]), corpus.rows["label"]
        kept = options.keeps(durations)
        self.filtered = len(kept) - int(np.count_nonzero(kept))
        names = corpus.labels
        if names == [NO_LABEL] and options.group_by in ("language", None):
            names = [ONE_GROUP]
        elif NO_LABEL in names:
            checker.labelled(kept & (labels == names.index(NO_LABEL)), corpus.name)
        self.names = sorted(set(names) - {NO_LABEL})
        if options.weights is not None:
            if whole:
                checks.weights_match(options.weights, self.names)
            self.names = [name for name in self.names if options.weights.get(name) != 0]
            kept &= np.array([options.weights.get(name) != 0 for name in names])[labels]
        checker.check(durations, corpus.rows["rate"], kept, corpus.name)

        numbers = slice(None) if kept.all() else np.flatnonzero(kept)
        group_of_label = np.array([bisect.bisect_left(self.names, name) for name in names], np.int64)
        group, durations = group_of_label[labels[numbers]], durations[numbers]
        self.sizes = np.bincount(group, minlength=len(self.names))
        if whole and not (self.names and self.sizes.all()):
            what = f"The group {self.names[self.sizes.argmin()]!r}" if self.names else "The training set"
            raise ValueError(
                f"{what} is empty once `min_cut_duration` and `max_cut_duration` are applied. "
                "Widen them, or take that group's cuts out of the manifest."
            )
        self.seconds = np.bincount(group, durations, len(self.names))
        self._limit = limit = options.limit
        self._space = (
            self.seconds if limit.seconds_only else np.bincount(group, limit.space(durations), len(self.names))
        )
        self.starts = np.cumsum(self.sizes) - self.sizes
        members = _in_order(group, durations, corpus.rows["key"][numbers])
        self.members = members if isinstance(numbers, slice) else numbers[members].astype(np.uint32)

    def by_name(self) -> dict[str, np.ndarray]:
        parts = zip(self.names, np.split(self.members, self.starts[1:]), strict=False)
        return {name: members for name, members in parts if len(members)}

    @functools.cached_property
    def digest(self) -> str:
        """A hash of each cut's ID, duration and group. Audio may move, and text may be corrected."""
        keys, durations = self.corpus.rows["key"], self.corpus.rows["duration"].view(np.uint64)
        cuts = _in_blocks(lambda rows: shuffle.mix(keys[rows], durations[rows]), len(keys))[self.members]
        return xxh3_64_hexdigest(cuts.data, shuffle.key_for(self.names, self.sizes.tolist()))

    def wanted_shares(self, options: MixOptions) -> np.ndarray:
        """Each group's requested share of the cuts, even where the user's weights count audio."""
        if options.weights is None:
            sizes = self.seconds if options.by_duration else self.sizes
            weights = (sizes / sizes.max()) ** options.alpha
        else:
            weights = np.array([options.weights[name] for name in self.names])
            weights = weights / weights.max()
        weights = np.maximum(weights, 1e-12)
        return normalised(weights * self.sizes / self.seconds if options.by_duration else weights)

    def audio_shares(self, shares: np.ndarray) -> np.ndarray:
        return normalised(shares * self.seconds / self.sizes)

    def cuts_per_batch(self, shares: np.ndarray) -> float:
        return float(min(self._limit.max_duration / (shares * self._space / self.sizes).sum(), self.sizes.sum()))

    def reachable_shares(self, shares: np.ndarray) -> np.ndarray:
        """A batch holds no cut twice, which caps a small group's share. The other groups take the rest."""
        found = shares
        for _ in range(8):  # The limits depend on the batch size, which depends on the shares.
            found = _capped(shares, self.sizes / self.cuts_per_batch(found))
        return found


def _in_order(group: np.ndarray, durations: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Row numbers by group, then by the leading bits of the duration, then by the hash of the ID, then as listed."""
    group_bits, number_bits = max(int(group.max(initial=0)).bit_length(), 1), len(group).bit_length()

    def sort_keys(rows: slice | np.ndarray) -> np.ndarray:
        leading = group[rows].view(np.uint64) << 12 | durations[rows].astype(np.float32).view(np.uint32) >> 19
        found: np.ndarray = leading << (52 - group_bits) | keys[rows] >> (12 + group_bits)
        return found

    def numbered(rows: slice) -> np.ndarray:
        found: np.ndarray = sort_keys(rows) >> number_bits << number_bits
        found |= np.arange(rows.start, rows.stop, dtype=np.uint64)
        return found

    # `sort` is four times faster than `argsort`, so each key carries its row's number in place of its last bits.
    order = _in_blocks(numbered, len(group))
    order.sort()
    members = order.astype(np.uint32)
    members &= (1 << number_bits) - 1
    order >>= number_bits
    # The rows that tie without those bits are sorted again with them.
    tied = np.zeros(len(order), bool)
    tied[1:] = order[1:] == order[:-1]
    tied[:-1] |= tied[1:]
    members[tied] = members[tied][np.argsort(sort_keys(members[tied]), kind="stable")]
    return members


def _in_blocks(function: Callable[[slice], np.ndarray], size: int) -> np.ndarray:
    """A 64-bit number for each row. A block's temporary arrays fit the CPU's cache, and need no new pages."""
    found = np.empty(size, np.uint64)
    for first in range(0, size, _BLOCK_ROWS):
        rows = slice(first, min(first + _BLOCK_ROWS, size))
        found[rows] = function(rows)
    return found


def normalised(weights: np.ndarray) -> np.ndarray:
    shares: np.ndarray = weights / weights.sum()
    return shares


def _capped(shares: np.ndarray, limits: np.ndarray) -> np.ndarray:
    full = np.zeros(len(shares), bool)
    found = shares
    while (over := ~full & (found > limits)).any():
        full |= over
        if full.all():
            return normalised(limits)
        found = np.where(full, limits, shares * (1 - limits[full].sum()) / shares[~full].sum())
    return found


def draw_counts(shares: np.ndarray, phases: np.ndarray, total: int) -> np.ndarray:
    """Each group's count in the first `total` cuts, by stride scheduling: its k-th is at `(k + phase) / share`."""
    slack = len(shares) + 1
    least = np.ceil(max(total - slack, 0) * shares - phases).astype(np.int64)
    most = np.ceil((total + slack) * shares - phases).astype(np.int64)
    group, draw = expand_ranges(least, most)
    first = np.argsort((draw + phases[group]) / shares[group], kind="stable")[: total - least.sum()]
    found: np.ndarray = least + np.bincount(group[first], minlength=len(shares))
    return found


def expand_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ranges laid end to end: the range that each element is from, and the element."""
    lengths = ends - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(lengths) - lengths))[owner]
