"""Which way of getting batches to the device is fastest, from steps timed under each. No clock and no device."""

import math
import statistics
from typing import NamedTuple

from lightning_dataperf.loader.tuning.model import standard_error

_WARM_UP_STEPS = 8
_BLOCK_STEPS = 7
_SETTLING_STEPS = 2  # A batch staged under the last mode, and the allocation of pinned memory.
_ROUNDS = 4
_WORTH_KEEPING = 0.01
_DRIFT = 1.5
_WATCH_STEPS = 50


class Verdict(NamedTuple):
    """The mode that won, and each mode's step time."""

    mode: int
    step_s: dict[int, float]
    """The typical step under each mode."""


class PinTrial:
    """Takes turns among the modes in short blocks, so that whatever else changes in the run hits all alike."""

    def __init__(self, modes: list[int]) -> None:
        """`modes` run from the user's own to the most elaborate."""
        self._modes = modes
        self._step = -_WARM_UP_STEPS
        self._times: dict[int, list[float]] = {mode: [] for mode in modes}
        self._recent: list[float] = []
        self._steps_until_watch = self._watch_after = _WATCH_STEPS
        self.verdict: Verdict | None = None

    def next_step(self) -> tuple[int, bool]:
        """The mode for the coming step, and whether to time that step."""
        if self.verdict is not None:
            self._steps_until_watch -= 1
            return self.verdict.mode, self._steps_until_watch < 0
        block, within = divmod(self._step, _BLOCK_STEPS)
        self._step += 1
        if block < 0:
            return self._modes[0], False
        return self._modes[block % len(self._modes)], within >= _SETTLING_STEPS

    def record(self, mode: int, step_s: float) -> Verdict | None:
        """Returns a verdict when this time completes a trial."""
        if self.verdict is not None:
            self._watch(self.verdict, step_s)
            return None
        self._times[mode].append(step_s)
        if min(map(len, self._times.values())) < _ROUNDS * (_BLOCK_STEPS - _SETTLING_STEPS):
            return None
        typical = {mode: _trimmed_mean(times) for mode, times in self._times.items()}
        best = self._modes[0]
        for mode in self._modes[1:]:
            noise_s = math.hypot(*(standard_error(_without_stalls(self._times[each])) for each in (best, mode)))
            if typical[best] - typical[mode] > max(_WORTH_KEEPING * typical[best], 2 * noise_s):
                best = mode
        self.verdict, self._steps_until_watch = Verdict(best, typical), self._watch_after
        return self.verdict

    def _watch(self, verdict: Verdict, step_s: float) -> None:
        """A copy that was lost in a long wait starts to matter once the wait is gone. Then try again."""
        self._recent.append(step_s)
        if len(self._recent) == _WATCH_STEPS // 2:
            then, now = verdict.step_s[verdict.mode], _trimmed_mean(self._recent)
            self._recent, self._steps_until_watch = [], self._watch_after
            if max(then, now) > _DRIFT * min(then, now):
                self.verdict, self._step, self._watch_after = None, 0, 2 * self._watch_after
                self._times = {mode: [] for mode in self._modes}


def _without_stalls(times: list[float]) -> list[float]:
    return sorted(times)[: len(times) - len(times) // 10]


def _trimmed_mean(times: list[float]) -> float:
    return statistics.fmean(_without_stalls(times))
