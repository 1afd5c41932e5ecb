"""The indices of one pass, drawn from the user's sampler exactly when the user's loader would draw them."""

import contextlib
import math
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from lightning_dataperf.compat import lightning
from lightning_dataperf.loader.forecast import SamplerForecast
from lightning_dataperf.loader.planned import PlannedSampler
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child

UNKNOWN = object()
_MISSES_BEFORE_GIVING_UP = 3
_USEFUL_RUN = 8
_SAMPLED_BATCHES = 4
_FIXED_AFTER_FIRST = (
    *(list, tuple, range),
    *(data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler, data.DistributedSampler),
)


def index_sampler(loader: data.DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def can_ask_early(sampler: Any) -> bool:
    """Whether, once it has yielded one item, nothing depends on when this sampler is asked for the rest."""
    sampler = lightning.inner_batch_sampler(sampler)
    if type(sampler) is data.BatchSampler:
        return can_ask_early(sampler.sampler)
    if type(sampler) is data.RandomSampler:
        return sampler.generator is None  # It goes on drawing from one that it is given.
    if isinstance(sampler, PlannedSampler):
        return True
    return type(sampler) in _FIXED_AFTER_FIRST or (
        isinstance(sampler, data.DistributedSampler) and lightning.defines(type(sampler))
    )


class Pace(NamedTuple):
    """The settings that decide when a stock loader asks its sampler and draws its base seed."""

    lead: int
    """How many batches it asks for ahead. Zero with no workers."""
    persistent: bool

    @classmethod
    def of(cls, loader: data.DataLoader[Any]) -> "Pace":
        return cls(loader.num_workers * (loader.prefetch_factor or 0), bool(loader.persistent_workers))


@labels.stage("sampler")
class IndexStream:
    """Made in `iter()`, where it takes from the random state what a stock iterator takes."""

    def __init__(self, loader: data.DataLoader[Any], pace: Pace, first_pass: bool) -> None:
        sampler = index_sampler(loader)
        self._iterator: Iterator[Any] = iter(sampler)
        self.base_seed: int | None = None
        self.base_state = (loader.generator or torch.default_generator).get_state() if loader.num_workers else None
        """From which a stock iterator would draw the same base seed."""
        if first_pass or not pace.persistent:
            self.base_seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            if pace.lead:
                self._iterator = iter(sampler)  # With workers it starts the sampler twice.
        self._lead = pace.lead
        self._early = can_ask_early(sampler)
        self._may_fork = child.may_fork(loader.multiprocessing_context)
        self.length = math.inf
        """Asked only of samplers that we know: another's `__len__` may be slow, or draw random numbers."""
        if self._early:
            with contextlib.suppress(TypeError):
                self.length = len(sampler)
        self._drawn: deque[Any] = deque()
        self._latest: deque[Any] = deque(maxlen=_SAMPLED_BATCHES)
        self._ended = False
        self._errors: list[Exception] = []
        self._forecast: SamplerForecast | None = None
        self._forecasts: deque[Any] = deque()
        self._forecast_lag = 0
        self._hits, self._misses = 0, 0
        self.latest: Any = None
        self.position = -1
        """Of the batch that `advance` returned last, whose indices are `latest`."""
        self.corrections = 0
        """Goes up when what `peek` said turns out wrong."""
        self._draw(self._lead)

    @property
    def unpredictable(self) -> str | None:
        """Why `peek` sees no further than the user's own loader asks ahead."""
        if self._misses >= _MISSES_BEFORE_GIVING_UP:
            return "its sampler's next indices depend on the steps in between"
        if not (self._early or self._may_fork):
            return (
                "only a fork could foresee its sampler's next indices, and the start method is another. "
                "Pass `num_workers`, which makes the sampler run ahead"
            )
        return None

    @property
    def forecasting(self) -> bool:
        return self._forecast is not None and not self._forecast.finished

    def advance(self) -> Any:
        """The next batch's indices. Raises what the sampler raises, `StopIteration` included."""
        self._draw(self._lead + 1)
        if not self._drawn:
            self.close()
            if self._errors:
                raise self._errors.pop()
            raise StopIteration
        self.position += 1
        self.latest = self._drawn.popleft()
        self._latest.appendleft(self.latest)
        return self.latest

    def skip(self) -> Any:
        """As `advance`, for a batch that is never loaded, not even by the check."""
        self.advance()
        return self._latest.popleft()

    def peek(self, position: int) -> Any:
        """The indices of a later batch, or `UNKNOWN`."""
        ahead = position - self.position - 1
        if self._early:
            self._draw(ahead + 1)
        if ahead < len(self._drawn):
            return self._drawn[ahead]
        if self._ended or self.unpredictable:
            return UNKNOWN
        ahead -= len(self._drawn)
        if self._forecast is None:
            self._forecast, self._forecast_lag, self._hits = SamplerForecast(self._iterator), 0, 0
        if ahead >= len(self._forecasts):
            news = self._forecast.forecasts()
            self._forecasts.extend(news[self._forecast_lag :])
            self._forecast_lag = max(self._forecast_lag - len(news), 0)
        return self._forecasts[ahead] if ahead < len(self._forecasts) else UNKNOWN

    def sample(self, horizon: float = math.inf) -> list[Any]:
        """The indices of a few batches for the check, the current one first. None lies past `horizon`."""
        ahead = max(int(min(horizon - self.position - 1, _SAMPLED_BATCHES)), 0)
        if self._early and self.position >= 0:
            self._draw(ahead)
        latest = list(self._latest)
        return [*latest[:1], *list(self._drawn)[:ahead], *latest[1:]][:_SAMPLED_BATCHES]

    def rest(self) -> Iterator[Any]:
        """All that is left, drawn only as it is asked for."""
        self.close()
        self._lead = 0
        while True:
            try:
                yield self.advance()
            except StopIteration:
                return

    def close(self) -> None:
        if self._forecast is not None:
            self._forecast.close()
            self._forecast = None
            self._forecasts.clear()
            self.corrections += 1

    def _draw(self, count: int) -> None:
        while len(self._drawn) < count and not self._ended:
            try:
                indices = next(self._iterator)
            except Exception as error:
                self._ended = True
                if not isinstance(error, StopIteration):
                    self._errors.append(error)  # For its turn.
                return
            self._drawn.append(indices.copy() if type(indices) is list else indices)  # A sampler may reuse its list.
            if self._forecasts:
                self._confirm(self._forecasts.popleft(), indices)
            else:
                self._forecast_lag += 1

    def _confirm(self, forecast: Any, actual: Any) -> None:
        if _same(forecast, actual):
            self._hits += 1
        else:
            self._misses = self._misses + 1 if self._hits < _USEFUL_RUN else 0
            self.close()


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, (np.ndarray, torch.Tensor)):
        return bool(one.dtype == other.dtype and one.tolist() == other.tolist())
    try:
        return (one == other) is True or pickle.dumps(one) == pickle.dumps(other)
    except Exception:  # Objects of the user's that neither compare nor pickle.
        return False
