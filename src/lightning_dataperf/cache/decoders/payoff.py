"""Whether the decode cache saves time, in three rules. Nothing here reads a clock.

1. Store a result only if making it takes well longer than a hit would.
2. A kind of call that has lost time goes straight to the decoder, except for rare trials. Its first hit in a
   process is never a loss, since that one pays for imports, which in a new worker take longer than many small decodes.
3. When the disk has cost time, leave it alone for several times as long.
"""

from collections.abc import Hashable
from dataclasses import dataclass

_HIT_S, _HIT_S_PER_BYTE = 120e-6, 0.1e-9
"""Opening an entry, and faulting in its pages. The caller pays for those after we return, so they cannot be timed."""
_MIN_GAIN = 1.5
_START_CREDIT_S, _TRIALS_SHARE = 0.003, 0.005
_WRITE_PAUSE_FACTOR, _READ_PAUSE_FACTOR = 4, 20
_STALL_S, _MAX_SHARING_A_CORE = 0.25, 8
"""A write is held up if it takes this much longer than it would if it had only waited for a core."""


@dataclass
class _Account:
    """The time that the cache has saved on one kind of call, less what it has cost, and the latest decode's time."""

    balance_s: float = _START_CREDIT_S
    decode_s: float = 0.0
    has_hit: bool = False


class Payoff:
    """One process's decisions. A `kind` of call is a decoder and a rough size."""

    def __init__(self) -> None:
        self._accounts: dict[Hashable, _Account] = {}
        self._writes_paused_until = self._reads_paused_until = 0.0

    def gain_of_storing(self, decode_s: float, key_s: float, size: int) -> float:
        """What each later hit would save, or 0 if that is too little. `key_s` is the time to read and hash the file."""
        hit_s = key_s + _HIT_S + size * _HIT_S_PER_BYTE
        return decode_s - hit_s if decode_s >= _MIN_GAIN * hit_s else 0.0

    def worth_looking_up(self, kind: Hashable) -> bool:
        if (account := self._accounts.get(kind)) is None or account.balance_s >= 0:
            return True
        account.balance_s += _TRIALS_SHARE * account.decode_s
        return False

    def decode_s(self, kind: Hashable) -> float:
        """0 if none of this kind has been timed."""
        return account.decode_s if (account := self._accounts.get(kind)) else 0.0

    def note(self, kind: Hashable, decode_s: float, gain_s: float) -> None:
        """`gain_s` is negative for a loss."""
        account = self._accounts.setdefault(kind, _Account())
        account.balance_s += gain_s
        account.decode_s = decode_s

    def note_hit(self, kind: Hashable, decode_s: float, gain_s: float) -> None:
        account = self._accounts.setdefault(kind, _Account())
        self.note(kind, decode_s, gain_s if account.has_hit else max(gain_s, 0.0))
        account.has_hit = True

    def worth_reading_from_disk(self, now: float) -> bool:
        return now >= self._reads_paused_until

    def may_write(self, now: float) -> bool:
        """Not while reads are paused either: a new entry would only push another out of memory."""
        return now >= max(self._writes_paused_until, self._reads_paused_until)

    def note_read_from_disk(self, now: float, disk_s: float, decode_s: float) -> None:
        self._reads_paused_until = now + _READ_PAUSE_FACTOR * (disk_s - decode_s)

    def note_write(self, now: float, wall_s: float, cpu_s: float) -> None:
        if (blocked_s := wall_s - _MAX_SHARING_A_CORE * cpu_s) > _STALL_S:
            self._writes_paused_until = now + _WRITE_PAUSE_FACTOR * blocked_s
