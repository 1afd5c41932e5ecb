"""A DataLoader under our management: its passes, its engine, and the way back to stock loading."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_dataperf.loader.engine import Engine, HandBack
from lightning_dataperf.loader.fallback import StockLoading
from lightning_dataperf.loader.feed import Feed
from lightning_dataperf.loader.reader import Reader
from lightning_dataperf.loader.safety import eligibility
from lightning_dataperf.loader.safety.guard import needs_a_worker
from lightning_dataperf.loader.stream import Stream
from lightning_dataperf.loader.tuning.model import Observation
from lightning_dataperf.loader.tuning.steering import Steering
from lightning_dataperf.loader.workers.pipeline import WorkerError
from lightning_dataperf.measure import labels


def manage(loader: Any, steering: Steering) -> "Session | None":
    """A session for this loader, or `None` after saying why it is left alone."""
    try:
        obstacle = eligibility.loader_obstacle(loader)
        if obstacle is None:
            reader = Reader(loader.dataset, loader.collate_fn, loader.batch_sampler is not None, loader.num_workers > 0)
            obstacle = eligibility.dataset_obstacle(reader.survey, loader.num_workers > 0)
            if obstacle is None and steering.max_workers == 0 and needs_a_worker(loader, reader):
                obstacle = "`max_workers` is 0, and its dataset or `worker_init_fn` expects to run in a worker"
            if obstacle is None:
                return Session(loader, reader, steering)
        steering.leave_alone(obstacle)
    except Exception as error:
        steering.fail(error)
    return None


class Session:
    def __init__(self, loader: DataLoader[Any], reader: Reader, steering: Steering) -> None:
        self.loader, self.steering = loader, steering
        self.stock = StockLoading(loader) if steering.handed_back else None
        self._reader = reader
        self._engine: Engine | None = None
        self._closer: weakref.finalize[Any, Any] | None = None
        self._first_pass, self._resurvey = True, False

    @property
    def may_draw(self) -> bool:
        return self._reader.survey.may_draw

    def begin_pass(self, place: Callable[[Feed], Stream]) -> "Pass":
        """`place` is called at the first batch. Lightning calls `iter()` before it knows which epoch it resumes."""
        if self.loader.collate_fn is not self._reader.collate_fn:
            self.stop_engine()
            self._reader.collate_fn = self.loader.collate_fn
            self._resurvey = True
        first_pass, self._first_pass = self._first_pass, False
        return Pass(Feed(self.loader, first_pass), self, place)

    def engine(self) -> Engine:
        if self._engine is None or self._engine.inherited:
            if self._resurvey:
                self._reader.resurvey()
            self._resurvey = True  # For the engine after this one: nobody watches the dataset in between.
            self._engine = Engine(self.loader, self._reader, self.steering)
            self._closer = weakref.finalize(self, self._engine.close)
        return self._engine

    def stop_engine(self) -> None:
        closer, self._closer, self._engine = self._closer, None, None
        try:
            if closer is not None:
                closer()
        except Exception as error:
            self.steering.fail(error)

    def hand_back(self, error: Exception) -> StockLoading:
        self.stop_engine()
        if isinstance(error, HandBack):
            self.steering.leave_alone(str(error))
        else:
            self.steering.fail(error)
        self.steering.hand_back(self.loader.num_workers)
        self.stock = self.stock or StockLoading(self.loader)
        return self.stock

    def close(self) -> None:
        self.stop_engine()
        self._first_pass = True
        if self.stock is not None:
            self.stock = StockLoading(self.loader)  # The old one's persistent workers go with it.


class Pass(Iterator[Any]):
    def __init__(self, feed: Feed, session: Session, place: Callable[[Feed], Stream]) -> None:
        self._feed, self._session, self._place = feed, session, place
        self._stream: Stream | None = None
        self._stock: Iterator[Any] | None = None
        self._first_indices: list[Any] = []
        self._returned: tuple[float, float, int] | None = None

    @labels.stage("other")
    def __next__(self) -> Any:
        if self._stock is not None:
            return next(self._stock)
        session, starts = self._session, self._stream is None
        stream = self._stream = self._stream or self._find_place()
        if session.stock is not None:
            self._stock = session.stock.batches([], self._feed.rest(), stream.key(0))
            return next(self._stock)
        indices = self._feed.advance()
        # The sampler's time goes with the step's: it is data time, but no worker can help with it.
        asked, asked_cpu = time.perf_counter(), time.process_time()
        try:
            engine = session.engine()
            loaded = engine.fetch(stream, indices)
            if loaded.error is None:
                seen = Observation(time.perf_counter() - asked, loaded.cost, *self._step_before(asked, asked_cpu))
                engine.observe(seen, starts)
        except BaseException as error:
            if isinstance(error, WorkerError) or not isinstance(error, Exception):
                session.stop_engine()  # Ctrl-C can land anywhere, so trust nothing that was in flight.
                raise
            # Workers that keep state must see the first batches too, as the user's own would have.
            whole = isinstance(error, HandBack) and len(self._first_indices) == self._feed.position
            replay, stock = self._first_indices if whole else [], session.hand_back(error)
        else:
            if self._feed.position < 2 * session.loader.num_workers:
                self._first_indices.append(indices)
            session.steering.batches += 1
            self._returned = (time.perf_counter(), time.process_time(), session.steering.pauses)
            if loaded.error is not None:
                raise loaded.error
            return loaded.batch
        self._stock = stock.batches(replay, itertools.chain([indices], self._feed.rest()), stream.key(0))
        return next(self._stock)

    def peek(self) -> Any:
        """The next batch if it has arrived, else `None`. Draws nothing and advances nothing."""
        if self._stream is None or self._session.stock is not None:
            return None
        try:
            return self._session.engine().peek(self._stream)
        except WorkerError:
            raise
        except Exception as error:
            self._session.hand_back(error)
            return None

    def _find_place(self) -> Stream:
        try:
            return self._place(self._feed)
        except Exception as error:
            self._session.hand_back(error)
            return Stream(self._feed, (self._session.steering.rank, time.time_ns()))

    def _step_before(self, now: float, now_cpu: float) -> tuple[float | None, float]:
        if self._returned is None or self._returned[2] != self._session.steering.pauses:
            return None, 0.0
        return now - self._returned[0], now_cpu - self._returned[1]
