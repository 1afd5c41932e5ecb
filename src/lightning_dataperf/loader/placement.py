"""Where each loader's batches are loaded, and why."""

import enum
import sys
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import ITERATION_METHODS
from lightning_dataperf.introspect.scan import DatasetScan
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.util.log import count

HANG_ADVICE = 'To use workers, pass `multiprocessing_context="spawn"`, with `num_workers` at 1 or more.'


class Kind(enum.Enum):
    """The three placements. `docs/same-data.md` gives the promises of each."""

    ELASTIC = "elastic"
    """Our workers, as many as help. A loader that had none may load in the main process."""
    FIXED = "fixed"
    """The stock loader and the user's worker count, with our transport."""
    MAIN_PROCESS = "main process"


class Placement(NamedTuple):
    """A kind, why the loader has it, and what that means for the user."""

    kind: Kind
    reason: str = ""
    outcome: str = ""
    fix: str = ""
    """What must change before it can have workers, if raising `num_workers` is not enough."""


ELASTIC = Placement(
    Kind.ELASTIC,
    "its dataset is map-style, and we have found no state in it that workers would change",
    "The tuner chooses its worker count.",
)


def place(loader: Any, scan: DatasetScan | None, evidence: Evidence | None, max_workers: int | None) -> Placement:
    """From what is known so far. Without a `scan`, only the loader itself is judged."""
    evidence = evidence or Evidence()
    reason = (
        _loader_obstacle(loader) or (scan and dataset_obstacle(loader, scan, evidence.checked)) or evidence.obstacle
    )
    if not reason and max_workers == 0 and scan and needs_a_worker(loader, scan):
        reason = "`max_workers` is 0, and its dataset or `worker_init_fn` expects to run in a worker"
    if not reason:
        return ELASTIC
    forks = wrappers.is_dataloader(loader) and sys.platform != "win32" and not wrappers.has_own_context(loader)
    workers = loader.num_workers if forks else 0
    repeated = "Random numbers may have repeated so far. " if evidence.late else ""
    if not workers:
        return Placement(Kind.MAIN_PROCESS, reason, HANG_ADVICE if evidence.hangs else repeated, _fix(scan, evidence))
    if evidence.hangs and scan and not needs_a_worker(loader, scan):
        return Placement(Kind.MAIN_PROCESS, reason, f"It loads in the main process instead. {HANG_ADVICE}", HANG_ADVICE)
    outcome = f"{repeated}It keeps your {count(workers, 'worker')}, with faster transport."
    if evidence.repeats:
        outcome += (
            " As with the stock loader, each worker has its own copy of that state, so random numbers may repeat"
            " across workers and epochs. Seed that generator in a `worker_init_fn`, if you have not."
        )
    return Placement(Kind.FIXED, reason, f"{outcome} {HANG_ADVICE}" if evidence.hangs else outcome)


def _fix(scan: DatasetScan | None, evidence: Evidence) -> str:
    if scan and scan.iterator:
        return f"Replace the iterator `{scan.iterator}` by something that the index selects, so that workers can load."
    if scan and scan.unshareable:
        return f"Create what workers cannot share in a `worker_init_fn`, and pass `num_workers=1`: {scan.unshareable}."
    return HANG_ADVICE if evidence.hangs else ""


def needs_a_worker(loader: DataLoader[Any], scan: DatasetScan) -> bool:
    """Whether the user's code may count on running in a worker, as it always has."""
    initialises = loader.worker_init_fn is not None and not lightning.seeds_only(loader.worker_init_fn)
    return loader.num_workers > 0 and (initialises or "get_worker_info" in scan.names)


def _loader_obstacle(loader: Any) -> str | None:
    name = type(loader).__name__
    if not wrappers.is_dataloader(loader):
        return f"it is a {name}, not a torch DataLoader, and holds none"
    if wrappers.has_own_context(loader):
        return f"{name} starts its workers in a way of its own"
    if isinstance(loader.dataset, (IterableDataset, MapDataPipe)):
        return (
            "its dataset is an IterableDataset or a data pipe, whose samples depend on the worker count. If it waits "
            "for data, raise `num_workers`; a dataset of your own must first split itself with `get_worker_info()`"
        )
    if hasattr(loader, "state_dict") and not isinstance(loader, PlannedLoader):
        return f"{name} saves its own state, which holds for one worker count"
    for method in ITERATION_METHODS:
        if getattr(type(loader), method) is not getattr(DataLoader, method):
            return f"{name} has its own `{method}`"
    if sys.platform == "win32":
        return "our workers do not run on Windows"
    return None


def dataset_obstacle(loader: DataLoader[Any], scan: DatasetScan, checked: bool = False) -> str | None:
    if scan.iterator:
        return f"`{scan.iterator}` is an iterator, and each worker would run through its own copy"
    if scan.unshareable:
        advice = "create that inside a `worker_init_fn`" + ("" if loader.num_workers else " and pass `num_workers=1`")
        return f"{scan.unshareable}, which workers cannot share. If it is yours, {advice} to have it tuned"
    if scan.coordinates:
        return f"{scan.coordinates}, which may count on your number of workers"
    if scan.shared and not loader.num_workers:
        return f"{scan.shared}, so a batch that is loaded early could differ. Pass `num_workers=1` to have it tuned"
    if scan.shared and scan.library and not checked:  # Workers that do not fork move its tensors to shared memory.
        return f"{scan.shared}, so we cannot load a sample twice to check the code of `{scan.library}`"
    return None
