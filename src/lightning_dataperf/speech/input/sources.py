"""Turning the user's `*_cuts` argument into a flat list of sources."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_dataperf.speech import options
from lightning_dataperf.speech.input import lazy_cuts, paths
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.nemo import entries, input_cfg

_ENTRY = '{"type": "nemo", "manifest_filepath": ...}'


def resolve(argument: str, given: Any, mixed: bool = True) -> list[CutSource]:
    """`mixed` is false for evaluation, which takes each cut once whatever its weight."""
    parts: dict[str, tuple[str | None, Any]]
    if has_names(given):
        parts = {f"{argument}[{name!r}]": (options.name(argument, name), value) for name, value in given.items()}
    else:
        parts = {argument: (None, given)}
    found = []
    for title, (group, value) in parts.items():
        if not (sources := _sources(title, value, 0)):
            raise ValueError(f"`{title}` is empty. Give it cuts, or leave it out.")
        if group is None and _is_one_input_cfg(value, sources):
            return sources
        weighted = [each.entry for each in sources if each.weight is not None and each.entry and each.entry.weighted]
        if mixed and weighted:
            raise ValueError(
                f"{weighted[0].where}: its weight would do nothing inside `{title}`. Pass one "
                f"`input_cfg` as the whole of `{argument}`, with the other sources as entries of it."
            )
        found += [replace(source, group=group, weight=None) for source in sources]
    if not found:
        raise ValueError(f"`{argument}` is empty. Give it at least one source.")
    return found


def has_names(given: object) -> bool:
    """Whether it is a dict of the user's own names for groups."""
    return isinstance(given, Mapping) and not input_cfg.is_inline(given)


def weights_of(found: list[CutSource]) -> dict[str, float]:
    """Those of an `input_cfg`, or none."""
    return {source.group or "": source.weight for source in found if source.weight is not None}


def _is_one_input_cfg(value: Any, sources: list[CutSource]) -> bool:
    several = isinstance(value, (list, tuple)) and len(value) > 1 and not input_cfg.is_inline(value)
    return not several and sources[0].weight is not None


def _sources(title: str, value: Any, depth: int) -> list[CutSource]:
    from lhotse import CutSet
    from lhotse.cut import Cut

    if isinstance(value, (str, os.PathLike)):
        listed = input_cfg.read(os.fspath(value))
        return paths.sources(f"`{title}`", os.fspath(value)) if listed is None else entries.sources(listed)
    if isinstance(value, CutSet):
        return lazy_cuts.sources(title, value)
    if input_cfg.is_inline(value):
        return entries.sources(input_cfg.parse(f"`{title}`", value))
    if isinstance(value, (list, tuple)) and depth < lazy_cuts.MAX_NESTING:
        if value and isinstance(value[0], Cut):
            return [CutSource(title, cuts=value)]
        if len(value) == 2 and isinstance(value[1], (int, float)):
            raise TypeError(f"`{title}` is a path with a weight. Put that list in an entry, as in {_ENTRY}.")
        return [each for number, item in enumerate(value) for each in _sources(f"{title}[{number}]", item, depth + 1)]
    if isinstance(value, Mapping) and any(str(key).endswith(("_filepath", "_path")) for key in value):
        raise TypeError(f"`{title}` is an entry with no `type`. Add one, as in {_ENTRY}.")
    raise TypeError(
        f"`{title}` must be a CutSet, the path of a manifest, a Shar folder or an `input_cfg`, or a list of these; got "
        f"a {type(value).__name__}. Only the outermost level may be a dict of groups."
    )
