"""What resuming at the exact batch needs: the position that all ranks share, and a plan that can seek to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class TrainingPosition:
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


class TrainingPlan:
    """The order of a training set's samples, as a checkpoint saves and restores it."""

    def digests(self) -> dict[str, str]:
        """A digest of each thing that the order depends on, keyed by its name in messages."""
        raise NotImplementedError

    def reseed(self, seed: int) -> None:
        """Drop whatever was planned with another seed."""

    def seek_hints(self, place: int) -> dict[str, Any]:
        """More state for the checkpoint, from which `seek` finds this place quickly."""
        return {}

    def seek(self, state: Mapping[str, Any], changed: bool) -> int:
        """The place to resume from. `changed` says that the data or the settings differ from the checkpoint's."""
        return 0 if changed else int(state["place"])


class StatefulLoader:
    """Exposes its datamodule's state, so that a training loader resumes even if it is given to Lightning alone."""

    datamodule: Any

    def state_dict(self) -> dict[str, Any]:
        return dict(self.datamodule.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.datamodule.load_state_dict(state_dict)
