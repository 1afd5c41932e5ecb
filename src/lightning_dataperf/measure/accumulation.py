"""Sharing a step's compute among batches that were fetched together, as for gradient accumulation."""

from lightning_dataperf.measure.stats import LoopStats

_MAX_HELD = 256
_NO_COMPUTE_S, _NO_COMPUTE_SHARE = 0.002, 0.05


class Accumulation:
    """Hugging Face's `Trainer` fetches all the batches of an optimiser step, and only then computes on them.

    Timed from the loader's side, all but the last would look like pure waiting. So a step with no compute of its own is
    held back, and if the next one with compute steps the optimiser, they share its compute equally.
    """

    def __init__(self, stats: LoopStats) -> None:
        self.stats = stats
        self._held: list[tuple[float, float, int, bool]] = []

    @property
    def steps(self) -> int:
        return self.stats.steps + len(self._held)

    def add(self, data_s: float, step_s: float, samples: int, starts_epoch: bool, optimised: bool) -> None:
        if optimised and not self._held:
            self.stats.add(data_s, step_s, samples, starts_epoch)
            return
        self._held.append((data_s, step_s, samples, starts_epoch))
        if optimised:
            compute_s = sum(step[1] - step[0] for step in self._held) / len(self._held)
            self._held = [(wait_s, wait_s + compute_s, size, first) for wait_s, _, size, first in self._held]
        if optimised or step_s - data_s > max(_NO_COMPUTE_S, _NO_COMPUTE_SHARE * data_s) or len(self._held) > _MAX_HELD:
            self.flush()

    def restart(self, keep: int) -> None:
        """Begin new statistics, with the last `keep` of the steps that are held back."""
        self.stats, self._held = LoopStats(), self._held[-keep:] if keep else []

    def flush(self) -> None:
        held, self._held = self._held, []
        for step in held:
            self.stats.add(*step)
