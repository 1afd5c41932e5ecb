"""The report's data classes. `docs/monitor.md` describes each key."""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Spread:
    mean_s: float
    p50_s: float
    p95_s: float
    max_s: float


@dataclass(frozen=True)
class LoopReport:
    steps: int
    samples: int
    wall_s: float
    data_s: float
    data_fraction: float
    samples_per_sec: float
    epochs: int
    epoch_start_s: float
    data_time: Spread
    step_time: Spread


@dataclass(frozen=True)
class Decision:
    """One change of a loader's settings."""

    step: int
    workers: int
    reason: str
    prefetch_factor: int
    loader: str


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    advice: str
    where: str | None = None


@dataclass(frozen=True)
class Startup:
    total_s: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)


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

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
