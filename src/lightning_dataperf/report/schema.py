"""The report's data classes. `docs/report.md` describes each key.

A key that is added later needs a default, so that reports from earlier releases still open.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_dataperf.measure.records import DecodeCacheStats, LoopReport, Profile, Startup

FORMAT = 1


@dataclass(frozen=True)
class Decision:
    """One change of a loader's settings."""

    step: int
    workers: int
    reason: str
    prefetch_factor: int
    loader: str


@dataclass(frozen=True)
class LoaderPlacement:
    """Where one loader's batches were loaded as the run ended, and why."""

    loader: str
    placement: str
    reason: str


@dataclass(frozen=True)
class Finding:
    """One diagnosed problem: what it is, where in the code, what it costs, and what to do next."""

    code: str
    message: str
    advice: str
    where: str | None = None
    call: str | None = None
    stage: str | None = None
    share: float | None = None
    loop: str | None = None
    lost_s: float = 0.0
    max_gain_s: float = 0.0
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rank:
    """What rank 0 needs to know of each rank, over all its loops."""

    rank: int
    host: str
    steps: int
    wall_s: float
    data_s: float
    load_s: float
    startup_s: float
    cause: Finding | None = None
    step_stacks: int = 0
    sync_share: float = 0.0
    step_where: str | None = None


@dataclass(frozen=True)
class Report:
    """The timings, profiles, findings and tuning decisions of one run on one rank."""

    loops: dict[str, LoopReport] = field(default_factory=dict)
    startup: Startup = field(default_factory=Startup)
    findings: list[Finding] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    status: str = "running"
    clock: str = "host"
    rank: int = 0
    world_size: int = 1
    profiles: dict[str, Profile] = field(default_factory=dict)
    ranks: list[Rank] = field(default_factory=list)
    tuned: bool = False
    plain_loop: bool = False
    first_step: int = 0
    cores: float = 0.0
    machine_cores: int = 0
    decode_cache: DecodeCacheStats | None = None
    placements: list[LoaderPlacement] = field(default_factory=list)

    @property
    def wall_s(self) -> float:
        return sum(loop.wall_s for loop in self.loops.values())

    @property
    def data_s(self) -> float:
        return sum(loop.data_s for loop in self.loops.values())

    @property
    def main_loop(self) -> str | None:
        """The loop that lost the most time to data."""
        return max(self.loops, key=lambda name: self.loops[name].data_s, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
