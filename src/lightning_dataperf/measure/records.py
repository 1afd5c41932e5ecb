"""What is measured, as data classes. They are part of the stored report, so a new field needs a default."""

from dataclasses import dataclass, field

LOOPS = ("train", "val", "test", "predict")
PHASES = {
    "imports": "imports",
    "dataset": "building the dataset",
    "script": "the script's other code",
    "prepare_data": "prepare_data",
    "setup": "setup",
    "trainer": "the Trainer's own set-up",
    "sanity_check": "sanity check",
    "worker_start": "worker start",
    "first_batch": "first batch",
}
"""The phases of start-up in their order, and how a report words each."""
SYNCING = "(syncing)"
"""Stands for a stack's line while a rank waits for the others: in the backward pass, or in a collective."""


@dataclass(frozen=True)
class Spread:
    """The distribution of a time over a loop's steps."""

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
    """One loop's timings."""

    steps: int
    samples: int = 0
    wall_s: float
    data_s: float
    data_fraction: float
    samples_per_sec: float = 0.0
    epochs: int = 0
    epoch_start_s: float = 0.0
    """The waits for each epoch's first batch, added up. `first_batch_s` is the very first of them."""
    data_time: Spread
    step_time: Spread
    first_batch_s: float = 0.0
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def later_wait_s(self) -> float:
        """The mean wait for a batch after the first one, or 0 if there was none."""
        return (self.data_s - self.first_batch_s) / (self.steps - 1) if self.steps > 1 else 0.0

    @property
    def startup_wait_s(self) -> float:
        """How much longer the first batch took than the others. It counts as start-up, not as a wait for data."""
        return max(self.first_batch_s - self.later_wait_s, 0.0) if self.steps > 1 else 0.0


@dataclass(frozen=True)
class Site:
    """A line of the user's code, and the time that was spent on it."""

    stage: str
    where: str | None = None
    call: str | None = None
    caller: str | None = None
    """The line that called the function of `where`. `call` is the library call beneath `where`."""
    in_worker: bool = False
    starts_epoch: bool = False
    cpu_s: float = 0.0
    blocked_s: float = 0.0
    queued_s: float = 0.0
    decoder: str | None = None
    inside: str | None = None
    """The deepest library function beneath `call`."""
    installed: bool = False
    """Whether `where` is in a library, since the stack had no code of the user's."""
    transform: str | None = None
    random: bool = False
    """Whether it draws random numbers, or comes after a transform that does. Its result then cannot be cached."""
    late_or_enlarging: bool = False
    """Whether it is a resize that follows another transform, which the decode cache does not keep."""
    kernel: str | None = None
    """The kernel of `--fast` that would replace the running function."""

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.blocked_s + self.queued_s


@dataclass(frozen=True)
class SlowSample:
    """A sample of the dataset that took long to load, and the line where it did."""

    index: int | str
    load_s: float
    site: Site


@dataclass(frozen=True)
class Workers:
    """A loop's worker processes, as measured from inside them."""

    count: int = 0
    started: int = 0
    start_s: float = 0.0
    threads: int = 1
    on_one_core: bool = False
    memory_growth_bytes: int = 0
    copied_bytes: int = 0
    """The part of one worker's growth that is copies of the main process's pages."""


@dataclass(frozen=True)
class TransformCost:
    """One step of a transform pipeline, and the time that all its calls took."""

    name: str
    total_s: float
    random: bool = False
    cacheable: bool = False


@dataclass(frozen=True)
class LoaderFacts:
    """What kind of dataset a loop reads, and how many batches make an epoch."""

    batches: int = 0
    dataset: str = ""
    libraries: list[str] = field(default_factory=list)
    iterable: bool = False
    splits_itself: bool = False
    """Whether it is a stream of a library that gives each worker its own part."""
    shards: int = 0
    persistent: bool = False
    repeatable: bool = False
    """Whether `CachedDataset` can wrap the dataset as it is."""
    edited: bool = False
    """Whether the script changed the dataset between passes."""


@dataclass(frozen=True)
class Competition:
    """How many of this process's cores other programs took, on average, and some of those that were running."""

    cores: float = 0.0
    processes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BatchFacts:
    """The tensors in a loop's first batch, and the type of the largest."""

    tensors: int = 0
    bytes: int = 0
    dtype: str = ""


@dataclass(frozen=True)
class Profile:
    """Where one loop's batches were loaded, from sampled stacks."""

    stacks: int = 0
    sites: list[Site] = field(default_factory=list)
    sample_s: float = 0.0
    slow_s: float = 0.0
    """The time in all slow samples. `sample_s` is the mean of the others."""
    slow_samples: list[SlowSample] = field(default_factory=list)
    iterable: bool = False
    workers: Workers = field(default_factory=Workers)
    cached: bool = False
    length: int = 0
    decoded_bytes: int = 0
    """Of the pictures that Pillow decodes for one sample."""
    datamodule: str = ""
    batch_size: int = 0
    step_cores: float = 0.0
    """The cores that the main process keeps busy outside its waits."""
    loader: LoaderFacts = field(default_factory=LoaderFacts)
    batch: BatchFacts = field(default_factory=BatchFacts)
    transforms: list[TransformCost] = field(default_factory=list)
    flame: dict[str, float] = field(default_factory=dict)
    """Seconds by call path, with a `;` between its functions."""
    parallel_cpu_s: float = 0.0
    """The CPU time of the loading's threads and child processes beyond one core's, which `sites` do not hold."""
    competition: Competition = field(default_factory=Competition)

    def samples_in(self, loop: LoopReport) -> int:
        """How many of the dataset's samples that loop took. A batch's own first dimension can be another count."""
        by_indices = 0 if self.iterable else loop.steps * self.batch_size
        return max(min(by_indices, loop.samples) or by_indices or loop.samples, 1)


@dataclass(frozen=True)
class DecodeCacheStats:
    """What a `DecodeCache` has done in one process and its workers, and the size of the whole cache."""

    hits: int = 0
    misses: int = 0
    bytes: int = 0
    saved_s: float = 0.0
    """The CPU time of the decodes that hits avoided, less that of all lookups."""
    fill_s: float = 0.0
    """The CPU time of writing entries."""
    full: bool = False


@dataclass(frozen=True)
class KernelStats:
    """The names of the kernels that ran in one process and its workers, and of those that turned themselves off."""

    ran: list[str] = field(default_factory=list)
    turned_off: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SampleCacheStats:
    """What one `CachedDataset` has done during a run, in one process and its workers."""

    dataset: str
    hits: int
    misses: int
    saved_s: float
    """The loading that hits avoided, or 0 if no load was timed."""


@dataclass(frozen=True)
class Phase:
    """What one phase of start-up used, and at which lines."""

    cpu_s: float = 0.0
    read_bytes: int = 0
    sites: list[Site] = field(default_factory=list)


@dataclass(frozen=True)
class Startup:
    """The time from the start of Python to the first step, by phase."""

    total_s: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    details: dict[str, Phase] = field(default_factory=dict)
