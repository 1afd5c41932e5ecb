"""What checking has shown about one loader's dataset."""

from dataclasses import dataclass

from lightning_dataperf.loader.executors.base import NoWorkers, WorkersHang


@dataclass
class Evidence:
    """It outlives the loader, so that one which is built anew for each epoch is checked once."""

    checked: bool = False
    """Samples depend on their index and seed alone."""
    matches_main: bool = False
    """A worker gives what the main process gives."""
    obstacle: str | None = None
    """Why our workers may not load it."""
    repeats: bool = False
    """The obstacle is state that each worker would have its own copy of, such as a hidden generator."""
    late: bool = False
    """It was found after workers had delivered batches."""
    hangs: bool = False
    """The obstacle is that any worker hangs, the user's own included."""
    unprovable: frozenset[str] = frozenset()
    """The leaves that differ between any two processes, so that comparing them shows nothing."""
    unprovable_patterns: frozenset[str] = frozenset()
    """Regular expressions for those leaves in a whole batch."""
    draws: bool = False
    """Loading was seen to draw random numbers."""
    keeps_a_cache: bool = False
    """A process loads a sample far more quickly the second time, and a new process does not."""

    def found_refusal(self, error: NoWorkers) -> None:
        self.obstacle, self.hangs = str(error), isinstance(error, WorkersHang)

    def found_hidden_state(self, leaf: str) -> None:
        self.repeats = True
        self.obstacle = (
            f"`{leaf}` differs when the same samples are loaded again with the same seed, "
            "so the dataset has a random generator or other state that we cannot see"
        )

    def found_lazy_generator(self, label: str) -> None:
        self.repeats = True
        self.obstacle = f"`{label}` is a random generator that is made on first use, and workers would repeat it"

    def found_change(self, label: str) -> None:
        self.obstacle = f"loading changes `{label}`, so its samples may depend on the worker count"
