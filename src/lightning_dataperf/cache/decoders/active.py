"""The cache that the adapters use now. With several open, it is the newest."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from lightning_dataperf.cache.decoders.client import Client


class HasClient(Protocol):
    """An open cache."""

    @property
    def client(self) -> "Client": ...


stack: list[HasClient] = []


def client() -> "Client | None":
    try:
        return stack[-1].client
    except IndexError:
        return None
