"""What a datamodule has left out under `on_error="skip"`."""

import logging
from collections.abc import Mapping

from lightning_dataperf.util.log import say


def note(known: dict[str, str], faults: Mapping[str, str], rank: int, wording: str = "{name} {fault}") -> None:
    """Each is told once, however many epochs meet it."""
    for name, fault in faults.items():
        if name not in known:
            known[name] = fault
            say(f"skipped: {wording.format(name=name, fault=fault)}.", rank, logging.WARNING)
