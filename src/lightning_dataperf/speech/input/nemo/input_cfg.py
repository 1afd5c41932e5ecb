"""Reading an `input_cfg` into a flat list of entries, each with its share of the mix and its tags."""

import contextlib
import difflib
import functools
import gzip
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_dataperf.speech.input import paths, tags
from lightning_dataperf.speech.input.cut_source import EntryOptions
from lightning_dataperf.speech.input.nemo import channels
from lightning_dataperf.util import arguments
from lightning_dataperf.util.log import listing

MAX_DEPTH, MAX_ENTRIES = 50, 100_000
_FIELD_OPTIONS = ("text_field", "lang_field")
_ROW_OPTIONS = (*_FIELD_OPTIONS, channels.FIELD)
_NEMO_OPTIONS = ("manifest_filepath", "tarred_audio_filepaths", "tarred_audio_filepath", *_ROW_OPTIONS)
_OPTIONS = {
    "nemo": _NEMO_OPTIONS,
    "nemo_tarred": _NEMO_OPTIONS,
    "lhotse": ("cuts_path", "shar_path"),
    "lhotse_shar": ("cuts_path", "shar_path"),
    "group": ("input_cfg", *_ROW_OPTIONS),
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
_NOT_NEEDED = (
    *("shuffle", "slice_length", "max_open_streams", "force_map_dataset", "force_iterable_dataset"),
    *("skip_missing_manifest_entries", "tarred_random_access"),
)
"""These say how NeMo streams. We plan over an index, and read only the members that are listed."""
_UNSUPPORTED = {
    "extra_fields": "Write those fields into the manifest's rows.",
    "reweight_temperature": "Write the weights that result.",
    "force_finite": "Leave it out: evaluation takes each cut once, and training goes by the weights.",
    "metadata_only": "Leave it out: a `dataset` of your own need not load audio.",
}
_REAL_OPTIONS = sorted({"weight", "tags", *_UNSUPPORTED}.union(*_OPTIONS.values()))
_NEAR_MISS = 0.8  # Any lower, and `task` would be taken for `tags`.


class InputEntry(NamedTuple):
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


def read(path: str) -> list[InputEntry] | None:
    """`None` if it is not a YAML file, or is lhotse's list of cuts."""
    path = os.path.abspath(os.path.expanduser(path))
    if not (paths.is_yaml(path) and os.path.isfile(path)):
        return None
    content = _load_yaml(path)
    if is_list(content) and all(map(_is_cut, content[:1])):
        return None
    return parse(path, content, os.path.dirname(path))


def parse(where: str, content: Any, folder: str = "") -> list[InputEntry]:
    found = []
    for entry in _level(content, InputEntry({}, EntryOptions(where), folder), 0):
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


def _is_cut(item: Any) -> bool:
    return isinstance(item, Mapping) and "id" in item and str(item.get("type")) not in _OPTIONS


def _level(content: Any, parent: InputEntry, depth: int) -> Iterator[InputEntry]:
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
    """Keys beside `input_cfg` are the options of NeMo's `train_ds`, so none is taken for a description."""
    group = _YamlMapping(content, type="group")
    group.where = getattr(content, "where", "The `input_cfg`")
    _check_keys(group, group.where, may_describe=False)
    return group


def _checked(item: Any, where: str, parent: InputEntry) -> InputEntry:
    kind = item.get("type") if isinstance(item, Mapping) else None
    if not isinstance(kind, str) or kind not in _OPTIONS:
        fault = "the entry has no `type`" if kind is None else f"the type {kind!r:.100} is not supported"
        raise ValueError(f"{where}: {fault}. Use one of {listing(list(_OPTIONS))}.")
    fields = {name: value for name, value in item.items() if value is not None}
    _check_keys(fields, where, may_describe=True)
    if kind == "group" and "input_cfg" not in fields:
        raise ValueError(f"{where}: a `group` needs an `input_cfg` of its own.")
    names = {name: fields[name] for name in _FIELD_OPTIONS if name in fields}
    if wrong := [name for name, value in names.items() if not isinstance(value, str)]:
        raise ValueError(f"{where}: `{wrong[0]}` must be the name of a field; got {names[wrong[0]]!r:.100}.")
    selector = {name: value for name, value in fields.items() if name == channels.FIELD}
    merged = {**parent.options.tags, **tags.checked(where, selector), **tags.checked(where, fields.get("tags", {}))}
    options = replace(parent.options, where=where, tags=merged, is_lhotse=kind.startswith("lhotse"), **names)
    if options.is_lhotse and (refusal := tags.lhotse_fault(merged)):
        raise ValueError(f"{where}: {refusal}")
    return InputEntry(fields, options, parent.folder)


def _check_keys(fields: Mapping[Any, Any], where: str, may_describe: bool) -> None:
    """NeMo ignores an entry's other keys, such as `corpus`. So do we, unless one looks meant as an option."""
    known = ("type", "weight", "tags", *_OPTIONS[fields["type"]])
    for name, value in fields.items():
        if name in (*known, *_NOT_NEEDED) or value is None or (name in _UNSUPPORTED and not value):
            continue
        close = [option for option in _REAL_OPTIONS if sorted(option) == sorted(str(name))]
        close = close or difflib.get_close_matches(str(name).lower(), _REAL_OPTIONS, 1, _NEAR_MISS)
        if name in _OUR_ARGUMENTS:
            fix = f"Pass `{_OUR_ARGUMENTS[name]}` to the datamodule instead."
        elif close and close != [name]:
            fix = f"Did you mean `{close[0]}`? If it only describes the data, rename it."
        elif close or not may_describe:
            fix = _UNSUPPORTED.get(name, f"It takes {listing(known, most=len(known))}.")
        else:
            continue
        raise ValueError(f"{where}: the option {name!r:.100} is not supported in a `{fields['type']}` entry. {fix}")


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
