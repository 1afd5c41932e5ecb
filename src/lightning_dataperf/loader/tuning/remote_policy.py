"""How many remote workers to ask a cluster for. `Policy` comes here once it has nothing left to try on this node.

The cluster may give them late, in part or never, and may take them away. So this judges the workers that were there
while it measured, and not the number that it asked for.
"""

import math
from collections import deque

from lightning_dataperf.loader.tuning import model
from lightning_dataperf.loader.tuning.model import HEADROOM, WORTH_FIXING, Adjustment, Averages, Limits, Setting
from lightning_dataperf.loader.tuning.rejections import Rejections, drifted
from lightning_dataperf.util.log import count, duration

_WORTH_SENDING = 4
"""Loading a batch must take this many times the CPU time of receiving it."""
_SPARE = 1.15
_MEASURABLE = 0.2
"""Of a step. Further workers are judged once they together promise this much."""
_MAX_UNMEASURED = 32
"""Beyond this the count only doubles at a time, since the network or the storage may be the limit."""
_RETRY_AFTER_S = 120.0
_ARRIVAL_PATIENCE_S = 600.0  # An autoscaler needs minutes to add a node.
_OTHERS_PATIENCE_S = 30.0  # For a rank that has lost workers to get new ones.
_LOSSES_BEFORE_REVERTING, _WINDOWS_BEFORE_SHRINKING = 2, 3


