"""Passing the command's options to the script's process, and to every rank that it starts, through the environment."""

import json
import os
from typing import NamedTuple

VARIABLE = "LIGHTNING_DATAPERF_RUN"


class RunSettings(NamedTuple):
    """The options of `dataperf run`, and where it was started."""

    tune: bool
    dirpath: str | None
    folder: str
    """Where the command was given."""
    pid: int
    """The script's own process, as against the ranks and workers that it starts."""
    prefix: str
    """The Python environment. A program that the script starts may use another."""
    cache_dir: str | None = None
    """`None` without `--cache`."""
    fast: bool = False
    cache_bytes: int | None = None


def current() -> RunSettings | None:
    try:
        return RunSettings(*json.loads(os.environ[VARIABLE]))
    except (KeyError, TypeError, ValueError):
        return None
