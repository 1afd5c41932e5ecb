"""The position in the training stream, which all ranks share."""

from dataclasses import dataclass


@dataclass
class Position:
    """The seed and the next place. It advances as a batch reaches the loop, and not as one is prefetched."""

    seed: int = 0
    next: int = 0
    previous: int = 0
    """Where the latest step began."""
    restored: bool = False

    def restart(self, seed: int, place: int) -> None:
        self.seed, self.next, self.previous, self.restored = seed, place, place, place > 0

    def advance(self, start: int, end: int) -> None:
        self.previous, self.next = start, end
