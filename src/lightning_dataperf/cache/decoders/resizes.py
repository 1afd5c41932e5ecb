"""Telling a fixed resize, whose result is worth storing, from a random one, whose results would fill the cache."""

from collections import deque
from collections.abc import Hashable

from lightning_dataperf.cache.decoders.job import DecodeJob

_RECENT, _MAX_DISTINCT, _MAX_SHAPES = 6, 2, 4096
_WHOLE = 128


class Resizes:
    """A fixed resize gives pictures of one shape the same arguments, and gives one picture the same in each epoch."""

    def __init__(self, job: DecodeJob) -> None:
        self._taken = job.resized
        self._recent: dict[Hashable, deque[Hashable]] = {}

    def looks_fixed(self, shape: Hashable, arguments: Hashable) -> bool:
        """Two may alternate, as those of training and validation do."""
        if len(self._recent) > _MAX_SHAPES:
            self._recent.clear()
        recent = self._recent.setdefault(shape, deque(maxlen=_RECENT))
        recent.append(arguments)
        return len(set(recent.copy())) <= _MAX_DISTINCT

    def claim_space(self, key: bytes, share: float) -> bool:
        """Whether a picture may have another resized copy, of this share of its pixels.

        This bounds the waste where every picture has its own shape: in one job, at most two copies are stored of each,
        and together they are no larger than the picture.
        """
        cell = int.from_bytes(key[-4:], "little") % len(self._taken)
        if (taken := self._taken[cell] + round(max(share, 0.5) * _WHOLE)) > _WHOLE:
            return False
        self._taken[cell] = taken
        return True
