"""What every executor has in common. Slots, liveness and capacity stay inside it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lightning_dataperf.loader.executors.messages import Effects
from lightning_dataperf.loader.seeds import BatchSeed
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.measure.load_cost import LoadCost


class WorkerError(RuntimeError):
    """A failure that the user's own loader would have had too."""


class NoWorkers(Exception):
    """No worker of ours can load this dataset. The argument says why."""


class WorkersHang(NoWorkers):
    """They wait for a thread that a fork has left behind, as the stock loader's would."""


@dataclasses.dataclass
class Result:
    """A loaded batch, or what the user's code raised for it."""

    open: Callable[[], Any]
    error: Exception | None = None
    cost: LoadCost = dataclasses.field(default_factory=LoadCost)
    drew_from: Sequence[str] = ()
    """The names of generators."""
    effects: Effects = dataclasses.field(default_factory=Effects)
    into_new_memory: bool = False
    discard: Callable[[], None] = lambda: None

    @functools.cached_property
    def batch(self) -> Any:
        return self.open()

    def take_error(self) -> Exception:
        """Its traceback will hold this result. In a reference cycle, the iterator and its workers would live on."""
        error, self.error = self.error, None
        assert error is not None
        return error


@dataclasses.dataclass(eq=False)
class Task:
    """One batch, from the request for it until it is delivered or cancelled."""

    indices: Any
    seed: BatchSeed
    result: Result | None = None
    cancelled: bool = False
    deaths: int = 0
    """Of workers, while they loaded it."""

    def cancel(self) -> None:
        self.cancelled = True
        if self.result is not None:
            self.result.discard()


@dataclasses.dataclass
class WorkerFacts:
    """What executors have learned of one loader's workers, for the tuner's limits."""

    pids: list[int] = dataclasses.field(default_factory=list)
    remote: int = 0
    """The remote workers that are loading now."""
    batch_bytes: int = 0
    start_s: float = 0.03
    """Roughly what starting one costs the run."""
    ceiling: tuple[int, str] | None = None
    """The most that can run, and why no more."""


class Executor(Protocol):
    """Loads the batches that it is given, in any order."""

    @property
    def ready_workers(self) -> int: ...

    def submit(self, task: Task) -> None: ...

    def poll(self, timeout_s: float) -> None:
        """Do what is due, and set the `result` of each finished task. Wait this long at most for one."""

    def resize(self, setting: Setting) -> None: ...

    def worker_states(self) -> dict[str, str]:
        """The state of each generator that `worker_init_fn` seeded or made in worker 0. It waits for that worker."""

    def close(self) -> None: ...
