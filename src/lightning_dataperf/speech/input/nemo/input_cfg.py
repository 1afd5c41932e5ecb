"""Reading an `input_cfg` into a flat list of entries, each with its share of the mix and its tags."""

import contextlib
import functools
import gzip
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_dataperf.speech.input import paths, tags
from lightning_dataperf.speech.input.cut_source import EntryOptions
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import listing

MAX_DEPTH, MAX_ENTRIES = 50, 100_000
_FIELD_OPTIONS = ("text_field", "lang_field")
_NEMO_OPTIONS = ("manifest_filepath", "tarred_audio_filepaths", "tarred_audio_filepath", *_FIELD_OPTIONS)
_OPTIONS = {
    "nemo": _NEMO_OPTIONS,
    "nemo_tarred": _NEMO_OPTIONS,
    "lhotse": ("cuts_path", "shar_path"),
    "lhotse_shar": ("cuts_path", "shar_path"),
    "group": ("input_cfg", *_FIELD_OPTIONS),
}
_OUR_ARGUMENTS = {
    "batch_duration": "max_duration",
    "batch_size": "max_cuts",
    "min_duration": "min_cut_duration",
    "max_duration": "max_cut_duration",
    "sample_rate": "sampling_rate",
    "shard_seed": "seed",
    **{name: name for name in ("quadratic_duration", "seed", "num_workers")},
}


class Entry(NamedTuple):
    """An entry that is not a group. `folder` is that of its YAML file, where relative paths are also looked for."""

    fields: Mapping[str, Any]
    options: EntryOptions
    folder: str
    share: float = 1.0


class _YamlMapping(dict[Any, Any]):
    """A mapping that knows its file and line."""

    where = ""


def is_inline(value: Any) -> bool:
    """Whether it is an entry, a list of entries or `{"input_cfg": entries}`, and not the user's dict of groups."""
    if is_list(value):
        return bool(value) and isinstance(value[0], Mapping) and "type" in value[0]
    if isinstance(value, Mapping):
        return is_inline(value.get("input_cfg")) or (isinstance(value.get("type"), str) and value["type"] in _OPTIONS)
    return False


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def read(path: str) -> list[Entry] | None:
    """`None` if it is not a YAML file, or is lhotse's list of cuts."""
    path = os.path.abspath(os.path.expanduser(path))
    if not (paths.is_yaml(path) and os.path.isfile(path)):
        return None
    content = _load_yaml(path)
    if is_list(content) and all(isinstance(item, Mapping) and "id" in item for item in content[:1]):
        return None
    return parse(path, content, os.path.dirname(path))


def parse(where: str, content: Any, folder: str = "") -> list[Entry]:
    found = []
    for entry in _level(content, Entry({}, EntryOptions(where), folder), 0):
        found.append(entry)
        if len(found) > MAX_ENTRIES:
            raise ValueError(f"{where} has over {MAX_ENTRIES:,} entries. Name shards with a pattern, as in {{0..511}}.")
    return found


def normalised(wheres: Sequence[str], weights: Sequence[Any]) -> list[float]:
    """As in NeMo, siblings that have no weights get equal shares."""
    if all(weight is None for weight in weights):
        return [1 / len(weights)] * len(weights)
    numbers = []
    for where, weight in zip(wheres, weights, strict=True):
        if weight is None:
            raise ValueError(f"{where}: it has no `weight`, though others beside it do. Give one to all, or to none.")
        with contextlib.suppress(ValueError):  # PyYAML reads 1e-3 as text, and NeMo's OmegaConf as a number.
            weight = float(weight) if isinstance(weight, str) else weight
        try:
            numbers.append(arguments.number("weight", weight))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}: {error}") from None
    if not (total := sum(numbers)):
        raise ValueError(f"{wheres[0]}: every `weight` here is 0. Give at least one a weight above 0.")
    return [number / total for number in numbers]


def located(path: str, folder: str) -> str:
    """NeMo starts a relative path from the working directory. We also look beside the YAML file."""
    if paths.is_remote(path):
        return path
    path = os.path.expanduser(path)
    beside = os.path.join(folder, path)
    here = os.path.exists(paths.expand(path)[0]) or not os.path.exists(paths.expand(beside)[0])
    return os.path.abspath(path if here else beside)


