"""What we know of litdata. Nothing here imports it."""

from typing import Any


def end_restore(loader: Any) -> None:
    """Its loader repeats a loaded state until a pass is read past its last batch, and Lightning stops at that batch."""
    if any(base.__module__ == "litdata.streaming.dataloader" for base in type(loader).__mro__):
        loader.restore = False
