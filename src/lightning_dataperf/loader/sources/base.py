"""What every source of batches has in common."""

from typing import Any, Protocol

from lightning_dataperf.loader.placement import Placement
from lightning_dataperf.loader.sources.indices import IndexStream


class StepDown(Exception):
    """This loader cannot stay elastic, and the stock one must go on with the pass.

    With no `placement`, our own code has failed, and that is this exception's cause.
    """

    def __init__(self, placement: Placement | None = None) -> None:
        self.placement = placement


class BatchSource(Protocol):
    """One pass over a loader. Its state is the indices that are left, so another source can take the pass over."""

    def start(self, state: IndexStream) -> None: ...

    def next(self) -> Any:
        """Raises what the user's code raises, and `StopIteration` at the end."""

    def peek(self) -> Any:
        """The next batch if it has arrived, else `None`. `next` returns this same object unless it has gone stale."""

    def state(self) -> IndexStream: ...

    def close(self) -> None: ...
