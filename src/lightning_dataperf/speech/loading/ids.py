"""Giving cuts and supervisions IDs of their own. The originals are never changed."""

import itertools
from collections.abc import Callable
from typing import Any

Rename = Callable[[str], str]


def made_distinct(cuts: list[Any]) -> list[Any]:
    """Rename only the IDs that repeat within this batch, as a supervision's does when cuts share it."""
    cut_ids = [cut.id for cut in cuts]
    supervision_ids = [each.id for cut in cuts for each in cut.supervisions]
    if all(len(set(found)) == len(found) for found in (cut_ids, supervision_ids)):
        return cuts
    for_cuts, for_supervisions = _rename_repeats(set(cut_ids)), _rename_repeats(set(supervision_ids))
    return [renamed(cut, for_cuts, for_supervisions) for cut in cuts]


def renamed(cut: Any, for_cuts: Rename, for_supervisions: Rename) -> Any:
    from lhotse.cut import MixedCut
    from lhotse.utils import fastcopy

    if isinstance(cut, MixedCut):
        tracks = [fastcopy(track, cut=renamed(track.cut, str, for_supervisions)) for track in cut.tracks]
        return fastcopy(cut, id=for_cuts(cut.id), tracks=tracks)
    supervisions = [fastcopy(each, id=for_supervisions(each.id)) for each in cut.supervisions]
    return fastcopy(cut, id=for_cuts(cut.id), **({"supervisions": supervisions} if supervisions else {}))


def _rename_repeats(taken: set[str]) -> Rename:
    seen = set()

    def rename(name: str) -> str:
        if name in seen:
            name = next(other for number in itertools.count(1) if (other := f"{name}_dup{number}") not in taken)
            taken.add(name)
        seen.add(name)
        return name

    return rename
