"""What sort of thing an object in a dataset is."""

import concurrent.futures
import contextlib
import datetime
import decimal
import enum
import functools
import io
import itertools
import logging
import mmap
import multiprocessing.context
import multiprocessing.pool
import os
import pathlib
import queue
import re
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_dataperf.introspect.watch import MISSING, SCALARS
from lightning_dataperf.util.batch import slot_names

IMMUTABLE = (
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.Size, torch.memory_format, range, slice),
    *(enum.Enum, pathlib.PurePath, re.Pattern, datetime.date, datetime.timedelta, decimal.Decimal, struct.Struct),
    *(logging.Logger, type(threading.Lock()), type(threading.RLock()), types.CodeType, weakref.ReferenceType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
)
OUR_PACKAGE = __name__.partition(".")[0]
FRAMEWORKS = frozenset({"torch", "torchvision", "torchaudio", "datasets", "numpy", "pandas", OUR_PACKAGE})
# urllib3 is under requests and boto3. A worker drops the connections that it inherits, and the pool opens others.
_SETTLED_MODULES = ("multiprocessing.", "pyarrow.lib", "loguru.", "urllib3.")
_UNSHAREABLE = (
    (socket.socket, "an open network connection"),
    (subprocess.Popen, "a child process"),
    # Naming a subclass would import its module, which Python refuses at exit, when we may first be imported.
    (concurrent.futures.Executor, "a thread or process pool"),
    (threading.Thread, "a thread"),
    ((queue.Queue, queue.SimpleQueue), "a queue"),
)
_CONNECTIONS = re.compile(r"(sqlite3|psycopg\w*|duckdb|_duckdb|MySQLdb)\..*(?i:connection|cursor)$")
_DECODERS = re.compile(r"cv2\.VideoCapture|av\.container\.|decord\..*Reader|soundfile\.SoundFile")
_LIBRARY_FOLDERS = tuple(
    {*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")), *site.getsitepackages()}
)


def is_settled(value: object) -> bool:
    """It cannot change, or looks after itself across a fork. Ask `unshareable` first: a process pool passes here."""
    return (
        isinstance(value, IMMUTABLE)
        or value is Ellipsis
        or type(value) is object
        or type(value).__module__.startswith(_SETTLED_MODULES)
        or (package_of(type(value).__module__) == OUR_PACKAGE and not isinstance(value, Dataset))
    )


def is_shared(value: object) -> bool:
    """Whether other processes see what is done to it. `multiprocessing.Pool` is a method of a context, which is not."""
    inert = (multiprocessing.context.BaseContext, multiprocessing.pool.Pool)
    return package_of(type(value).__module__) == "multiprocessing" and not isinstance(value, inert)


def coordinates(value: object) -> str | None:
    """What this is, if workers may count on each other through it."""
    found = re.search("Barrier|Queue|Connection", type(value).__name__) if is_shared(value) else None
    return found and f"a {found[0].lower()}"


def is_flat(members: list[Any]) -> bool:
    """Whether these are all plain values or tuples of them, found without a Python loop: there may be millions."""
    found = set(map(type, members))
    if found == {tuple}:
        found = set(map(type, itertools.chain.from_iterable(members)))
    return all(kind in SCALARS or issubclass(kind, (os.PathLike, np.generic)) for kind in found)


def plain_text(value: Any) -> str | None:
    """A small plain value in a form that two processes can compare; `None` for anything else."""
    if isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace":
        value = vars(value)
    members = list(value.values() if type(value) is dict else value) if type(value) in (dict, list, tuple) else [value]
    return repr(value) if len(members) <= 1024 and is_flat(members) else None


def unshareable(value: object) -> str | None:
    """What this is, if two processes cannot both use it."""
    for kind, description in _UNSHAREABLE:
        if isinstance(value, kind):
            return description
    name = f"{type(value).__module__}.{type(value).__qualname__}"
    if _CONNECTIONS.match(name):
        return "an open database connection"
    if _DECODERS.match(name):
        return "an open decoder"
    if isinstance(value, multiprocessing.pool.Pool) and vars(value).get("_state") == multiprocessing.pool.RUN:
        return "a process pool"
    if isinstance(value, io.IOBase) and descriptor(value) > 2:
        if value.writable():
            return "a file that is open for writing"
        if not value.seekable():
            return "an open pipe"
    return None


def is_picture(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def descriptor(file: io.IOBase) -> int:
    try:
        return file.fileno()
    except (OSError, ValueError):
        return -1


def is_shared_mapping(array: np.ndarray) -> bool:
    base: Any = array
    while isinstance(base, np.ndarray):
        if isinstance(base, np.memmap) and base.mode == "c":
            return False
        base = base.base
    return isinstance(base.obj if isinstance(base, memoryview) else base, mmap.mmap)


@functools.lru_cache(maxsize=1024)
def hides_state(kind: type) -> bool:
    """Whether instances keep state in C, where we cannot see it change."""
    pointers = len(slot_names(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


def is_library(module_name: str | None) -> bool:
    """Whether this module is installed, and so not the user's own code."""
    package = package_of(module_name)
    if package == OUR_PACKAGE:
        return True
    if package == "__main__" or package not in sys.modules:
        return False
    found = vars(sys.modules[package])
    path = found.get("__file__") or next(iter(found.get("__path__", ())), None)
    if path is None:
        return package in sys.stdlib_module_names
    return is_library_file(path)


@functools.lru_cache(maxsize=1024)
def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path


class OwnCode:
    """Tells the modules whose code decides a cache's samples from the libraries whose code does not count."""

    def __init__(self) -> None:
        self._packages: set[str] = set()

    def adopt(self, kind: type) -> None:
        """An installed package that defines a dataset counts as a script does.

        MONAI's datasets only apply the transforms that they hold, and their code reaches nearly all of MONAI.
        """
        if (package := package_of(kind.__module__)) not in (*FRAMEWORKS, "monai") and issubclass(kind, Dataset):
            self._packages.add(package)

    def has(self, module_name: str | None) -> bool:
        return package_of(module_name) in self._packages or not is_library(module_name)


def full_name(thing: Any) -> str:
    """Of a class or function. A spawned process knows the script by another name."""
    return f"{'__main__' if thing.__module__ == '__mp_main__' else thing.__module__}:{thing.__qualname__}"


def cell_contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return MISSING
