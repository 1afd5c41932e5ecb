"""The progress bar of work that is done before training."""

from typing import Any

from tqdm.auto import tqdm


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar with no monitor thread, which would outlive the run."""

    monitor_interval = 0


def progress_bar(title: str, unit: str, total: int, shown: bool, delay_s: float = 0.0) -> Any:
    """Work that is over within `delay_s` shows nothing."""
    return _ProgressBar(desc=title, unit=unit, total=total, disable=not shown, delay=delay_s)
