"""The moves that were tried and lost. Each is tried again after a while, or once the costs have changed."""

from lightning_dataperf.loader.tuning.model import Averages

DRIFT, DRIFT_FLOOR_S = 1.5, 0.001


class Rejections:
    """The pause doubles with each loss. Times are those of the observed batches, added up."""

    def __init__(self, first_pause_s: float) -> None:
        self._first_pause_s, self._losses = first_pause_s, 0
        self._rejected: dict[str, tuple[Averages, float]] = {}

    def add(self, direction: str, seen: Averages, elapsed_s: float) -> None:
        self._rejected[direction] = (seen, elapsed_s + self._first_pause_s * 2 ** min(self._losses, 7))
        self._losses += 1

    def forbid(self, direction: str, now: Averages, elapsed_s: float) -> bool:
        seen, until_s = self._rejected.get(direction, (now, 0.0))
        return elapsed_s < until_s and not drifted(seen, now)


def drifted(old: Averages, new: Averages) -> bool:
    pairs = ((old.load_s, new.load_s), (old.step_s, new.step_s))
    return any(
        max(pair) > DRIFT * min(pair) and abs(pair[0] - pair[1]) > max(0.1 * new.period_s, DRIFT_FLOOR_S)
        for pair in pairs
    )
