"""The indices of one pass, drawn from the user's sampler exactly when the stock loader would draw them."""

import contextlib
import math
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from lightning_dataperf.loader.planned import PlannedSampler
from lightning_dataperf.loader.sources import forecast
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child

UNKNOWN = object()
_MISSES_BEFORE_GIVING_UP = 3
_USEFUL_RUN = 8


def index_sampler(loader: data.DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class Pace(NamedTuple):
    """The settings that decide when a stock loader asks its sampler and draws its base seed."""

    prefetched_batches: int
    """Zero with no workers."""
    persistent: bool

    @classmethod
    def of(cls, loader: data.DataLoader[Any]) -> "Pace":
        return cls(loader.num_workers * (loader.prefetch_factor or 0), bool(loader.persistent_workers))


@labels.stage("sampler")
class IndexStream(Iterator[Any]):
    """Made in `iter()`, where it takes from the random state what a stock iterator takes."""

    def __init__(self, loader: data.DataLoader[Any], pace: Pace, first_pass: bool) -> None:
        self._sampler, self.pace = index_sampler(loader), pace
        self._iterator: Iterator[Any] = iter(self._sampler)
        self.base_seed: int | None = None
        self.base_state = (loader.generator or torch.default_generator).get_state() if loader.num_workers else None
        """From which a stock iterator would draw the same base seed."""
        if first_pass or not pace.persistent:
            self.base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if pace.prefetched_batches:
                self._iterator = iter(self._sampler)  # With workers it starts the sampler twice.
        self.length = math.inf
        """Asked only of samplers that we know: another's `__len__` may be slow, or draw random numbers."""
        if forecast.can_be_repeated(self._sampler) or isinstance(self._sampler, PlannedSampler):
            with contextlib.suppress(TypeError):
                self.length = len(self._sampler)
        self.batch_index = -1
        """Of the batch that was returned last."""
        self.tap: Callable[[Callable[[], Any]], Any] | None = None
        """Is called for each batch's indices, with the function that gives them."""
        self.no_forecast: str | None = None
        """Why `peek` sees no further than the stock loader has asked."""
        self._may_fork = child.may_fork(loader.multiprocessing_context)
        self._drawn: deque[Any] = deque()
        self._asked, self._first_state, self._ran_out = 0, None, False
        self._forecast: forecast.Forecast | None = None
        self._guesses: deque[Any] = deque()
        self._unguessed = self._hits = self._misses = 0
        for _ in range(pace.prefetched_batches):
            self._draw()

    def __next__(self) -> Any:
        """Raises what the sampler raises."""
        return self.tap(self._advance) if self.tap else self._advance()

    @property
    def drawn(self) -> list[Any]:
        """The batches that the stock loader would have handed to its workers by now."""
        return list(self._drawn)

    @property
    def is_forecasting(self) -> bool:
        return self._forecast is not None and not self._forecast.finished

    def put_back(self, indices: Any) -> None:
        """The latest batch was not delivered."""
        self._drawn.appendleft(indices)
        self.batch_index -= 1

    def peek(self, batch_index: int) -> Any:
        """The indices of a later batch, or `UNKNOWN`. Past those that are drawn it is a guess, with no effect."""
        ahead = batch_index - self.batch_index - 1
        while isinstance(self._sampler, PlannedSampler) and ahead >= len(self._drawn) and not self._ran_out:
            self._draw()
        if ahead < len(self._drawn):
            return self._drawn[ahead]
        if (
            self._ran_out
            or batch_index >= self.length
            or self.no_forecast
            or (self._forecast or self._start_forecast()) is None
        ):
            return UNKNOWN
        assert self._forecast is not None
        if (ahead := ahead - len(self._drawn)) >= len(self._guesses):
            news = self._forecast.take(self._unguessed + ahead + 1 - len(self._guesses))
            self._guesses.extend(news[self._unguessed :])
            self._unguessed = max(self._unguessed - len(news), 0)
        return self._guesses[ahead] if ahead < len(self._guesses) else UNKNOWN

    def next_batch(self, before: float) -> list[Any]:
        """Its indices, if they can be had without a fork and its index is below `before`. Else the list is empty."""
        known = self.batch_index + 1 < before and forecast.can_be_repeated(self._sampler)
        return [each for each in [self.peek(self.batch_index + 1) if known else UNKNOWN] if each is not UNKNOWN]

    def hand_over(self) -> Iterator[Any]:
        """For a stock loader, which asks ahead by itself."""
        self.close()
        self.pace = self.pace._replace(prefetched_batches=0)
        return self

    def close(self) -> None:
        """Ends the forecast. A later `peek` begins another."""
        if self._forecast is not None:
            self._forecast.close()
            self._forecast = None
            self._guesses.clear()

    def _advance(self) -> Any:
        if not (self._drawn or self.pace.prefetched_batches):
            self._draw()
        if not self._drawn:
            self.close()
            raise StopIteration
        self.batch_index += 1
        indices = self._drawn.popleft()
        if len(self._drawn) < self.pace.prefetched_batches:
            self._draw()
        return indices

    def _draw(self) -> None:
        if not self._asked:
            self._first_state = forecast.random_state(self._sampler)
        indices: Any = next(self._iterator, UNKNOWN)
        self._ran_out = indices is UNKNOWN
        if self._ran_out:
            return
        self._asked += 1
        self._drawn.append(indices.copy() if type(indices) is list else indices)  # A sampler may reuse its list.
        if not self._guesses:
            self._unguessed += 1
        elif same_indices(self._guesses.popleft(), indices):
            self._hits += 1
        else:
            self._misses = self._misses + 1 if self._hits < _USEFUL_RUN else 0
            if self._misses >= _MISSES_BEFORE_GIVING_UP:
                self.no_forecast = "its sampler's next indices depend on the steps in between"
            self.close()

    def _start_forecast(self) -> forecast.Forecast | None:
        self._hits = self._unguessed = 0
        if forecast.can_be_repeated(self._sampler):
            self._forecast = forecast.RepeatedSampler(self._sampler, self._first_state, self._asked)
        elif reason := forecast.obstacle_to_forking(self._sampler, self._iterator, self._may_fork):
            self.no_forecast = reason
        else:
            self._forecast = forecast.ForkedSampler(self._iterator)
        return self._forecast


def same_indices(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, (list, tuple)):
        if set(map(type, one)) == {int} == set(map(type, other)):
            return bool(one == other)
        return len(one) == len(other) and all(map(same_indices, one, other))
    if isinstance(one, (np.ndarray, torch.Tensor)):
        return bool(one.dtype == other.dtype and one.tolist() == other.tolist())
    try:
        return (one == other) is True or pickle.dumps(one) == pickle.dumps(other)
    except Exception:  # Objects of the user's that neither compare nor pickle.
        return False
