"""What is refused at set-up, in the same words for an index and for a stream."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from lightning_dataperf.speech.input.sources import Source
from lightning_dataperf.speech.options import QUOTE_HINT, Options
from lightning_dataperf.util.log import listing

Name = Callable[[int], str]


class Checker:
    """One for all the splits, so that it sees a rate that differs between them."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._first_rate: tuple[int, str] | None = None

    def durations(self, durations: np.ndarray, kept: np.ndarray, name: Name) -> None:
        _refuse(np.isnan(durations), name, lambda _: "has no sound duration. Mend or remove it.")
        _refuse(kept & (durations == 0), name, lambda _: "lasts 0 s. Remove it, or set `min_cut_duration`.")
        cap = self.options.max_duration
        _refuse(
            kept & (durations > cap),
            name,
            lambda number: (
                f"lasts {durations[number]:g} s, longer than `max_duration` ({cap:g} s). Raise that, split the cut, or "
                "leave such cuts out with `max_cut_duration`."
            ),
        )

    def rates(self, rates: np.ndarray, kept: np.ndarray, name: Name) -> None:
        if self.options.needs_audio:
            fault = "has no recording. Attach one, or pass a `dataset` that reads its features."
            _refuse(kept & (rates == 0), name, lambda _: fault)
        rates = np.ascontiguousarray(rates)
        audible = kept & (rates > 0)
        if self.options.sampling_rate is None and audible.any():
            first = int(audible.argmax())
            rate, other = self._first_rate = self._first_rate or (int(rates[first]), name(first))
            _refuse(
                audible & (rates != rate),
                name,
                lambda number: (
                    f"has a sampling rate of {rates[number]} Hz, but {other} has {rate} Hz. "
                    "Pass `sampling_rate` to resample them."
                ),
            )

    def labelled(self, unlabelled: np.ndarray, name: Name) -> None:
        group_by = self.options.group_by
        what = group_by if isinstance(group_by, str) else "group, since `group_by` returned none"
        fault = f"has no {what}. Give it one, or name the group of each source: {{'en': cuts, ...}}."
        _refuse(unlabelled, name, lambda _: fault)


def _refuse(wrong: np.ndarray, name: Name, fault: Callable[[int], str]) -> None:
    if number := np.count_nonzero(wrong):
        first = int(wrong.argmax())
        raise ValueError(
            f"{name(first)} {fault(first)}" + (f" This is the first of {number:,} such cuts." if number > 1 else "")
        )


def weights_match(weights: Collection[str], groups: Sequence[str]) -> None:
    known = set(groups)
    if unknown := [name for name in weights if name not in known]:
        hint = f" {QUOTE_HINT}" if unknown[0] in ("False", "True") else ""
        raise ValueError(f"`weights` names {listing(unknown)}, but the groups are {listing(groups)}.{hint}")
    if absent := [name for name in groups if name not in weights]:
        raise ValueError(f"`weights` has no weight for {listing(absent)}. Give each group one; 0 leaves it out.")


def doubts(found: Sequence[Source], groups: Sequence[str]) -> Iterator[str]:
    """What is allowed, and may well not be meant."""
    alike = defaultdict(list)
    for name in groups:
        alike["".join(name.casefold().split())].append(name)
    if sets := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        yield (
            f"The labels {'; '.join(sets[:5])} differ only in case or spaces, and count as separate groups. "
            "If they are one, mend the manifest, or pass a function as `group_by`."
        )
    if flattened := next((source for source in found if source.flattened), None):
        yield (
            f"{flattened.title} is inside a `repeat` or `mux` of yours, which is ignored: each cut counts once, and "
            "`alpha` or `weights` makes the mix. Pass the cuts themselves."
        )
