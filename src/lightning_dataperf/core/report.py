"""The report's data classes. `docs/report.md` describes each key.

A key that is added later needs a default, so that reports from earlier releases still open.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = 1
LOOPS = ("train", "val", "test", "predict")
PHASES = (
    *("imports", "dataset", "script", "prepare_data", "setup"),
    *("trainer", "sanity_check", "worker_start", "first_batch"),
)


@dataclass(frozen=True)
class Spread:
    mean_s: float
    p50_s: float
    p95_s: float
    max_s: float


@dataclass(frozen=True)
class Timeline:
    """Totals over consecutive bins of steps. The last bin may hold fewer."""

    steps_per_bin: int = 1
    data_s: list[float] = field(default_factory=list)
    step_s: list[float] = field(default_factory=list)
    epoch_start_s: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class LoopReport:
    steps: int
    samples: int = 0
    wall_s: float
    data_s: float
    data_fraction: float
    samples_per_sec: float = 0.0
    epochs: int = 0
    epoch_start_s: float = 0.0
    data_time: Spread
    step_time: Spread
    first_batch_s: float = 0.0
    timeline: Timeline = field(default_factory=Timeline)


@dataclass(frozen=True)
class Decision:
    """One change of a loader's settings."""

    step: int
    workers: int
    reason: str
    prefetch_factor: int
    loader: str


@dataclass(frozen=True)
class Site:
    """A line of the user's code, and the time that was spent on it."""

    stage: str
    where: str | None = None
    call: str | None = None
    caller: str | None = None
    in_worker: bool = False
    starts_epoch: bool = False
    cpu_s: float = 0.0
    blocked_s: float = 0.0
    queued_s: float = 0.0

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.blocked_s + self.queued_s


@dataclass(frozen=True)
class SlowSample:
    index: int | str
    load_s: float
    site: Site


@dataclass(frozen=True)
class Workers:
    """What a loop's worker processes saw of themselves."""

    count: int = 0
    started: int = 0
    start_s: float = 0.0
    threads: int = 1
    on_one_core: bool = False
    memory_growth_bytes: int = 0
    copied_bytes: int = 0


@dataclass(frozen=True)
class Profile:
    """Where one loop's batches were loaded, from sampled stacks."""

    stacks: int = 0
    sites: list[Site] = field(default_factory=list)
    sample_s: float = 0.0
    slow_s: float = 0.0
    slow_samples: list[SlowSample] = field(default_factory=list)
    iterable: bool = False
    workers: Workers = field(default_factory=Workers)
    cached: bool = False
    length: int = 0
    decoded_bytes: int = 0
    datamodule: str = ""


@dataclass(frozen=True)
class Finding:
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
class Phase:
    cpu_s: float = 0.0
    read_bytes: int = 0
    sites: list[Site] = field(default_factory=list)


@dataclass(frozen=True)
class Startup:
    total_s: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    details: dict[str, Phase] = field(default_factory=dict)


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

    @property
    def wall_s(self) -> float:
        return sum(loop.wall_s for loop in self.loops.values())

    @property
    def data_s(self) -> float:
        return sum(loop.data_s for loop in self.loops.values())

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
