"""How many cuts a batch may hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class BatchLimit:
    """A batch costs its number of cuts times the cost of its longest, and may cost up to `max_duration`."""

    max_duration: float
    quadratic_duration: float | None = None
    max_cuts: int | None = None

    @property
    def seconds_only(self) -> bool:
        return self.quadratic_duration is None and self.max_cuts is None

    def cost(self, duration: Any) -> Any:
        """In seconds, of one duration or an array of them."""
        return duration if self.quadratic_duration is None else duration + duration * duration / self.quadratic_duration

    def space(self, duration: Any) -> Any:
        """How much of `max_duration` a cut takes up. Under `max_cuts`, a short cut takes more than it costs."""
        cost = self.cost(duration)
        return cost if self.max_cuts is None else np.maximum(cost, self.max_duration / self.max_cuts)

    def exceeded_by(self, duration: Any) -> Any:
        """Whether a cut is too long even for a batch of its own."""
        return self.cost(duration) > self.max_duration

    def size(self, longest_s: float) -> int:
        """The most cuts in a batch whose longest lasts `longest_s`."""
        cost = self.cost(longest_s)
        size = int(self.max_duration / cost) + 1
        while size * cost > self.max_duration:
            size -= 1
        return min(size, self.max_cuts or size)

    def digests(self) -> dict[str, str]:
        """For a checkpoint: the arguments that are set."""
        return {f"`{name}`": repr(value) for name, value in vars(self).items() if value is not None}
