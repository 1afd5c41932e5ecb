"""The sources of each entry of an `input_cfg`. Each entry is a group of the mix, named after its path."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning_dataperf.speech.input import paths
from lightning_dataperf.speech.input.cut_source import CutSource
from lightning_dataperf.speech.input.nemo import input_cfg
from lightning_dataperf.speech.input.nemo.input_cfg import InputEntry, is_list
from lightning_dataperf.speech.input.nemo.tarred import shard_number

_Group = tuple[str, list[CutSource]]
"""The path that names it, and its sources."""


def sources(entries: list[InputEntry]) -> list[CutSource]:
    groups = [group for entry in entries for group in _groups(entry)]
    names = _names([path for path, _ in groups])
    return [replace(source, group=name) for name, (_, own) in zip(names, groups, strict=True) for source in own]


def _groups(entry: InputEntry) -> Iterator[_Group]:
    """A list of paths is one group, so that each counts by its size. A list of `[path, weight]` is a group each."""
    where, is_nemo = entry.options.where, entry.fields["type"].startswith("nemo")
    option = _one_of(entry, *(["manifest_filepath"] if is_nemo else ["cuts_path", "shar_path"]))
    value = entry.fields[option]
    if option == "shar_path" and isinstance(value, Mapping):
        listed, weights, parts = [str(value.get("cuts"))], [None], [_shar_fields(entry, value)]
    else:
        listed, weights = _paths(entry, option)
        parts = _nemo_parts(entry, listed) if is_nemo else [paths.sources(where, path) for path in listed]
    if all(weight is None for weight in weights):
        parts, shares = [[source for part in parts for source in part]], [1.0]
    else:
        shares = input_cfg.normalised([f"{where}, {path}" for path in listed], weights)
    options = replace(entry.options, weighted=entry.options.weighted or len(parts) > 1)
    for path, part, share in zip(listed, parts, shares, strict=False):
        yield path, [replace(source.indexed(), entry=options, weight=entry.share * share) for source in part]


def _one_of(entry: InputEntry, *options: str) -> str:
    if len(given := [option for option in options if option in entry.fields]) != 1:
        wanted = " or ".join(f"`{option}`" for option in options)
        raise ValueError(f"{entry.options.where}: a `{entry.fields['type']}` entry needs {wanted}, once.")
    return given[0]


def _paths(entry: InputEntry, option: str, value: Any = None) -> tuple[list[str], list[Any]]:
    """From `path`, `[path, ...]`, `[[path], ...]` or `[[path, weight], ...]`."""
    value, where = entry.fields[option] if value is None else value, entry.options.where
    items = [list(item) if is_list(item) else [item] for item in (value if is_list(value) else [value])]
    if not items or not all(len(item) in (1, 2) and isinstance(item[0], (str, os.PathLike)) for item in items):
        raise ValueError(f"{where}: `{option}` must be a path, or a list of paths or of `[path, weight]`.")
    found = [os.fspath(item[0]) for item in items]
    if variable := next((path for path in found if "${" in path and not paths.is_remote(path)), None):
        raise ValueError(f"{where}: OmegaConf's variables are not supported, as in {variable}. Write the path out.")
    return [input_cfg.located(path, entry.folder) for path in found], [(*item, None)[1] for item in items]


def _shar_fields(entry: InputEntry, given: Mapping[str, Any]) -> list[CutSource]:
    if "cuts" not in given:
        raise ValueError(f"{entry.options.where}: a `shar_path` that maps fields to files needs the field `cuts`.")
    patterns = {field: _paths(entry, "shar_path", value)[0] for field, value in given.items()}
    fields = {field: [file for each in listed for file in _files(entry, each)] for field, listed in patterns.items()}
    return paths.shar_sources(entry.options.where, "`shar_path`", fields)


def _nemo_parts(entry: InputEntry, manifests: list[str]) -> list[list[CutSource]]:
    where, spellings = entry.options.where, ("tarred_audio_filepaths", "tarred_audio_filepath")
    is_tarred = entry.fields["type"] == "nemo_tarred" or any(option in entry.fields for option in spellings)
    tars = _paths(entry, _one_of(entry, *spellings))[0] if is_tarred else []
    if remote := next(filter(paths.is_remote, manifests + tars), None):
        raise ValueError(
            f"{where}: NeMo data at a URL or in a pipe is not supported, as in {remote}. Copy or mount it."
        )
    if not is_tarred:
        return [[CutSource(file, manifest=file) for file in _files(entry, pattern)] for pattern in manifests]
    shards = [_files(entry, pattern) for pattern in tars]
    if len(manifests) == 1:
        shards = [[tar for each in shards for tar in each]]
    if len(shards) != len(manifests):
        raise ValueError(
            f"{where}: it lists {len(manifests)} manifests, and tars for {len(tars)}. List as many of each."
        )
    return [_paired(where, _files(entry, pattern), own) for pattern, own in zip(manifests, shards, strict=True)]


def _files(entry: InputEntry, pattern: str) -> list[str]:
    files = paths.expand(pattern)
    if absent := next((file for file in files if not (paths.is_remote(file) or os.path.isfile(file))), None):
        raise FileNotFoundError(f"{entry.options.where}: there is no file {absent}. Check the path and its range.")
    return files


def _paired(where: str, manifests: list[str], tars: list[str]) -> list[CutSource]:
    """Sharded manifests go with the tars of their numbers. A single one names the tar of each row by `shard_id`."""
    if len(manifests) == 1:
        return [CutSource(manifests[0], manifest=manifests[0], tars=tuple(tars))]
    if list(map(shard_number, manifests)) != list(map(shard_number, tars)):
        ranges = [f"{os.path.basename(files[0])} to {os.path.basename(files[-1])}" for files in (manifests, tars)]
        raise ValueError(f"{where}: the manifests are {ranges[0]}, but the tars {ranges[1]}. Give both the same range.")
    return [CutSource(manifest, manifest=manifest, tars=(tar,)) for manifest, tar in zip(manifests, tars, strict=True)]


def _names(listed: list[str]) -> list[str]:
    """The ends of the paths, as short as keeps them apart. A path that comes again gets a number."""
    parts = [re.split(r"[/\\]", path) for path in listed]
    for length in range(1, max(map(len, parts)) + 1):
        names = ["/".join(each[-length:]) for each in parts]
        if len(set(names)) >= len(set(listed)):
            break
    seen: Counter[str] = Counter()
    for place, name in enumerate(names):
        seen[name] += 1
        names[place] += f" ({seen[name]})" if seen[name] > 1 else ""
    return names
