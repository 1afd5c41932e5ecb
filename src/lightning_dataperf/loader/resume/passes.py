"""One pass over a resumable loader: its record, and the iterators that keep it and that get back to its place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

from torch.utils.data import DataLoader, IterableDataset

from lightning_dataperf.compat import torch as torch_api
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.attach import LoaderIterator
from lightning_dataperf.loader.resume import doubts, random_state
from lightning_dataperf.loader.resume.parts import LoaderParts
from lightning_dataperf.loader.resume.random_state import DrawLog, Snapshot
from lightning_dataperf.loader.safety import leaves
from lightning_dataperf.loader.seeds import PassSeeds
from lightning_dataperf.loader.sources.forecast import can_ask_early
from lightning_dataperf.loader.sources.indices import index_sampler
from lightning_dataperf.process import host
from lightning_dataperf.util import generators
from lightning_dataperf.util.progress import progress_bar


class Owner(Protocol):
    """The `Resumable` that started the pass."""

    name: str
    loader: Any
    parts: LoaderParts

    def warn_inexact(self, reason: str | None) -> None: ...

    def find_doubts(self, saved: Mapping[str, Any], indices: Any) -> None: ...

    def log_seeds(self) -> list[list[PassSeeds]]: ...


@dataclasses.dataclass
class PassRecord:
    """How one pass began, and how far it has got."""

    random: Snapshot
    attributes: Callable[[], Mapping[str, str]]
    counters: dict[str, Any]
    draws: DrawLog
    seeds: list[list[PassSeeds]]
    """For each tuned DataLoader, its `LoaderSeeds.passes`."""
    count: int = 0
    ended: bool = False
    indices: Any = None
    """Of the latest batch, if we see them."""
    indices_digest: int | None = None
    """In their place, until a resumed pass has got back to that batch."""
    first_batch: int | None = None
    """Its digest, if a resume must load it again."""


class RecordedPass(Iterator[Any]):
    """A pass that keeps its `PassRecord` up to date. What it logs the draws of is exactly what a resume runs again."""

    def __init__(
        self, owner: Owner, current: PassRecord, batches: Iterator[Any], saved: Mapping[str, Any] | None
    ) -> None:
        """`saved` is the state that was loaded just before this pass, if any."""
        self._owner, self._current, self._batches, self._saved = owner, current, batches, saved
        self._skip: Callable[[], object] | None = None
        self._logs_batches = True
        if hasattr(batches, "peek"):
            self.peek = batches.peek
        loader = owner.loader
        if wrappers.is_bare(loader) and not owner.parts.own_state and _can_skip(loader, batches):
            tap = _IndexTap(current, logs_all=not can_ask_early(index_sampler(loader)))
            if isinstance(batches, LoaderIterator):
                batches.indices.tap, self._skip = tap.read, partial(next, batches.indices)
            else:
                self._skip = partial(next, torch_api.tap_indices(batches, tap.read))
            self._logs_batches = False

    def __next__(self) -> Any:
        current, batches = self._current, self._batches
        try:
            batch = current.draws.around(current.count, batches.__next__) if self._logs_batches else next(batches)
        except StopIteration:
            current.ended = True
            raise
        except Exception:
            current.count += 1  # The loader has moved on, and so may a loop that catches the error.
            raise
        if not current.count and self._skip is None and not self._owner.parts.own_state:
            current.first_batch = digest(batch)
        current.count += 1
        if self._saved is not None:
            saved, self._saved = self._saved, None
            self._owner.find_doubts(saved, current.indices)
        return batch


class ResumedPass(RecordedPass):
    """A pass that has begun again. It gets back to its place when its first batch is asked for."""

    def __init__(
        self,
        owner: Owner,
        current: PassRecord,
        batches: Iterator[Any],
        saved: Mapping[str, Any],
        after_iter: Snapshot,
    ) -> None:
        super().__init__(owner, current, batches, saved)
        self._after_iter: Snapshot | None = after_iter

    def __next__(self) -> Any:
        states, self._after_iter, current = self._after_iter, None, self._current
        if states is None:
            return super().__next__()
        named = {name: generator for name, (generator, _) in states.items()}
        current.seeds = self._owner.log_seeds()
        if not self._owner.parts.own_state:
            with random_state.borrowed(named, states):
                self._replay()
                current.draws.replayed()
        elif current.count and current.draws.last_draw == 0 and not _moved(current.random, states):
            # It draws only as it starts, at its first batch, and the run that never stopped does not start it again.
            with random_state.borrowed(named, states | current.draws.entries.get(0, {})):
                batch = next(self._batches)
            current.count += 1
            return batch
        return super().__next__()

    def _replay(self) -> None:
        owner, current, first_batch = self._owner, self._current, None
        shown = self._skip is None and current.count > 0 and not host.rank_and_world_size()[0]
        with progress_bar(f"Reading {owner.name} up to the checkpoint", "batch", current.count, shown) as bar:
            for position in range(current.count):
                random_state.restore(current.draws.entries.get(position, {}))
                try:
                    batch = next(self._batches) if self._skip is None else self._skip()
                except StopIteration:
                    owner.warn_inexact(
                        f"its pass ended after {position} batches, and the checkpoint was at {current.count}"
                    )
                    return
                if not position and self._skip is None:
                    first_batch = digest(batch)
                bar.update()
        if current.indices is not None and current.indices_digest not in (None, digest(current.indices)):
            owner.warn_inexact(f"{doubts.ORDER}, because its sampler does not repeat its epoch. Seed that sampler")
        elif first_batch is not None and current.first_batch not in (None, first_batch):
            owner.find_doubts(self._saved or {}, None)
            owner.warn_inexact(
                "its epoch's first batch came out differently, so it has random numbers or state that we cannot see"
            )
        elif not current.draws.complete and any(
            isinstance(each.dataset, IterableDataset) for each in owner.parts.inner
        ):
            owner.warn_inexact(
                f"{doubts.ORDER}, if it shuffles with a generator that the step draws from too. "
                "Give it a generator of its own, or a worker"
            )


class _IndexTap:
    """Between an iterator and its sampler, so that the dataset's draws are not logged."""

    def __init__(self, current: PassRecord, logs_all: bool) -> None:
        self._current, self._logs_all = current, logs_all

    def read(self, draw: Callable[[], Any]) -> Any:
        current = self._current
        indices = current.draws.around(current.count, draw) if self._logs_all or not current.count else draw()
        current.indices = indices.copy() if type(indices) is list else indices  # A sampler may reuse its list.
        return indices


def _can_skip(loader: Any, batches: Iterator[Any]) -> bool:
    """Whether a batch can be passed over by its indices."""
    if isinstance(batches, LoaderIterator):
        return batches.can_skip
    return not (loader.num_workers or isinstance(loader.dataset, IterableDataset)) and all(
        getattr(type(loader), name) is getattr(DataLoader, name) for name in torch_api.ITERATION_METHODS
    )


def _moved(before: Snapshot, after: Snapshot) -> bool:
    return any(not generators.same(state, after[name][1]) for name, (_, state) in before.items())


def digest(value: Any) -> int | None:
    with contextlib.suppress(Exception):  # It only confirms a resume, and is no reason to end a run.
        return sum(leaves.digests(value).values())
    return None
