"""Finding the files that rows name. A warm start is mostly this, so each file gets one `stat`."""

import contextlib
import itertools
import os
import re
import stat
import time
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.util import garbage

_AT_ONCE, _SLOW_S, _THREADS = 32, 200e-6, 32
_NUMBERS_AFTER_NAME = re.compile(r"\.[a-zA-Z]\w{1,3}[\s,;][-\d\s.,;]+$")

Found = tuple[str, list[int] | str]
"""The absolute path, and its stamp or what is wrong."""


@garbage.paused()
def locate(names: Sequence[str], base: str) -> list[Found]:
    bases = [os.path.join(each, "") for each in dict.fromkeys((base, os.getcwd()))]

    def find(some: Sequence[str]) -> list[Found]:
        return [_find(bases, name) for name in some]

    found: list[Found] = []
    began, slow = time.perf_counter(), 0
    while len(found) < len(names) and slow < 2:  # One slow chunk may be chance. Two mean slow storage.
        found += find(names[len(found) : len(found) + _AT_ONCE])
        last, began = began, time.perf_counter()
        slow = slow + 1 if began - last > _SLOW_S * _AT_ONCE else 0
    if len(found) < len(names):
        with ThreadPoolExecutor(_THREADS) as threads:
            chunks = (names[at : at + _AT_ONCE] for at in range(len(found), len(names), _AT_ONCE))
            found += itertools.chain.from_iterable(threads.map(find, chunks))
    return found


def _find(bases: list[str], name: str) -> Found:
    path = _joined(bases[0], name)
    try:
        return _stamped(path)
    except (FileNotFoundError, NotADirectoryError):
        for other in _spellings(bases, name):
            if other != path and os.path.exists(other):
                return _stamped(other)
        spare = ". A row has at most a label, a start and an end" if _NUMBERS_AFTER_NAME.search(name) else ""
        return path, f"does not exist{spare}"
    except (OSError, ValueError) as error:
        return path, f"cannot be read ({getattr(error, 'strerror', error)})"


def _stamped(path: str) -> Found:
    found = os.stat(path)
    return path, indexes.stamp(found) if stat.S_ISREG(found.st_mode) else "is not a file"


def _joined(base: str, name: str) -> str:
    path = name if name.startswith(os.sep) else base + name
    if "/../" in path:  # After a symlink, `..` is the parent of its target.
        return os.path.realpath(path)
    return os.path.normpath(path) if "/./" in path or "//" in path else path


def _spellings(bases: list[str], name: str) -> Iterator[str]:
    """macOS spells accents another way, Windows uses backslashes, and a name on disk need not be UTF-8."""
    plain = os.path.expanduser(name.replace("\\", os.sep))
    spellings = [name, plain]
    for encoding in ("cp1252", "latin_1"):
        with contextlib.suppress(UnicodeError):
            spellings.append(os.fsdecode(plain.encode(encoding)))  # The bytes that stand in the list.
    spellings += [unicodedata.normalize(form, each) for each in spellings[1:] for form in ("NFC", "NFD")]
    return (_joined(base, spelling) for spelling in dict.fromkeys(spellings) for base in bases)
