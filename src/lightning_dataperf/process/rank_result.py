"""Sending a result from a spawned rank to its launcher."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_dataperf.util.log import warn_fallback

_MAX_INLINE_BYTES = 4096
_LOST = "a spawned rank's results stay out of the launching process"


class RankResult:
    """Calls `deliver(value)` in the process that unpickles it, since Lightning runs no hook in the launcher.

    Lightning reads its pipe only once the rank has ended, so a large value goes by a file.
    """

    def __init__(self, deliver: Callable[[Any], None], value: Any) -> None:
        self._reduced: tuple[Any, ...] = (type(None), ())
        try:
            content = pickle.dumps((deliver, value))
            if len(content) <= _MAX_INLINE_BYTES:
                self._reduced = (_deliver, (content,))
                return
            with tempfile.NamedTemporaryFile(prefix="dataperf-", delete=False) as file:
                file.write(content)
            self._reduced = (_deliver_file, (file.name, hashlib.sha256(content).digest()))
        except Exception as error:
            warn_fallback(_LOST, error)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _deliver(content: bytes) -> None:
    deliver, value = pickle.loads(content)
    deliver(value)


def _deliver_file(path: str, digest: bytes) -> None:
    """The digest comes through the pipe, so nothing is unpickled but what the rank itself wrote."""
    try:
        content = Path(path).read_bytes()
        os.unlink(path)
        if hashlib.sha256(content).digest() != digest:
            raise ValueError(f"{path} has changed")
    except (OSError, ValueError) as error:
        warn_fallback(_LOST, error)
    else:
        _deliver(content)
