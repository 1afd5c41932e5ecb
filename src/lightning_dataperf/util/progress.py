"""The progress bar of work that is done before training."""

from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Its thread would outlive the run.


def progress_bar(title: str, unit: str, total: int, shown: bool, quiet_s: float = 0.0) -> Any:
    """Work that is over within `quiet_s` shows nothing."""
    return _Bar(desc=title, unit=unit, total=total, disable=not shown, delay=quiet_s)
