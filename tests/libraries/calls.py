"""Counts Python calls, as a measure of work that does not depend on the machine's speed."""

import contextlib
import os
import sys

STALL = 300_000
"""More calls than this, beyond the stock run's, are a stall. They take a few tenths of a second.

A tuned run that does not stall makes under 40,000 more, its polling for batches included.
"""

os.register_at_fork(after_in_child=lambda: sys.setprofile(None))  # Workers are not counted, so do not slow them.


class PastLimit(BaseException):
    """Not an `Exception`, so that the code under test cannot take it for its own failure and go on."""


class CallCounter:
    """Counts this thread's calls in a `with` block. Past `limit` it stops counting, or raises if `abort` is set."""

    def __init__(self, limit=float("inf"), abort=False):
        self.calls, self._limit, self._abort = 0, limit, abort

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        return kind is PastLimit

    @contextlib.contextmanager
    def paused(self):
        counting = sys.getprofile()
        sys.setprofile(None)
        yield
        sys.setprofile(counting)

    def _count(self, frame, event, argument):
        if event == "call":
            self.calls += 1
            if self.calls > self._limit:
                sys.setprofile(None)
                if self._abort:
                    raise PastLimit
