"""Finding the files that rows name. This is most of a warm start, so each file gets only one `stat`."""

import contextlib
import itertools
import os
import re
import stat
import unicodedata
from collections.abc import Iterator

from lightning_dataperf.datamodule import indexes
from lightning_dataperf.util import garbage
from lightning_dataperf.video.input.probe import chunks, map_over_files, reason

_NAMES_AT_ONCE = 32
_NO_EXTENSION = '. If the list has no file extensions, pass a `path_pattern` such as "{path}.mp4"'
_SPARE_CELLS = ". A row has at most a label, a start and an end, and the last two are times. Fix it, or pass `columns`"
_CELLS_AFTER_NAME = re.compile(r"\.[a-zA-Z]\w{1,3}[\s,;][^/]+$")

Found = tuple[str, list[int] | str]
"""The absolute path, and its stamp or what is wrong."""


@garbage.paused()
def locate(names: list[str], base: str) -> list[Found]:
    bases = [os.path.join(each, "") for each in dict.fromkeys((base, os.getcwd()))]
    found = map_over_files(lambda some: [_find(bases, name) for name in some], chunks(names, _NAMES_AT_ONCE))
    return list(itertools.chain(*found))


def _find(bases: list[str], name: str) -> Found:
    path = _joined(bases[0], name)
    try:
        return _stamped(path)
    except (FileNotFoundError, NotADirectoryError):
        for other in _spellings(bases, name):
            if other != path and os.path.exists(other):
                return _stamped(other)
        spare = _SPARE_CELLS if _CELLS_AFTER_NAME.search(name) else ""
        return path, f"does not exist{spare if os.path.splitext(name)[1] else _NO_EXTENSION}"
    except (OSError, ValueError) as error:
        return path, reason(error)


def _stamped(path: str) -> Found:
    found = os.stat(path)
    if stat.S_ISREG(found.st_mode):
        return path, indexes.stamp(found)
    return path, "is not a file" + ". List videos, not folders of frames" * stat.S_ISDIR(found.st_mode)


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
            spellings.append(os.fsdecode(plain.encode(encoding)))  # The bytes as they are in the list.
    spellings += [unicodedata.normalize(form, each) for each in spellings[1:] for form in ("NFC", "NFD")]
    return (_joined(base, spelling) for spelling in dict.fromkeys(spellings) for base in bases)
