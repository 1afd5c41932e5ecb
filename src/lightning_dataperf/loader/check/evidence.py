"""What checking has shown about one loader's dataset."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from lightning_dataperf.introspect.scan import DatasetScan
from lightning_dataperf.process.child import HANG_REASON

RECHECK_EVERY = 100
_RECHECK_SHARE = 0.0125  # Of loading's time. Comparing can cost more than loading does.


@dataclass
class Evidence:
    """It outlives the loader, so that one which is built anew for each epoch is checked once."""

    code: set[Any] | None = None
    """The loading code that has been checked."""
    obstacle: str | None = None
    """Why our workers may not load it."""
    repeats: bool = False
    """The obstacle is state that each worker would have its own copy of, such as a hidden generator."""
    late: bool = False
    """It was found after workers had delivered batches."""
    hangs: bool = False
    """The obstacle is that any worker hangs, the user's own included."""
    worker_only: bool = False
    """It loads in the user's workers, and raises in the main process."""
    one_thread: bool = False
    """The main process must load with one thread, to round as a worker does."""
    unprovable: frozenset[str] = field(default_factory=frozenset)
    """The leaves that differ between any two processes, so that comparing them shows nothing."""
    draws: bool = False
    """Loading was seen to draw random numbers."""
    attempts: int = 0
    """Checks that ended with no verdict."""
    until_recheck: int = RECHECK_EVERY

    def covers(self, scan: DatasetScan) -> bool:
        return scan.only_indexes or (self.code is not None and scan.code <= self.code)

    def applies_to(self, scan: DatasetScan) -> bool:
        """For a loader that was built anew."""
        return scan.code == self.code if self.obstacle else self.code is not None and self.covers(scan)

    def recheck_due(self) -> bool:
        """Ask once for each batch that goes to a worker."""
        self.until_recheck -= 1
        if self.until_recheck > 0:
            return False
        self.until_recheck = RECHECK_EVERY
        return True

    def rechecked(self, check_s: float, load_s: float) -> None:
        self.until_recheck += max(int(check_s / max(load_s, 1e-6) / _RECHECK_SHARE) - RECHECK_EVERY, 0)

    def found_hidden_state(self, leaves: Set[str], late: bool = False) -> None:
        self.repeats, self.late, leaf = True, late, min(leaves)
        self.obstacle = (
            f"`{leaf}` differs when the same samples are loaded again with the same seed, "
            "so the dataset has a random generator or other state that we cannot see"
        )

    def found_lazy_generator(self, label: str, late: bool = False) -> None:
        self.repeats, self.late = True, late
        self.obstacle = f"`{label}` is a random generator that a library made on first use, and workers would repeat it"

    def found_change(self, label: str) -> None:
        self.obstacle = f"loading changes `{label}`, so its samples may depend on the worker count"

    def found_hang(self, in_worker: bool) -> None:
        self.obstacle, self.hangs = HANG_REASON, in_worker
