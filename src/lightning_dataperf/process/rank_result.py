"""Sending a result from a spawned rank to its launcher."""

import hashlib
import os
import pickle
import tempfile
from typing import Any

from lightning_dataperf.util.log import warn_fallback

_MOST_INLINE_BYTES = 4096
_LOST = "a spawned rank's results stay out of the launching process"


class RankResult:
    """Unpickles as `value`. Lightning reads its pipe only once the rank has ended, so a large one goes by a file."""

    def __init__(self, value: Any) -> None:
        self._reduced: tuple[Any, ...] = (type(None), ())
        try:
            content = pickle.dumps(value)
            if len(content) <= _MOST_INLINE_BYTES:
                self._reduced = (pickle.loads, (content,))
                return
            with tempfile.NamedTemporaryFile(prefix="dataperf-", delete=False) as file:
                file.write(content)
            self._reduced = (_collect, (file.name, hashlib.sha256(content).digest()))
        except Exception as error:
            warn_fallback(_LOST, error)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _collect(path: str, digest: bytes) -> Any:
    """The digest comes through the pipe, so nothing is unpickled but what the rank itself wrote."""
    try:
        with open(path, "rb") as file:
            content = file.read()
        os.unlink(path)
        if hashlib.sha256(content).digest() != digest:
            raise ValueError(f"{path} has changed")
    except (OSError, ValueError) as error:
        warn_fallback(_LOST, error)
        return None
    return pickle.loads(content)