class RemotePolicy:
    """While it has asked for any, the local setting stays as it is."""

    def __init__(self) -> None:
        self._rejections = Rejections(_RETRY_AFTER_S)
        self._local = Setting(0)
        """The setting to go back to."""
        self._accepted: Averages
        """The latest measurement whose remote workers have paid."""
        self._losses = 0
        self._enough: deque[int] = deque(maxlen=_WINDOWS_BEFORE_SHRINKING)
        self._elapsed_s = self._had_workers_at = self._in_others_way_since = 0.0

    def decide(
        self, setting: Setting, now: Averages, unhindered: Averages, limits: Limits, elapsed_s: float
    ) -> Adjustment | None:
        """`unhindered` is `now` without the part of the step that is a wait for slower ranks."""
        self._elapsed_s = elapsed_s
        if not setting.remote:
            self._local, self._accepted = setting, now
        if now.remote or not setting.remote:
            self._had_workers_at = elapsed_s
        if not setting.remote or _waits(now) or not (_hindered(now, unhindered) and limits.remote_is_full):
            self._in_others_way_since = elapsed_s
        if limits.remote_cpus is None:
            return self._ask(setting, 0, "the cluster cannot be used") if setting.remote else None
        if setting.remote > limits.remote_cpus + 1:
            return self._ask(setting, limits.remote_cpus + 1, _share(limits.remote_cpus, limits.remote_cpus + 1))
        if elapsed_s - self._had_workers_at > _ARRIVAL_PATIENCE_S:
            self._rejections.add("more", now, elapsed_s)
            return self._ask(setting, 0, f"the cluster gave none in {duration(_ARRIVAL_PATIENCE_S)}")
        if setting.remote and (
            change := self._judge(setting, now, unhindered, limits)
            or self._shrink(setting, now, unhindered, limits)
            or self._make_room(setting, now, limits)
        ):
            return change
        return self._grow(setting, now, unhindered, limits, limits.remote_cpus)

    def _judge(self, setting: Setting, now: Averages, unhindered: Averages, limits: Limits) -> Adjustment | None:
        """Workers that have arrived must give a third of the gain that their number promises."""
        before = self._accepted
        if drifted(before, now) and not _waits(now):
            self._accepted = now
        elif now.remote <= before.remote:
            # Starting remote workers slows this node for a while, which must not count in their favour.
            if now.remote < before.remote or now.period_s < before.period_s or drifted(before, now):
                self._accepted = now
        else:
            rate = 1 / before.period_s + (now.remote - before.remote) / now.load_s
            promised_s = before.period_s - max(1 / rate, _fastest_s(before, limits))
            first_are_here = not before.remote and now.remote >= max(setting.remote - 1, 1)
            if promised_s < (WORTH_FIXING if first_are_here else _MEASURABLE) * before.period_s or _hindered(
                now, unhindered
            ):
                return None  # The gain is too small to measure, or cannot show until other ranks have caught up.
            lost_s = now.period_s - before.period_s
            # Under DDP a rank that stops waiting for data may wait for other ranks instead. That is still progress.
            progress = limits.ranks > 1 and now.wait_s < before.wait_s / 2 and (before.remote or lost_s < 0)
            if lost_s > -promised_s / 3 and not progress:
                return self._lose(setting, before, now)
            self._accepted = now
        self._losses = 0
        return None

    def _lose(self, setting: Setting, before: Averages, now: Averages) -> Adjustment | None:
        self._losses += 1
        if self._losses < _LOSSES_BEFORE_REVERTING:
            return None
        self._rejections.add("more", before, self._elapsed_s)
        times = f"{duration(now.period_s)} a step against {duration(before.period_s)} before"
        return self._ask(setting, min(math.ceil(before.remote), setting.remote - 1), f"reverted: {times}")

    def _shrink(self, setting: Setting, now: Averages, unhindered: Averages, limits: Limits) -> Adjustment | None:
        """To those that this rank's own pace keeps busy."""
        self._enough.append(_needed(setting, now, limits, now.period_s if _waits(now) else unhindered.period_s))
        enough, held = max(self._enough), math.floor(now.remote) if _waits(now) else setting.remote
        spare = held > enough and (not enough or held + setting.workers > _SPARE * (enough + setting.workers))
        if not spare or len(self._enough) < _WINDOWS_BEFORE_SHRINKING:
            return None
        if _waits(now):
            self._rejections.add("more", now, self._elapsed_s)
            return self._ask(setting, enough, f"batches arrive no faster than from {count(enough, 'remote worker')}")
        who = count(enough, "remote worker") if enough else "the local workers"
        return self._ask(setting, enough, f"{who} can keep up; {_costs(now, limits)}")

    def _make_room(self, setting: Setting, now: Averages, limits: Limits) -> Adjustment | None:
        """On a full cluster, a rank that has long been waiting for the others gives them some of its workers."""
        fewer = max(_needed(setting, now, limits, now.period_s), setting.remote * 3 // 4)
        if self._elapsed_s - self._in_others_way_since < _OTHERS_PATIENCE_S or fewer >= setting.remote:
            return None
        self._rejections.add("for other ranks", now, self._elapsed_s)
        return self._ask(setting, fewer, "the cluster is full, and other ranks wait for data")

    def _grow(
        self, setting: Setting, now: Averages, unhindered: Averages, limits: Limits, cpus: int
    ) -> Adjustment | None:
        waits, fastest_s = _waits(now), _fastest_s(unhindered, limits)
        if not (waits or _hindered(now, unhindered)) or now.load_s < _WORTH_SENDING * limits.receive_s:
            return None
        directions = ["more"] if waits else ["more", "for other ranks"]
        if any(self._rejections.forbid(each, now, self._elapsed_s) for each in directions):
            return None
        if not setting.remote and not _needed(Setting(limits.max_workers), now, limits, HEADROOM * fastest_s):
            return None  # This node could keep up on average, so the wait has another cause.
        needed = _needed(setting, now, limits, fastest_s)
        # One more than its share stays pending, which tells an autoscaler to add a node.
        most = cpus + 1 if waits and now.remote >= cpus else max(cpus, 1)
        why = f"data wait is {now.wait_share:.0%} of the step" if waits else "other ranks wait for data"
        reason = f"{why}, with the local workers at their limit; {_costs(unhindered, limits)}"
        remote = min(needed, most, max(_MAX_UNMEASURED, 2 * math.floor(self._accepted.remote)))
        wanted = model.within(setting._replace(workers=max(setting.workers, 1), remote=remote), limits)
        if needed > most and cpus:
            reason += f"; {needed} would help, but {_share(cpus, wanted.remote)}"
        return self._ask(wanted, wanted.remote, reason) if wanted.remote > setting.remote else None

    def _ask(self, setting: Setting, remote: int, reason: str) -> Adjustment:
        self._enough.clear()
        self._losses, self._in_others_way_since = 0, self._elapsed_s
        return Adjustment(setting._replace(remote=remote) if remote else self._local, reason)


def _waits(seen: Averages) -> bool:
    return seen.wait_share >= WORTH_FIXING


def _hindered(now: Averages, unhindered: Averages) -> bool:
    return unhindered.step_s < now.step_s


def _fastest_s(seen: Averages, limits: Limits) -> float:
    """The shortest period that any number of remote workers allows. One process receives all their batches."""
    return max(seen.step_s, limits.receive_s, (seen.step_cpu_s + limits.receive_s) / limits.cores)


def _needed(setting: Setting, seen: Averages, limits: Limits, period_s: float) -> int:
    """To load a batch in each such period, beside what the local workers load with the cores that are left."""
    cores = max(limits.cores - (seen.step_cpu_s + limits.receive_s) / period_s, 0.0)
    local = min(max(setting.workers, 1), cores * seen.load_s / max(seen.cpu_s, 1e-9))
    return max(math.ceil(HEADROOM * seen.load_s / period_s - local), 0)


def _costs(seen: Averages, limits: Limits) -> str:
    load, receive, step = map(duration, (seen.load_s, limits.receive_s, seen.step_s))
    return f"a batch takes {load} to load and about {receive} to receive, a step {step}"


def _share(cpus: int, asked: int) -> str:
    pending = ", so one of these workers only waits for the cluster to grow" if asked > cpus else ""
    return f"this rank's share of the cluster is {count(cpus, 'CPU')}{pending}"
