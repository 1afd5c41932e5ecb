"""The tuners of one run, by their loaders' names. The callback, `TunedLoader` and the command each keep one."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from lightning_dataperf.loader.seeds import LoaderSeeds
from lightning_dataperf.loader.tuning.model import Setting
from lightning_dataperf.loader.tuning.tuner import MakePolicy, Tuner
from lightning_dataperf.process import host
from lightning_dataperf.report.schema import Decision, LoaderPlacement

if TYPE_CHECKING:
    from lightning_dataperf.loader.remote.cluster import Cluster

MAX_DECISIONS = 1000


class TunerRegistry:
    """A name keeps its tuner when its loader is built anew."""

    def __init__(
        self,
        worker_range: tuple[int, int | None],
        make_policy: MakePolicy,
        seeds_of: Callable[[str], LoaderSeeds],
        decisions: deque[Decision] | None = None,
        set_up: Callable[[Tuner], None] = lambda tuner: None,
        ray_address: str | None = None,
    ) -> None:
        """`set_up` is called with each new tuner."""
        self._worker_range, self._make_policy = worker_range, make_policy
        self._seeds_of, self._set_up = seeds_of, set_up
        self._decisions = deque[Decision](maxlen=MAX_DECISIONS) if decisions is None else decisions
        self._tuners: dict[str, Tuner] = {}
        self._cluster = None if ray_address is None else _cluster_at(ray_address)

    @property
    def decisions(self) -> list[Decision]:
        return list(self._decisions)

    def of(self, name: str) -> Tuner:
        if name not in self._tuners:
            seeds, keep = self._seeds_of(name), self._decisions.append
            tuner = Tuner(name, self._worker_range, seeds, keep, self._make_policy, self._cluster)
            tuner.rank = host.rank_and_world_size()[0]
            self._set_up(tuner)
            self._tuners[name] = tuner
        return self._tuners[name]

    def placements(self) -> dict[str, LoaderPlacement]:
        return {name: tuner.placement for name, tuner in self._tuners.items() if tuner.placement}

    def learned(self) -> dict[str, Setting]:
        """The local settings. The next run may find another cluster, or none."""
        return {name: each.policy.settled._replace(remote=0) for name, each in self._tuners.items() if each.policy}

    def note_pause(self) -> None:
        """The run has turned to another loop, so the time between two batches was no step."""
        for tuner in self._tuners.values():
            tuner.pauses += 1

    def conclude(self) -> None:
        if self._cluster is not None:
            self._cluster.close()
        for tuner in self._tuners.values():
            tuner.conclude()


def _cluster_at(address: str) -> "Cluster":
    from lightning_dataperf.loader.remote.cluster import Cluster

    return Cluster(address)