def _level(content: Any, parent: Entry, depth: int) -> Iterator[Entry]:
    where = parent.options.where
    if depth > MAX_DEPTH:
        raise ValueError(f"{where}: groups are nested more than {MAX_DEPTH} deep. Does one include itself?")
    if isinstance(content, (str, os.PathLike)) and paths.is_yaml(os.fspath(content)):
        if not os.path.isfile(path := located(os.fspath(content), parent.folder)):
            raise FileNotFoundError(f"{where}: there is no file {path}.")
        content, parent = _load_yaml(path), parent._replace(folder=os.path.dirname(path))
    if isinstance(content, Mapping) and ("input_cfg" in content or "type" in content):
        content = [content if "type" in content else _as_group(content)]
    if not is_list(content) or not content:
        raise ValueError(f"{where}: an `input_cfg` must be a list of entries, at the top or under that key.")
    wheres = [getattr(item, "where", f"{where}, entry {number}") for number, item in enumerate(content, 1)]
    children = [_checked(item, item_where, parent) for item, item_where in zip(content, wheres, strict=True)]
    shares = normalised(wheres, [child.fields.get("weight") for child in children])
    for child, share in zip(children, shares, strict=True):
        weighted = child.options.weighted or (len(children) > 1 and child.fields.get("weight") is not None)
        child = child._replace(share=parent.share * share, options=replace(child.options, weighted=weighted))
        yield from _level(child.fields.get("input_cfg"), child, depth + 1) if "input_cfg" in child.fields else [child]


def _as_group(content: Mapping[str, Any]) -> Mapping[str, Any]:
    group = _YamlMapping(content, type="group")
    group.where = getattr(content, "where", "The `input_cfg`")
    return group


def _checked(item: Any, where: str, parent: Entry) -> Entry:
    kind = item.get("type") if isinstance(item, Mapping) else None
    if not isinstance(kind, str) or kind not in _OPTIONS:
        fault = "the entry has no `type`" if kind is None else f"the type {kind!r:.100} is not supported"
        raise ValueError(f"{where}: {fault}. Use one of {listing(list(_OPTIONS))}.")
    fields = {name: value for name, value in item.items() if value is not None}
    if fields.get("skip_missing_manifest_entries") is True:  # We always read only the members that are listed.
        del fields["skip_missing_manifest_entries"]
    known = ("type", "weight", "tags", *_OPTIONS[kind])
    for name in fields:
        if name not in known:
            ours = _OUR_ARGUMENTS.get(name)
            fix = f"Pass `{ours}` to the datamodule instead." if ours else f"It takes {listing(known)}."
            raise ValueError(f"{where}: the option {name!r:.100} is not supported in a `{kind}` entry. {fix}")
    if kind == "group" and "input_cfg" not in fields:
        raise ValueError(f"{where}: a `group` needs an `input_cfg` of its own.")
    names = {name: fields[name] for name in _FIELD_OPTIONS if name in fields}
    if wrong := [name for name, value in names.items() if not isinstance(value, str)]:
        raise ValueError(f"{where}: `{wrong[0]}` must be the name of a field; got {names[wrong[0]]!r:.100}.")
    merged = {**parent.options.tags, **tags.checked(where, fields.get("tags", {}))}
    return Entry(fields, replace(parent.options, where=where, tags=merged, **names), parent.folder)


def _load_yaml(path: str) -> Any:
    import yaml

    try:
        with (gzip.open if path.lower().endswith(".gz") else open)(path, "rb") as file:
            return yaml.load(file, _yaml_loader())
    except (yaml.YAMLError, RecursionError, EOFError, gzip.BadGzipFile) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise ValueError(f"{where}: it is not valid YAML ({getattr(error, 'problem', error)}). Fix it.") from None


@functools.cache
def _yaml_loader() -> Any:
    """PyYAML's safe loader, with a line for each mapping, and an error where a key given twice would lose one."""
    import yaml

    def mapping(loader: Any, node: Any) -> Iterator[_YamlMapping]:
        found, seen = _YamlMapping(), set()
        found.where = f"{node.start_mark.name}, line {node.start_mark.line + 1}"
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<" and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        yield found
        found.update(loader.construct_mapping(node))

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader
