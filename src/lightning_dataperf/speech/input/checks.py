"""Validation of cuts and weights, with the same errors for an index and for a stream."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from lightning_dataperf.speech.input.sources import CutSource
from lightning_dataperf.speech.options import QUOTE_HINT, MixOptions
from lightning_dataperf.util.log import listing

Name = Callable[[int], str]
"""Names a cut in an error, given its place in the arrays."""


class CutChecker:
    """Refuses unusable cuts. All splits share one, so that it sees a sampling rate that differs between them."""

    def __init__(self, options: MixOptions, needs_audio: bool = False) -> None:
        self.options, self._needs_audio = options, needs_audio
        self._first_rate: tuple[int, str] | None = None

    def check(self, durations: np.ndarray, rates: np.ndarray, kept: np.ndarray, name: Name) -> None:
        _refuse(np.isnan(durations), name, "has no valid duration. Fix or remove it.")
        _refuse(kept & (durations == 0), name, "lasts 0 s. Remove it, or set `min_cut_duration`.")
        if (too_long := kept & (durations > self.options.max_duration)).any():
            fault = f"lasts {durations[too_long][0]:g} s, longer than `max_duration` ({self.options.max_duration:g} s)."
            advice = "Raise that, split the cut, or leave such cuts out with `max_cut_duration`."
            _refuse(too_long, name, f"{fault} {advice}")
        if self._needs_audio:
            fault = "has no recording. Attach one, or pass a `dataset` that reads its features."
            _refuse(kept & (rates == 0), name, fault)
        rates = np.ascontiguousarray(rates)
        audible = kept & (rates > 0)
        if self.options.sampling_rate is None and audible.any():
            first = int(audible.argmax())
            rate, other = self._first_rate = self._first_rate or (int(rates[first]), name(first))
            differs = audible & (rates != rate)
            fault = f"has a sampling rate of {rates[differs.argmax()]} Hz, but {other} has {rate} Hz."
            _refuse(differs, name, f"{fault} Pass `sampling_rate` to resample them.")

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
        alike["".join(unicodedata.normalize("NFKC", name).casefold().split())].append(name)
    if sets := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        yield (
            f"The labels {'; '.join(sets[:5])} differ only in case or spaces, or in how accents are encoded, and count "
            "as separate groups. If they are one, fix the manifest, or pass a function as `group_by`."
        )
    if flattened := next((source for source in found if source.flattened), None):
        yield (
            f"{flattened.title} is inside a `repeat` or `mux` of yours, which is ignored: each cut counts once, and "
            "`alpha` or `weights` makes the mix. Pass the cuts themselves."
        )
