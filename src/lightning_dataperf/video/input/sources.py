"""A file list, a folder of classes or a Python list, as rows. No video is touched here."""

import collections
import os
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_dataperf.util.log import count
from lightning_dataperf.video.input import cells, file_list, rows
from lightning_dataperf.video.input.columns import ListFormat
from lightning_dataperf.video.input.listing import Listing, commonest_kind
from lightning_dataperf.video.input.rows import EXTENSIONS, ListRow

_LISTS = (".txt", ".csv", ".tsv")
_ONE_SOURCE = "A list holds videos only: pass one file list or one folder by itself, or join the file lists into one."


def read(argument: str, given: Any, form: ListFormat) -> Listing:
    if not isinstance(given, (str, os.PathLike)):
        if not isinstance(given, Sequence) or isinstance(given, bytes):
            raise TypeError(
                f"`{argument}` must be a file list, a folder of class folders or a list of paths; got {given!r:.100}."
            )
        return _from_items(argument, given)
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        return _from_folder(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"`{argument}`: there is no file or folder {path}.")
    return file_list.read(argument, path, form) if is_file_list(path) else _from_items(argument, [path])


def is_file_list(given: Any) -> bool:
    if not isinstance(given, (str, os.PathLike)):
        return False
    return not os.path.isdir(os.path.expanduser(given)) and not os.fspath(given).lower().endswith(EXTENSIONS)


def has_only_paths(given: Any) -> bool:
    """One video, or a Python list of them with no labels. As in DALI, their positions are then the labels."""
    if isinstance(given, (str, os.PathLike)):
        return os.fspath(given).lower().endswith(EXTENSIONS)
    return isinstance(given, Sequence) and all(isinstance(item, (str, os.PathLike)) for item in given)


def class_folders(given: Any) -> list[str] | None:
    if isinstance(given, (str, os.PathLike)) and os.path.isdir(folder := os.path.expanduser(given)):
        with os.scandir(folder) as entries:
            return sorted(each.name for each in entries if each.is_dir() and not each.name.startswith((".", "__")))
    return None


def _from_items(argument: str, items: Sequence[Any]) -> Listing:
    found = Listing(f"`{argument}`", os.getcwd(), "item")
    kind = commonest_kind(collections.Counter(_label_kind(_fields(item, 0)[1]) for item in items))
    for number, item in enumerate(items):
        if isinstance(item, (str, os.PathLike)) and os.fspath(item).lower().endswith(_LISTS):
            raise ValueError(f"`{argument}` holds the file list {item}. {_ONE_SOURCE}")
        name, label, *times = _fields(item, number)
        if kind is int:
            label = cells.class_number(label)
        elif kind is tuple and _label_kind(label) is tuple:
            label = tuple(map(str, label))
        is_row = isinstance(name, (str, os.PathLike)) and isinstance(label, kind)
        if is_row and (row := rows.with_range(os.fspath(name), label, times)):
            found.add(number, row)
        else:
            fault = "is not a path, or `(path, label[, start[, end]])` with a label like those of the other items"
            found.faults.append((number, f"{item!r:.200}", fault))
    if found.names and all(os.path.isdir(os.path.expanduser(name)) for name in found.names):
        raise ValueError(f"`{argument}` holds folders. {_ONE_SOURCE}")
    return found


def _fields(item: Any, number: int) -> Sequence[Any]:
    return item if isinstance(item, (tuple, list)) and len(item) > 1 else (item, number)


def _label_kind(label: Any) -> type:
    if isinstance(label, (list, tuple)):
        return tuple
    return cells.label_kind(label or "") if label is None or isinstance(label, str) else int


def _from_folder(folder: str) -> Listing:
    found, others = Listing(folder, folder, class_folders=class_folders(folder)), 0
    for top, name in _walk(folder):
        if not name.lower().endswith(EXTENSIONS):
            others += 1
        elif top or not found.class_folders:
            found.add(0, ListRow(name, top or None))
        else:
            found.faults.append((0, os.path.join(folder, name), "is outside the class folders"))
    if others:
        found.notes.append(f"Left out {count(others, 'file')} not named like a video.")
    return found


def _walk(folder: str) -> Iterator[tuple[str, str]]:
    """Each file's class folder, and its path from `folder`."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, inner, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent) + os.sep
        circular = [name for name in inner if real.startswith(os.path.realpath(os.path.join(parent, name)) + os.sep)]
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__")) and name not in circular)
        prefix = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
        top = prefix.partition(os.sep)[0]
        yield from ((top, prefix + name) for name in sorted(names) if not name.startswith("."))
