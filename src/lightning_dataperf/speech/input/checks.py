"""Validation of cuts and weights, with the same errors for an index and for a stream."""

import copy
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.rows import UNKNOWN_RATE
from lightning_dataperf.speech.options import QUOTE_HINT, MixOptions
from lightning_dataperf.util.log import listing

Name = Callable[[int], str]
"""Names a cut in an error, given its place in the arrays."""


class CutChecker:
    """Refuses unusable cuts, and a sampling rate that differs from any seen before."""

    def __init__(self, options: MixOptions) -> None:
        self.options, self._needs_audio = options, False
        self._first_rate: dict[int, str] = {}

    def for_split(self, needs_audio: bool) -> "CutChecker":
        """A checker that shares this one's sampling rate."""
        other = copy.copy(self)
        other._needs_audio = needs_audio
        return other

    def check(self, durations: np.ndarray, rates: np.ndarray, kept: np.ndarray, name: Name) -> None:
        _refuse(np.isnan(durations), name, "has no valid duration. Fix or remove it.")
        _refuse(kept & (durations == 0), name, "lasts 0 s. Remove it, or set `min_cut_duration`.")
        limit = self.options.limit
        if (too_long := kept & limit.exceeded_by(durations)).any():
            seconds = durations[too_long][0]
            cost = f" and costs {limit.cost(seconds):g} s by `quadratic_duration`" * bool(limit.quadratic_duration)
            fault = f"lasts {seconds:g} s{cost}, longer than `max_duration` ({limit.max_duration:g} s)."
            advice = "Raise that, split the cut, or leave such cuts out with `max_cut_duration`."
            _refuse(too_long, name, f"{fault} {advice}")
        if self._needs_audio:
            fault = "has no recording. Attach one, or pass a `dataset` that reads its features."
            _refuse(kept & (rates == 0), name, fault)
        rates = np.ascontiguousarray(rates)
        audible = kept & (rates > 0) & (rates != UNKNOWN_RATE)
        if self.options.sampling_rate is None and audible.any():
            if not self._first_rate:
                self._first_rate[int(rates[audible.argmax()])] = name(int(audible.argmax()))
            differs = audible & (rates != next(iter(self._first_rate)))
            _refuse(differs, name, self._rate_fault(rates[differs.argmax()]))

    def same_rate(self, rate: int, name: str) -> None:
        """For a cut whose audio has been opened."""
        if not self._first_rate:
            self._first_rate[rate] = name
        if rate not in self._first_rate:
            raise ValueError(f"{name} {self._rate_fault(rate)}")

    def _rate_fault(self, rate: int) -> str:
        ((first, other),) = self._first_rate.items()
        return f"has a sampling rate of {rate} Hz, but {other} has {first} Hz. Pass `sampling_rate` to resample them."

    def labelled(self, unlabelled: np.ndarray, name: Name) -> None:
        group_by = self.options.group_by
        what = group_by if isinstance(group_by, str) else "group, since `group_by` returned none"
        _refuse(unlabelled, name, f"has no {what}. Give it one, or name the group of each source: {{'en': cuts, ...}}.")


def _refuse(wrong: np.ndarray, name: Name, fault: str) -> None:
    if number := np.count_nonzero(wrong):
        others = f" This is the first of {number:,} such cuts." if number > 1 else ""
        raise ValueError(f"{name(int(wrong.argmax()))} {fault}{others}")


def weights_match(weights: Collection[str], groups: Sequence[str]) -> None:
    known = set(groups)
    if unknown := [name for name in weights if name not in known]:
        hint = f" {QUOTE_HINT}" if unknown[0] in ("False", "True") else ""
        raise ValueError(f"`weights` names {listing(unknown)}, but the groups are {listing(groups)}.{hint}")
    all_weighted(weights, groups)


def all_weighted(weights: Collection[str], groups: Iterable[str]) -> None:
    if absent := [name for name in groups if name not in weights]:
        raise ValueError(f"`weights` has no weight for {listing(absent)}. Give each group one; 0 leaves it out.")


def warnings_for(found: Sequence[CutSource], groups: Sequence[str]) -> Iterator[str]:
    """Warnings about input that is allowed, but is probably a mistake."""
    alike = defaultdict(list)
    for name in groups:
        plain = "".join(unicodedata.normalize("NFKC", name).casefold().split())
        alike[re.sub(r"[_.-]+", "-", plain).strip("-")].append(name)
    if sets := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        yield (
            f"The labels {'; '.join(sets[:5])} differ only in case or spaces, in punctuation, or in how accents are "
            "encoded, and count as separate groups. If they are one, fix the manifest, or pass a function as "
            "`group_by`."
        )
    if flattened := next((source for source in found if source.flattened), None):
        yield (
            f"{flattened.title} is inside a `repeat` or `mux` of yours, which is ignored: each cut counts once, and "
            "`alpha` or `weights` makes the mix. Pass the cuts themselves."
        )
