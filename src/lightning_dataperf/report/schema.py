"""The report's data classes. With those of `measure/records.py`, they define each key of format 1.

A key that is added later needs a default, so that reports from earlier releases still open.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_dataperf.measure.records import (
    DecodeCacheStats,
    KernelStats,
    LoopReport,
    Profile,
    SampleCacheStats,
    Startup,
)

FORMAT = 1


@dataclass(frozen=True)
class Decision:
    """One change of a loader's settings."""

    step: int
    workers: int
    reason: str
    prefetch_factor: int
    loader: str
    remote_workers: int = 0
    """Those asked of a Ray cluster, beside `workers`."""


@dataclass(frozen=True)
class LoaderPlacement:
    """Where one loader's batches were loaded as the run ended, and why."""

    loader: str
    placement: str
    reason: str
    fix: str = ""
    """What must change before it can have workers, if raising `num_workers` is not enough."""


@dataclass(frozen=True)
class Origin:
    """What ran, when and where."""

    command: str = ""
    started: str = ""
    host: str = ""
    folder: str = ""
    versions: dict[str, str] = field(default_factory=dict)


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
    """That function's share of the wait, or of a phase of start-up."""
    loop: str | None = None
    lost_s: float = 0.0
    max_gain_s: float = 0.0
    evidence: dict[str, Any] = field(default_factory=dict)
    verdict: str = ""
    detail: str = ""
    """`message` in two parts, without the place."""
    caller: str | None = None
    inside: str | None = None
    """As in `Site`, and so are `where`, `call` and `caller`."""
    speedup: float | None = None
    """What the advice is forecast to make of the steps' speed, if that can be forecast."""
    planned_lost_s: float = 0.0


@dataclass(frozen=True)
class Rank:
    """What rank 0 needs to know of each rank, over all its loops."""

    rank: int
    host: str
    steps: int
    wall_s: float
    data_s: float
    load_s: float
    """Its time spent loading, waited for or not."""
    startup_s: float
    cause: Finding | None = None
    step_stacks: int = 0
    sync_share: float = 0.0
    step_where: str | None = None
    """Of the stacks in its steps, `sync_share` were in the backward pass or a collective, and most others here."""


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
    """The training batches before this run, if it resumed."""
    cores: float = 0.0
    """This rank's share."""
    machine_cores: int = 0
    decode_cache: DecodeCacheStats | None = None
    placements: list[LoaderPlacement] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    by_command: bool = False
    framework: str = ""
    planned_steps: int = 0
    """0 if unknown."""
    sample_caches: list[SampleCacheStats] = field(default_factory=list)
    kernels: KernelStats | None = None
    between_passes_s: float = 0.0
    """With no Trainer: the time between the loaders' passes, which is in no step."""

    @property
    def planned_scale(self) -> float:
        """How many times this run's training steps the whole job has. A trial of under an epoch stands for an epoch."""
        if (loop := self.loops.get("train")) is None or not loop.steps:
            return 1.0
        return max(self.planned_steps, self.profiles.get("train", Profile()).loader.batches, loop.steps) / loop.steps

    @property
    def wall_s(self) -> float:
        return sum(loop.wall_s for loop in self.loops.values())

    @property
    def steady_s(self) -> float:
        """The run's time once it was under way, which a gain is measured against."""
        return sum(loop.wall_s - loop.startup_wait_s for loop in self.loops.values()) + self.between_passes_s

    @property
    def data_s(self) -> float:
        return sum(loop.data_s for loop in self.loops.values())

    @property
    def has_no_loader(self) -> bool:
        """Whether the training steps are an optimiser's alone, so that their wait for data is unknown."""
        return self.plain_loop and "train" in self.loops and not self.loops["train"].data_s

    @property
    def main_loop(self) -> str | None:
        """The loop that lost the most time to data."""
        return max(self.loops, key=lambda name: self.loops[name].data_s, default=None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
