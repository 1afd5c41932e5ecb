"""The files that each sample comes from."""

import functools
import operator
import os
import stat
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_dataperf.util import arguments

_PATHS = (str, bytes, os.PathLike)
_FORMS = "a sequence with each sample's path or paths, a function from an index to them, or an attribute's name"

State = tuple[tuple[str, int, int], ...]
"""Each file's path, size and modification time. A missing file has -1 for both."""


class Sources:
    """The `files` argument, validated: gives the state of each sample's files."""

    def __init__(self, files: Any, dataset: Any) -> None:
        self._attribute: str | None = None
        if isinstance(files, str) and _has(dataset, files):
            self._attribute, files = files, operator.attrgetter(files)(dataset)
        elif isinstance(files, str) and not os.path.exists(files):
            files = _imported(files, dataset)
        self._files = files if self._attribute is None else None
        if not (callable(files) or isinstance(files, _PATHS)):
            if not (hasattr(files, "__len__") and hasattr(files, "__getitem__")):
                raise TypeError(f"`files` must be {_FORMS}; got a {type(files).__name__}. A list would do.")
            if len(files) != len(dataset):
                raise ValueError(
                    f"`files` has {len(files)} entries, and the dataset {len(dataset)} samples. "
                    "Give one entry for each sample, or a function from an index to its paths."
                )
        checked = sorted({0, len(dataset) // 2, len(dataset) - 1}) if len(dataset) else []
        states = [self.state(dataset, index) for index in checked]
        if states and not any(map(any_exists, states)):
            raise FileNotFoundError(
                f"`files` gives {states[0][0][0] if states[0] else 'no path'} for sample 0, which is not a file. "
                "Give paths as the dataset opens them, with their folder."
            )
        self.first = [path for path, _, _ in states[0]] if states else []

    def state(self, dataset: Any, index: int) -> State:
        files: Any = self._files if self._attribute is None else operator.attrgetter(self._attribute)(dataset)
        if not isinstance(files, _PATHS):
            files = files(index) if callable(files) else getattr(files, "iloc", files)[index]
        if isinstance(files, _PATHS):
            return (_stat(files, index),)
        members = files.values() if isinstance(files, Mapping) else files if isinstance(files, Iterable) else [files]
        # ImageFolder's `samples` pairs each path with a number, and an optional file may be `None`.
        members = list(members)
        paths = [member for member in members if not (member is None or isinstance(member, (int, float, np.number)))]
        if (members and not paths) or not all(isinstance(path, _PATHS) for path in paths):
            raise TypeError(f"`files` must give a path or a list of paths; for sample {index} it gives {files!r:.100}.")
        return tuple([_stat(path, index) for path in paths])


def any_exists(state: State) -> bool:
    return any(size >= 0 for _, size, _ in state)


def _stat(given: Any, index: int) -> tuple[str, int, int]:
    path = str(os.fsdecode(given))
    if not path.startswith("/"):
        path = os.path.abspath(path)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return path, -1, -1
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(
            f"`files` gives the folder {path} for sample {index}, and a folder's time does not change with its files. "
            "Give the files in it that the sample reads."
        )
    return path, status.st_size, status.st_mtime_ns


def _has(dataset: Any, name: str) -> bool:
    missing = object()
    return functools.reduce(lambda owner, step: getattr(owner, step, missing), name.split("."), dataset) is not missing


def _imported(name: str, dataset: Any) -> Any:
    try:
        return arguments.function("files", name)
    except ValueError as error:
        known = [key for key, value in getattr(dataset, "__dict__", {}).items() if isinstance(value, (list, tuple))]
        hint = f" Its lists are: {', '.join(known)}." if known else ""
        if hasattr(dataset, "indices") or hasattr(dataset, "datasets"):
            hint = " Wrap each dataset in CachedDataset first, and split or join them afterwards."
        raise ValueError(
            f"`files` must be {_FORMS}. {type(dataset).__name__} has no attribute {name!r}, and that is not a file or "
            f"an importable function.{hint}"
        ) from error
