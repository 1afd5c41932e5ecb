"""What the command tells the script's process, and every rank that this starts, through the environment."""

import json
import os
from typing import NamedTuple

VARIABLE = "LIGHTNING_DATAPERF_RUN"


class Settings(NamedTuple):
    tune: bool
    dirpath: str | None
    folder: str
    """Where the command was given."""
    pid: int
    """Of the script's own process."""
    prefix: str
    """The Python environment. A program that the script starts may use another."""


def current() -> Settings | None:
    try:
        return Settings(*json.loads(os.environ[VARIABLE]))
    except (KeyError, TypeError, ValueError):
        return None
