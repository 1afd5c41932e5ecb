"""The dataset as a worker or a probe has it."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dataperf.compat import lightning
from lightning_dataperf.compat.torch import set_worker_info
from lightning_dataperf.introspect.arrays import array_cells
from lightning_dataperf.introspect.watch import Watch
from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.executors.messages import Effects, Ready, Unsupported
from lightning_dataperf.loader.fetch import Fetcher, Loaded, OnSample
from lightning_dataperf.loader.placement import needs_a_worker
from lightning_dataperf.loader.seeds import OPENCV, BatchSeed, key_digest, name_generators, seed_opencv
from lightning_dataperf.loader.transport.collate import Allocate
from lightning_dataperf.process.side_effects import Forbidden, SideEffectGuard
from lightning_dataperf.util import generators
from lightning_dataperf.util.generators import NAMED

_THOROUGH_LOADS = 2


@dataclasses.dataclass
class WorkerSetup:
    """What every worker of a pass starts from. It travels whole, since a `worker_init_fn` may refer to the dataset."""

    fetcher: Fetcher
    held: dict[str, Any]
    """The dataset's generators, by the names that the pass knows them by."""
    worker_init_fn: Callable[[int], None] | None
    users_workers: int
    base_seed: int
    settings: dict[str, str]
    """What the dataset's code read in the main process, and must read in a new one too."""
    needs_a_worker: bool

    @classmethod
    def of(cls, loader: DataLoader[Any], fetcher: Fetcher, named: dict[str, Any], base_seed: int) -> "WorkerSetup":
        held = {name: generator for name, generator in named.items() if name not in NAMED}
        initialise = None if lightning.seeds_only(loader.worker_init_fn) else loader.worker_init_fn
        # With no workers of its own, the script has never had to give the same results when a worker imports it.
        settings = {} if loader.num_workers else fetcher.scan.settings
        return cls(
            fetcher, held, initialise, loader.num_workers, base_seed, settings, needs_a_worker(loader, fetcher.scan)
        )


