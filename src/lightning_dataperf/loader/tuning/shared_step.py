"""The step time with no wait for other ranks, which only the slowest rank can measure.

All the others wait for it within their step. By their own times they would need few workers, and the ranks would find
the right count only one after another.
"""

import contextlib
import math
import time
from collections.abc import Callable

from lightning_dataperf.process.rank_store import RankStore

_PERIOD_S = 30.0


class SharedStep:
    """Holds, for one loader, the shortest step that any rank has posted in this period or the last."""

    def __init__(self, store: RankStore, now: Callable[[], float] = time.time) -> None:
        self._store, self._now = store, now

    def __call__(self, own_s: float) -> float:
        """Posts `own_s` if it is the shortest, and returns the shortest. Either may be infinite."""
        period = int(self._now() // _PERIOD_S)
        with contextlib.suppress(RuntimeError):  # The store went with a rank that has ended.
            posted = self._store.read([str(period - 1), str(period)])
            least = {name: min(map(float, text.split())) for name, text in posted.items()}
            if own_s < 0.95 * least.get(str(period), math.inf):
                self._store.append(str(period), f"{own_s!r} ")
            return min([own_s, *least.values()])
        return own_s
