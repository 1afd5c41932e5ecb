"""Whether the cache saves time, from the times that this process has measured. Nothing here reads a clock."""

import math
from collections.abc import Hashable

_HIT_S, _HIT_OVER_MISS = 50e-6, 2
"""The least time to open an entry, and how much more of our own work a hit has than a miss."""
_HIT_S_PER_BYTE = 0.1e-9
"""Faulting in an entry's pages. The caller pays for that after we return, so it cannot be timed."""
_MIN_GAIN = 1.5
_START_CREDIT_S, _ALLOWANCE = 0.003, 0.005
_WEIGHT = 0.2
_READ_ONCE_FACTOR, _RETRY_DISK_EVERY = 2, 64
_STALL_S, _PAUSE_FACTOR = 0.25, 4
_MAX_SHARING_A_CORE = 8
"""A write that takes this many times its CPU time may only have waited for a core."""


class _Account:
    """The time that the cache has saved on one kind of picture, less what it has cost."""

    def __init__(self) -> None:
        self.balance_s, self.decode_s = _START_CREDIT_S, 0.0


class Payoff:
    """Decides what to look up, read from disk and store. A `kind` of picture is a decoder and a rough size."""

    def __init__(self) -> None:
        self.disk_s_per_byte: float | None = None
        self._decode_s_per_byte: float | None = None
        self._accounts: dict[Hashable, _Account] = {}
        self._skipped_on_disk, self._paused_until = 0, 0.0
        self._misses, self._least_miss_s = 0, math.inf

    def worth_looking_up(self, kind: Hashable) -> bool:
        """A kind that has lost time goes straight to the decoder, except for trials that cost 0.5% of its time."""
        if (account := self._accounts.get(kind)) is None or account.balance_s >= 0:
            return True
        account.balance_s += _ALLOWANCE * account.decode_s
        return False

    def decode_s(self, kind: Hashable) -> float:
        """How long this kind usually takes to decode, or 0 if none has been timed."""
        return account.decode_s if (account := self._accounts.get(kind)) else 0.0

    def note(self, kind: Hashable, decode_s: float, gain_s: float) -> None:
        """`gain_s` is negative for a loss."""
        account = self._accounts.setdefault(kind, _Account())
        account.balance_s += gain_s
        account.decode_s = _average(account.decode_s or None, decode_s)

    def note_miss(self, own_s: float) -> None:
        """The cache's own time on a miss, apart from reading and hashing the file."""
        self._misses, self._least_miss_s = self._misses + 1, min(self._least_miss_s, own_s)

    def gain_of_storing(self, decode_s: float, key_s: float, size: int, fits_in_memory: bool) -> float:
        """What each later hit would save, or 0 if that is too little. `key_s` is the time to read and hash the file."""
        # The first misses are slow, as any code is when it first runs.
        open_s = max(_HIT_S, _HIT_OVER_MISS * self._least_miss_s) if self._misses > 2 else _HIT_S
        hit_s = key_s + open_s + size * (_HIT_S_PER_BYTE + (0.0 if fits_in_memory else self.disk_s_per_byte or 0.0))
        return decode_s - hit_s if decode_s >= _MIN_GAIN * hit_s else 0.0

    def note_entry(self, decode_s: float, size: int, disk_s: float | None = None) -> None:
        self._decode_s_per_byte = _average(self._decode_s_per_byte, decode_s / size)
        if disk_s is not None:
            self.disk_s_per_byte = _average(self.disk_s_per_byte, disk_s / size)

    def worth_reading_from_disk(self, fits_in_memory: bool) -> bool:
        """An entry that will stay in memory is read only once, and so may take longer than its decode.

        A disk that is too slow is still tried now and then, since it may only have been busy.
        """
        allowed_s_per_byte = (self._decode_s_per_byte or 0.0) * (_READ_ONCE_FACTOR if fits_in_memory else 1)
        if self.disk_s_per_byte is None or self.disk_s_per_byte < allowed_s_per_byte:
            return True
        self._skipped_on_disk += 1
        return self._skipped_on_disk % _RETRY_DISK_EVERY == 0

    def note_write(self, now: float, wall_s: float, cpu_s: float) -> None:
        """After the disk has held up a write, we pause so that such waits stay under a quarter of the other time."""
        if (blocked_s := wall_s - _MAX_SHARING_A_CORE * cpu_s) > _STALL_S:
            self._paused_until = now + _PAUSE_FACTOR * blocked_s

    def may_write(self, now: float) -> bool:
        return now >= self._paused_until


def _average(old: float | None, new: float) -> float:
    return new if old is None else old + _WEIGHT * (new - old)
