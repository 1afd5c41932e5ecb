"""How far the ranks have come in their one endless training stream."""

from dataclasses import dataclass


@dataclass
class Position:
    """It moves as a batch is handed to the loop, never as one is loaded ahead."""

    seed: int = 0
    next: int = 0
    previous: int = 0
    """Where the latest step began."""
    restored: bool = False

    def restart(self, seed: int, place: int) -> None:
        self.seed, self.next, self.previous, self.restored = seed, place, place, place > 0

    def advance(self, start: int, end: int) -> None:
        self.previous, self.next = start, end
