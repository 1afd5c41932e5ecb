"""Passing short texts between ranks with no collective, so that a rank which stops early hangs nobody."""

from typing import Any

import torch.distributed as dist

_CHUNK = 1 << 20
"""In characters. The store drops a connection that sends it over 8 MiB at once."""


class RankStore:
    """Posts and reads texts in the process group's key-value store, which needs no shared file system."""

    def __init__(self, topic: str) -> None:
        self._store: Any = dist.distributed_c10d._get_default_store()
        self._prefix = f"dataperf/{topic}/"

    def post(self, name: str, text: str) -> None:
        """A reader may see the beginning of a text that is longer than `_CHUNK`, until this returns."""
        self._store.set(self._prefix + name, text[:_CHUNK])
        for start in range(_CHUNK, len(text), _CHUNK):
            self.append(name, text[start : start + _CHUNK])

    def append(self, name: str, text: str) -> None:
        self._store.append(self._prefix + name, text)

    def read(self, names: list[str]) -> dict[str, str]:
        """The texts that have been posted so far. A plain `get` would block on the others."""
        keys = [self._prefix + name for name in names]
        if not self._store.check(keys):
            keys = [key for key in keys if self._store.check([key])]
        texts = self._store.multi_get(keys) if keys else []
        return {key.removeprefix(self._prefix): text.decode() for key, text in zip(keys, texts, strict=True)}
