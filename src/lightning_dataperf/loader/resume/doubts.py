"""Why a resumed loader may not draw what the run that never stopped would have."""

import sys
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_dataperf.compat import accelerate
from lightning_dataperf.compat.torch import plain_copy
from lightning_dataperf.loader import wrappers
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.planned import PlannedLoader
from lightning_dataperf.loader.safety.check import Check
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.tuning.tuner import Tuner
from lightning_dataperf.util.generators import NAMED

ORDER = "its samples may come in another order"
AUGMENTATION = "its samples come in the same order, and may be augmented differently"


def find(
    loader: Any, tuner: Tuner | None, saved: Mapping[str, Any], now: Mapping[str, Any], indices: Any
) -> str | None:
    """The first doubt, from the settings and from checking the dataset. `indices` are a batch's that may be loaded."""
    inner = next(iter(wrappers.inner_loaders(loader)), None)
    if inner is None or isinstance(inner, PlannedLoader):
        return None
    stock_workers, is_stream = inner.num_workers and not now["seeded"], isinstance(inner.dataset, IterableDataset)
    if stock_workers and not getattr(inner, "in_order", True):
        return f"{ORDER}, because with `in_order=False` that depends on which worker is quicker"
    if type(inner).__len__ is not DataLoader.__len__ and now["passes"] > 1 and not accelerate.keeps_own_state(loader):
        return f"{ORDER}, if {type(inner).__name__} takes all its epochs from one iterator"
    cause = None
    follows_a_seed = tuner is not None and tuner.seeds.seed is not None
    if saved["seeded"] is not None and saved["seeded"] != bool(now["seeded"]):
        cause = f"the checkpoint was saved {'with' if saved['seeded'] else 'without'} the tuner's seeding"
    elif now["seeded"] and any(
        "format" not in each and (each["origins"] or not follows_a_seed) for each in saved["seeds"]
    ):
        cause = "the checkpoint is from release 0.4.0, which seeded batches in another way"
    elif now["seeded"] and bool(saved["workers"]) != bool(now["workers"]) and not follows_a_seed:
        cause = f"it had `num_workers={saved['workers']}`. That shows from the next pass on"
    elif not now["seeded"] and saved["workers"] != now["workers"]:
        cause = f"it had `num_workers={saved['workers']}`, and each worker has its own random numbers"
    elif stock_workers and accelerate.keeps_own_state(loader):
        cause = f"{type(loader).__name__} restores its own position, and its workers' random numbers begin afresh"
    elif stock_workers and inner.persistent_workers and now["passes"] > 1:
        cause = "persistent workers keep their random state to themselves. Add `WorkerTuner`, or turn them off"
    if is_stream:
        return cause and f"{ORDER} and may be augmented differently, because {cause}"
    evidence, change = _check(inner, tuner, indices)
    if evidence is not None:
        cause = cause if evidence.draws or not evidence.checked else None
        if evidence.unprovable:
            cause = f"`{min(evidence.unprovable)}` comes from random numbers that no seed decides"
        elif evidence.repeats:
            cause = evidence.obstacle
        elif change:
            cause = f"loading changes `{change}`, which the checkpoint does not hold"
    return cause and f"{AUGMENTATION}, because {cause}"


def _check(loader: DataLoader[Any], tuner: Tuner | None, indices: Any) -> tuple[Evidence | None, str | None]:
    """What the check shows, unless it may not run, and what loading changes in the main process."""
    if tuner is not None and (tuner.evidence.checked or tuner.evidence.repeats):
        return tuner.evidence, None
    fetcher = Fetcher.of(loader)
    scan, evidence = fetcher.scan, Evidence()
    if scan.only_indexes:
        return Evidence(checked=True), None
    refused = scan.iterator or scan.unshareable or scan.shared or (tuner is not None and tuner.max_workers == 0)
    if refused or sys.platform == "win32" or wrappers.has_own_context(loader):
        return evidence, None if loader.num_workers else scan.iterator
    if not loader.num_workers:  # It never calls its `worker_init_fn`, which may give the dataset other generators.
        loader = plain_copy(loader)
        loader.worker_init_fn = None
    check = Check(loader, fetcher, NAMED, evidence)
    check.run([indices if indices is not None else 0 if loader.batch_sampler is None else [0]])
    return evidence, check.change