class DatasetCopy:
    """Sets this process up as a stock worker is, and reports what each load did to it."""

    def __init__(self, setup: WorkerSetup, worker_id: int, forked: bool, probing: bool) -> None:
        """A load that the stock loader would not have made in a worker may write no file, and may not use CUDA."""
        self.fetcher, self.loads, self.has_changed = setup.fetcher, 0, False
        self._setup, self._id, self._forked = setup, worker_id, forked
        self._named = self._find_generators(NAMED | setup.held, replace=not forked)
        self._guard = SideEffectGuard(prints=not probing) if probing or not setup.users_workers else None
        self._watch = Watch(())
        self._opencv_draws: _OpenCvDraws | None = None

    def initialise(self) -> Ready | Failure | Unsupported:
        setup, states = self._setup, dict[str, str]()
        for name, value in setup.settings.items():
            if not self._forked and self.fetcher.scan.settings.get(name) != value:
                return Unsupported(f"`{name}` has another value in a new process")
        self._set_worker_info(setup.base_seed + self._id)
        if setup.worker_init_fn is not None:
            try:
                with self._guard or contextlib.nullcontext():
                    states = self._run_worker_init_fn(setup.worker_init_fn)
            except (Exception, Forbidden) as error:
                if not (self._guard and self._guard.forbidden):
                    return Failure.of(error)
            if self._guard and self._guard.forbidden:
                return Unsupported(f"`worker_init_fn` {self._guard.forbidden}")
        scan = self.fetcher.scan
        cells = [cell for cell in scan.cells if not (self._forked and cell.copies_pages)]
        self._watch = Watch([*cells, *array_cells(scan.arrays, self._forked)])
        self._watch.accept_library_changes()  # Our own, to the environment.
        if not setup.users_workers and "cv2" in sys.modules:
            self._opencv_draws = _OpenCvDraws()
        return Ready(states)

    def load(
        self, indices: Any, seed: BatchSeed, allocate: Allocate, on_sample: OnSample | None = None
    ) -> tuple[Loaded, list[str], Effects]:
        """The batch, the names of the generators that it drew from, and what else it did."""
        if self.fetcher.only_indexes:
            return self.fetcher.load(indices, allocate, on_sample), [], Effects()
        seed.apply(self._named, keep_initial_seed=not self._setup.users_workers)
        if self._setup.users_workers:
            seed_opencv(seed.digest(OPENCV))
            self._set_worker_info(int.from_bytes(seed.digest("torch")[:8], "little") >> 1)
        before = generators.fingerprints(self._named)
        with self._opencv_draws or contextlib.nullcontext():
            loaded = self._guarded_load(indices, allocate, on_sample)
        drew_from = generators.drawn_from(self._named, before)
        if self._opencv_draws and self._opencv_draws.drew:
            drew_from.append(OPENCV)
        self.loads += 1
        return loaded, drew_from, self._effects()

    def _guarded_load(self, indices: Any, allocate: Allocate, on_sample: OnSample | None) -> Loaded:
        if self._guard is None:
            return self.fetcher.load(indices, allocate, on_sample)
        try:
            with self._guard:
                return self.fetcher.load(indices, allocate, on_sample)
        except (Forbidden, SystemExit, KeyboardInterrupt) as error:  # The main process will raise the user's own.
            return Loaded(None, RuntimeError(repr(error)))

    def _effects(self) -> Effects:
        changes = self._watch.changes(thorough=self.loads <= _THOROUGH_LOADS)
        self.has_changed |= any(each.own for each in changes)
        # Each stock worker sets itself up on first use, and any process may open a file for itself.
        sets_up = self._setup.users_workers > 0 and self.loads == 1
        return Effects(
            next((each.label for each in changes if each.own and not (each.opened or sets_up)), None),
            any(not each.own for each in changes),
            next((each.label for each in changes if each.made_generator), None),
            *((self._guard.forbidden, self._guard.files_read) if self._guard else (None, ())),
        )

    def _run_worker_init_fn(self, worker_init_fn: Callable[[int], None]) -> dict[str, str]:
        seed, with_workers = self._setup.base_seed + self._id, self._setup.users_workers > 0
        saved = generators.save_all([])
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        unseeded = _next_opencv_number(key_digest(seed))
        before = generators.fingerprints(self._named)
        seed_opencv(key_digest(seed))
        worker_init_fn(self._id)
        seeded, opencv = generators.drawn_from(self._named, before), _next_opencv_number()
        self.fetcher = self.fetcher.refreshed()
        self._named = self._find_generators(self._named, replace=not with_workers)
        if not with_workers:  # The stock loader would never have called it.
            generators.restore_all(saved)
        seeded += self._named.keys() - before.keys()
        states = {name: generators.digest(each) for name, each in self._named.items() if name in seeded}
        return states | ({OPENCV: f"{OPENCV} {opencv}"} if opencv != unseeded else {})

    def _find_generators(self, known: dict[str, Any], replace: bool) -> dict[str, Any]:
        """With `replace`, a new one takes the name of one that is gone, as a module's own does that of its pickle."""
        found = self.fetcher.scan.generators
        if replace:
            known_ids, found_ids = set(map(id, known.values())), set(map(id, found))
            gone = [name for name, each in known.items() if name not in NAMED and id(each) not in found_ids]
            known = known | dict(zip(gone, (each for each in found if id(each) not in known_ids), strict=False))
        return name_generators(found, known)

    def _set_worker_info(self, seed: int) -> None:
        set_worker_info(self._id, max(self._setup.users_workers, self._id + 1), seed, self.fetcher.dataset)


class _OpenCvDraws:
    """Notices a load that draws from OpenCV's generator without seeding it first, as Albumentations does."""

    def __init__(self) -> None:
        cv2 = sys.modules["cv2"]
        self.drew, self._first_number, self._seed = False, _next_opencv_number(bytes(4)), cv2.setRNGSeed
        self._seeded = False
        vars(cv2)["setRNGSeed"] = self._note_seed

    def __enter__(self) -> None:
        self._seed(0)
        self._seeded = False

    def __exit__(self, *exception: object) -> None:
        self.drew = not self._seeded and _next_opencv_number() != self._first_number

    def _note_seed(self, seed: int) -> None:
        self._seeded = True
        self._seed(seed)


def _next_opencv_number(seed: bytes | None = None) -> float | None:
    if seed is not None:
        seed_opencv(seed)
    return sys.modules["cv2"].randu(np.zeros(1), 0, 1).item() if "cv2" in sys.modules else None
