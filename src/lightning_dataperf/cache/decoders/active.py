"""The cache that the adapters use now. With several open, it is the newest."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from lightning_dataperf.cache.decoders.client import Client


class HasClient(Protocol):
    """An open cache."""

    @property
    def client(self) -> "Client": ...


stack: list[HasClient] = []
_off_in: list[int] = []


def client() -> "Client | None":
    try:
        return None if _off_in and threading.get_ident() in _off_in else stack[-1].client
    except IndexError:
        return None


@contextlib.contextmanager
def off_in_this_thread(wanted: bool) -> Iterator[None]:
    """Around a cached call, so that an adapter beneath it does not store the same data too."""
    _off_in.append(thread := threading.get_ident() if wanted else 0)
    try:
        yield
    finally:
        _off_in.remove(thread)
