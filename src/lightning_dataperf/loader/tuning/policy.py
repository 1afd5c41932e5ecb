"""When to change the settings: predict, try, keep or revert, and go on watching. No clock and no processes."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning_dataperf.loader.tuning import model
from lightning_dataperf.loader.tuning.model import Adjustment, Averages, Limits, Observation, Setting, within
from lightning_dataperf.loader.tuning.rejections import DRIFT, DRIFT_FLOOR_S, Rejections
from lightning_dataperf.loader.tuning.remote_policy import RemotePolicy
from lightning_dataperf.util.log import count, duration

_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 0.15, 2.0
_MAX_WINDOW_BATCHES = 512
_MAX_PREFETCH = 16
_RETRY_AFTER_S = 30.0
_REMOTE_ROUNDS, _REMOTE_WINDOW_S = 4, 1.0
_WINDOWS_BEFORE_SHRINKING = 3
_MARGIN = 0.03
_MAX_ON_ONE_BATCH = 4
"""The most workers that a single measurement may start."""
_SUDDEN_BATCHES, _SECOND_LOOK_BATCHES = 6, 12


@dataclass
class _Trial:
    """A move whose effect has yet to be measured."""

    previous: Setting
    before: Averages
    grows: bool


class Policy:
    """Turns observed batches into adjustments. `Tuner` applies them, and takes any subclass in its place."""

    waits_for_workers = False
    """Whether a loader with no workers waits for those that are starting. If not, the main process loads meanwhile."""

    def __init__(self, setting: Setting, limits: Callable[[], Limits]) -> None:
        self.setting = setting
        self.latest: Averages | None = None
        self.share_step: Callable[[float], float] | None = None
        """With several ranks: takes this one's step after its longest waits, and gives the shortest of any."""
        self._unhindered_s = math.inf
        self._limits = limits
        self._trial: _Trial | None = None
        self._window: list[Observation] = []
        self._window_s, self._window_target_s = 0.0, _SHORTEST_WINDOW_S
        self._skip = 0
        self._elapsed_s = 0.0
        self._history: deque[Averages] = deque(maxlen=_WINDOWS_BEFORE_SHRINKING)
        self._rejections, self._remote = Rejections(_RETRY_AFTER_S), RemotePolicy()
        self._stalls_s: deque[float] = deque(maxlen=3)
        self._pass_length = math.inf

    @property
    def settled(self) -> Setting:
        """The setting to remember: the current one, unless it is a cut that has not been checked yet."""
        return self._trial.previous if self._trial and not self._trial.grows else self.setting

    def impose(self, setting: Setting) -> None:
        """Take a setting that was not our choice."""
        self._trial = None
        self._move(setting)

    def enforce(self) -> Adjustment | None:
        """Come within the limits now, without waiting for a measurement."""
        if change := self._enforce(self._limits()):
            self._move(change.setting)
        return change

    def disregard(self, batches: int) -> None:
        """The next batches pay a cost that will not come again."""
        self._skip = max(self._skip, batches)

    def observe(self, seen: Observation) -> Adjustment | None:
        if not seen.steady:
            return None
        if seen.pass_length:  # The wait for its first batch is paid once for the whole pass.
            self._stalls_s.append(seen.wait_s)
            self._pass_length = seen.pass_length
        if seen.step_s is None:
            return None
        if self._skip:
            self._skip -= 1
            return None
        period_s = seen.wait_s + (seen.step_s or 0.0)
        self._window.append(seen)
        self._window_s += period_s
        self._elapsed_s += period_s
        if self._slowed_suddenly():
            del self._window[:-_SUDDEN_BATCHES]
        elif not self._window_is_full():
            return None
        now = self.latest = model.average(self._window)
        if self.share_step is not None:
            shortest_s = self.share_step(model.step_after_waiting(self._window))
            self._unhindered_s = model.HEADROOM * shortest_s  # The least of several means is below their true value.
        self._window, self._window_s = [], 0.0
        self._window_target_s = min(2 * self._window_target_s, _LONGEST_WINDOW_S)
        self._history.append(now)
        limits = self._limits()
        change = self._enforce(limits) or self._judge(now, limits)
        if not (change or self.setting.remote):
            change = self._propose(now, limits)
        if not change and (self.setting.remote or len(self._history) > 1):
            change = self._remote.decide(self.setting, now, self._unhindered(now), limits, self._elapsed_s)
        if change:
            self._move(change.setting)
        return change

    def _slowed_suddenly(self) -> bool:
        """Whether the latest batches all took far longer than before, and were waited for. A full window is slow."""
        recent, before = self._window[-_SUDDEN_BATCHES:], self._history[-1] if self._history else None
        if before is None or self._trial or self.setting.remote or len(recent) < _SUDDEN_BATCHES:
            return False
        least_s = max(DRIFT * before.load_s, before.load_s + DRIFT_FLOOR_S)
        slower = all(seen.load.cpu_s + seen.load.blocked_s > least_s for seen in reversed(recent))
        return slower and sum(seen.wait_s for seen in recent) > max(before.period_s, _SHORTEST_WINDOW_S)

    def _window_is_full(self) -> bool:
        size, workers = len(self._window), self.setting.workers
        if size >= _MAX_WINDOW_BATCHES:
            return True
        if self.setting.remote:  # They differ in speed, so their batches come in no regular rounds.
            rounds = size / (workers + self._window[-1].remote)
            return rounds >= _REMOTE_ROUNDS and size >= _SECOND_LOOK_BATCHES and self._window_s >= _REMOTE_WINDOW_S
        if workers == 0:  # A wait that dwarfs the step needs no second look.
            last = self._window[-1]
            obvious = last.wait_s > max(4 * (last.step_s or 0.0), _SHORTEST_WINDOW_S)
            if obvious and not self._trial and size < 4:
                return model.workers_needed(model.average(self._window), self._limits(), False) <= _MAX_ON_ONE_BATCH
            return size >= 4 and (self._window_s >= self._window_target_s or (obvious and not self._trial))
        if self._window_s < self._window_target_s:
            return False
        if size == _SECOND_LOOK_BATCHES and self._first_move_fell_short():
            return True
        crowded = (
            not self._trial and size >= 2 and all(seen.load.queued_s > 2 * seen.load.cpu_s for seen in self._window)
        )
        # Workers tend to finish together, so only whole rounds of them give a fair mean.
        return (crowded and self._window_s > _LONGEST_WINDOW_S / 4) or (
            size >= max(6, 2 * workers) and size % workers == 0
        )

    def _first_move_fell_short(self) -> bool:
        """The first increase used only four measurements. Costs need no whole rounds of workers, so look early."""
        if self._trial is None or self._trial.previous.workers:
            return False
        now, limits = model.average(self._window), self._limits()
        needed = min(model.workers_needed(self._unhindered(now).cautious(), limits, True), limits.max_workers)
        return needed > model.HEADROOM * self.setting.workers and now.load_s < 2 * self._trial.before.load_s

    def _move(self, setting: Setting) -> None:
        # Batches that were loaded ahead under the old setting say nothing about the new one, nor do first batches.
        old = self.setting
        self._skip = setting.workers + (old.depth if setting < old else old.workers)
        self.setting = setting
        self._window, self._window_s, self._window_target_s = [], 0.0, 2 * _SHORTEST_WINDOW_S
        self._history.clear()
        self._stalls_s.clear()

    def _enforce(self, limits: Limits) -> Adjustment | None:
        allowed = within(self.setting, limits)
        if allowed == self.setting:
            return None
        self._trial = None
        return Adjustment(allowed, f"limited by {limits.bound_by if allowed < self.setting else 'min_workers'}")

    def _judge(self, now: Averages, limits: Limits) -> Adjustment | None:
        trial, self._trial = self._trial, None
        if trial is None:
            return None
        before = trial.before
        margin_s = _MARGIN * before.period_s + 2 * math.hypot(before.noise_s, now.noise_s)
        lost_s = now.period_s - before.period_s
        if trial.grows:
            # Under DDP a rank that stops waiting for data may wait for other ranks instead. That is still progress.
            keep = lost_s < -_MARGIN * before.period_s or (now.wait_s < before.wait_s / 2 and lost_s < margin_s)
        else:
            extra_wait = now.wait_s - before.wait_s > _MARGIN * before.period_s
            keep = not extra_wait or lost_s < margin_s
        if keep:
            return self._trim_saturated(trial, now, limits)
        self._rejections.add(_direction(trial.previous, self.setting), before, self._elapsed_s)
        times = f"{duration(now.period_s)} a step against {duration(before.period_s)} before"
        return Adjustment(trial.previous, f"reverted: {times}")

    def _trim_saturated(self, trial: _Trial, now: Averages, limits: Limits) -> Adjustment | None:
        """If more workers mostly made each read slower, the storage is the limit, and fewer keep it as busy."""
        if not trial.grows or now.wait_share < model.WORTH_FIXING or now.blocked_s < DRIFT * trial.before.load_s:
            return None
        fewer = max(math.ceil(model.HEADROOM * trial.before.load_s / now.period_s), trial.previous.workers, 1)
        if fewer >= self.setting.workers:
            return None
        expected = replace(now, blocked_s=now.blocked_s * fewer / self.setting.workers)
        self._rejections.add("more", expected, self._elapsed_s)
        reason = f"the storage is saturated: a batch now waits {duration(now.blocked_s)} for it"
        return self._try(self.setting._replace(workers=fewer), now, reason, limits)

    def _propose(self, now: Averages, limits: Limits) -> Adjustment | None:
        workers, unhindered = self.setting.workers, self._unhindered(now)
        needed = model.workers_needed(unhindered, limits, workers > 0)
        costs = (
            f"a batch takes {duration(now.cpu_s)} of CPU and {duration(now.blocked_s)} of I/O wait, "
            f"a step {duration(unhindered.step_s)}, on {limits.cores:g} {'core' if limits.cores == 1 else 'cores'}"
        )
        if workers and not limits.min_workers and len(self._stalls_s) > 1:
            stall_s = min(self._stalls_s) / self._pass_length
            if now.step_s + now.load_s < (1 - _MARGIN) * (now.period_s + stall_s) and stall_s > now.wait_s:
                reason = f"starting workers for each short epoch costs more than they save; {costs}"
                if change := self._try(self.setting._replace(workers=0), now, reason, limits):
                    self._rejections.add("more", now, self._elapsed_s)
                    assert self._trial is not None
                    self._trial.before = replace(now, wait_s=now.wait_s + stall_s)
                    return change
        predicted = Setting(needed, max(self.setting.prefetch, model.least_prefetch(now, limits, needed)))
        waiting = now.wait_share >= model.WORTH_FIXING
        sure = max(model.workers_needed(unhindered.cautious(), limits, workers > 0), workers + 1)
        if waiting and needed > workers:
            reason = f"data wait is {now.wait_share:.0%} of the step; {costs}"
            return self._try(predicted._replace(workers=min(needed, sure)), now, reason, limits)
        if unhindered is now:
            return self._shrink(now, limits, costs, waiting) or (self._smooth(now, limits) if waiting else None)
        if needed >= sure > max(model.HEADROOM * workers, 1):
            change = self._try(predicted._replace(workers=sure), now, f"other ranks wait for data; {costs}", limits)
        elif change := self._shrink(now, limits, costs, waiting):
            return change
        else:
            change = self._smooth(unhindered, limits)
        self._trial = None  # It can show no gain until the other ranks have caught up.
        return change

    def _unhindered(self, seen: Averages) -> Averages:
        """Without the part of the step that is a wait for slower ranks."""
        if self._unhindered_s >= seen.step_s:
            return seen
        share = self._unhindered_s / seen.step_s
        return replace(seen, step_s=self._unhindered_s, step_cpu_s=seen.step_cpu_s * share, noise_s=0.0)

    def _shrink(self, now: Averages, limits: Limits, costs: str, waiting: bool) -> Adjustment | None:
        workers, prefetch, _ = self.setting
        needed = max(model.workers_needed(self._unhindered(seen), limits, True) for seen in self._history)
        sure = len(self._history) == _WINDOWS_BEFORE_SHRINKING
        if needed < 0.9 * workers and (sure or needed <= workers / 3):
            if waiting and now.queued_s > now.cpu_s:
                # Crowded workers finish in bursts that no short window can average, so hold the cut to the forecast.
                now = replace(now, wait_s=max(now.wait_s, model.HEADROOM * now.fastest_s(limits.cores) - now.step_s))
            reason = f"{count(needed, 'worker')} can keep up" if needed else "a worker would save nothing"
            fewer = Setting(needed, max(prefetch, model.least_prefetch(now, limits, needed)))
            return self._try(fewer, now, f"{reason}; {costs}", limits)
        if sure and workers and prefetch > model.least_prefetch(now, limits, workers) and not waiting:
            shallower = max(prefetch // 2, model.least_prefetch(now, limits, workers))
            if all(
                seen.slowest_load_s < shallower * workers * seen.step_s / 2
                for seen in map(self._unhindered, self._history)
            ):
                return self._try(Setting(workers, shallower), now, "batches arrive evenly", limits)
        return None

    def _smooth(self, now: Averages, limits: Limits) -> Adjustment | None:
        """There are enough workers on average, and still a wait: one slow batch holds up those behind it."""
        workers, prefetch, _ = self.setting
        if workers and prefetch < model.least_prefetch(now, limits, workers):
            quick = "batches load so quickly that handing them over one at a time is the wait"
            reason = f"the loop takes {now.burst} batches at once" if now.burst > 1 else quick
            return self._try(Setting(workers, model.least_prefetch(now, limits, workers)), now, reason, limits)
        if not workers or now.slowest_load_s < 2 * (now.load_s + now.queued_s):
            return None
        pace_s = max(now.step_s, now.fastest_s(limits.cores))
        depth = min(math.ceil(model.HEADROOM * now.slowest_load_s / pace_s / workers), _MAX_PREFETCH)
        reason = (
            f"data wait is {now.wait_share:.0%} of the step; the slowest batch takes {duration(now.slowest_load_s)} "
            f"against a mean of {duration(now.load_s)}"
        )
        if workers == 1 and model.workers_for_cores(now, limits.cores) > 1:
            return self._try(Setting(2, max(depth // 2, prefetch)), now, reason, limits)
        return self._try(Setting(workers, depth), now, reason, limits) if depth > prefetch else None

    def _try(self, wanted: Setting, now: Averages, reason: str, limits: Limits) -> Adjustment | None:
        setting = within(wanted, limits)
        if setting == self.setting or setting.workers == self.setting.workers != wanted.workers:
            return None
        if setting.workers < wanted.workers:
            reason += f"; {wanted.workers} would help, but the count is limited by {limits.bound_by}"
        if self._rejections.forbid(_direction(self.setting, setting), now, self._elapsed_s):
            return None
        self._trial = _Trial(self.setting, now, grows=setting > self.setting)
        return Adjustment(setting, reason)


def _direction(old: Setting, new: Setting) -> str:
    if new.workers != old.workers:
        return "more" if new.workers > old.workers else "fewer"
    return "deeper" if new.prefetch > old.prefetch else "shallower"
