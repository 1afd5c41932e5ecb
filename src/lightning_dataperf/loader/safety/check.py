"""The check: whether a sample depends on its index and its seed alone.

Two probes load the same samples with the same seeds, in opposite orders. If any leaf differs, a third repeats the
first one's loads. What differs between those two as well is fresh entropy, and the rest is hidden state.
"""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dataperf.loader.executors.base import NoWorkers, WorkersHang
from lightning_dataperf.loader.executors.dataset_copy import WorkerSetup
from lightning_dataperf.loader.executors.failure import Failure
from lightning_dataperf.loader.executors.launchers import ChildProcess, Launcher, make_launcher
from lightning_dataperf.loader.executors.messages import Ready, Unsupported
from lightning_dataperf.loader.executors.processes import POLL_S
from lightning_dataperf.loader.fetch import Fetcher
from lightning_dataperf.loader.safety import leaves
from lightning_dataperf.loader.safety.evidence import Evidence
from lightning_dataperf.loader.safety.probe import ProbeLoad, ProbeResult, run_probe
from lightning_dataperf.loader.seeds import OPENCV, BatchSeed, name_generators
from lightning_dataperf.loader.transport import channel
from lightning_dataperf.loader.transport.packing import pack
from lightning_dataperf.measure import labels
from lightning_dataperf.process import child

TIME_LIMIT_S = 0.1
"""For the samples of each of its two parts: the probes' own, and those of the main process's batch."""
_PATIENCE_S = 120.0  # For one load. The hang detector answers within seconds where it works.
_MAX_ROUNDS = 8
_CACHED_SHARE, _WORTH_CACHING_S = 0.25, 0.0005
_REFERENCE = -1


class Reference(NamedTuple):
    """A batch that the main process has loaded for the loop."""

    indices: Any
    seed: BatchSeed
    digests: leaves.LoadDigests


@dataclasses.dataclass(eq=False)
class _Probe:
    """The main process's record of one probe."""

    process: ChildProcess
    ready: bool = False
    made: Sequence[str] = ()
    """The generators that `worker_init_fn` seeded or made."""
    history: list[tuple[int, ProbeResult]] = dataclasses.field(default_factory=list)
    """The number and result of each load."""
    waiting_for: int | None = None


@labels.stage("dataperf")
class Check:
    """Its processes start at `ready` or `run`, and end with `run`, which writes what it finds into `evidence`."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, named: dict[str, Any], evidence: Evidence) -> None:
        self._loader, self._fetcher, self._evidence = loader, fetcher, evidence
        self._named = name_generators(fetcher.scan.generators, named)
        self._launcher: Launcher | None = None
        self._probes: list[_Probe] = []
        self._loads: dict[int, tuple[int, ProbeLoad]] = {}
        """By number, each with the number of its sample."""
        self.change: str | None = None
        """What loading changed in the user's own objects, in a loader with no workers. That leaves no verdict."""
        self.differs_from_main: str | None = None

    def ready(self) -> bool:
        """Whether `run` would not have to wait for new processes to import the script, or for `worker_init_fn`."""
        try:
            self._start()
            self._receive(0.0)
        except NoWorkers as error:
            self._evidence.found_refusal(error)
            self.close()
        at_once = self._launcher is None or (self._launcher.forks and self._loader.worker_init_fn is None)
        return at_once or all(each.ready for each in self._probes)

    def run(self, batches: Sequence[Any], reference: Reference | None = None) -> None:
        """`batches` holds indices to take samples from."""
        try:
            if self._evidence.obstacle is None:
                self._start()
                self._load_all(_samples(batches, self._fetcher.batched), reference)
                self._conclude(reference)
        except NoWorkers as error:
            self._evidence.found_refusal(error)
        finally:
            self.close()

    def close(self) -> None:
        with child.ctrl_c_held():
            if self._launcher is not None:
                for each in self._probes:
                    self._launcher.kill(each.process)  # It may not write, so nothing is left half done.
                self._launcher.close()
                self._launcher = None

    def _start(self) -> None:
        if self._launcher is None and not self._probes:
            setup = WorkerSetup.of(self._loader, self._fetcher, self._named, base_seed=0)
            self._launcher = make_launcher(self._loader.multiprocessing_context, setup, None)
            for worker_id in (0, max(self._loader.num_workers - 1, 1)):
                self._add_probe(worker_id)

    def _add_probe(self, worker_id: int) -> _Probe:
        assert self._launcher is not None
        self._probes.append(_Probe(self._launcher.start(run_probe, worker_id)))
        return self._probes[-1]

    def _load_all(self, samples: list[Any], reference: Reference | None) -> None:
        """The first round has two loads. The others load two samples twice each, to show a draw that a memo keeps."""
        first, second = self._probes
        self._wait()
        keys = {name: ("check", name) for name in (*self._named, *first.made, OPENCV)}
        if reference is not None:
            indices, digests = reference.indices, reference.digests
            indices = indices if digests.whole else list(itertools.islice(indices, digests.samples))
            self._loads[_REFERENCE] = (_REFERENCE, ProbeLoad(pack(indices), reference.seed))
            self._load((first, _REFERENCE))
        if self._evidence.checked and reference is not None:
            return
        deadline, numbers = time.monotonic() + TIME_LIMIT_S, itertools.count()
        for round_number in range(_MAX_ROUNDS):
            loads = list(itertools.islice(numbers, 4 if round_number else 2))
            for number in loads:
                sample = (2 * round_number + number % 2) % len(samples)
                load = ProbeLoad(pack(samples[sample]), BatchSeed(keys, number), keep=number == 1)
                self._loads[number] = (sample, load)
            for one, other in zip(loads, reversed(loads), strict=True):
                self._load((first, one), (second, other))
            if time.monotonic() > deadline:
                break
        if not self._loader.num_workers or _differing([*first.history, *second.history]):
            self._load((first, 1))

    def _load(self, *loads: tuple[_Probe, int]) -> None:
        """Together, unless two processes would then be loading one sample."""
        together = len({self._loads[number][0] for _, number in loads}) == len(loads)
        for probe, number in loads:
            probe.waiting_for = number
            probe.process.channel.send(self._loads[number][1])
            if not together:
                self._wait()
        self._wait()

    def _wait(self) -> None:
        began, detectors = time.monotonic(), dict[int, child.HangDetector]()
        while busy := [each for each in self._probes if not each.ready or each.waiting_for is not None]:
            if self._receive(POLL_S):
                continue
            for pid in filter(None, (each.process.pid for each in busy)):
                if detectors.setdefault(pid, child.HangDetector(pid)).hangs():
                    raise WorkersHang(child.HANG_REASON)
            if time.monotonic() - began > (patience_s := self._loader.timeout or _PATIENCE_S):
                raise NoWorkers(f"a sample did not load in a worker within {patience_s:g} s")

    def _receive(self, timeout_s: float) -> bool:
        if self._launcher is None:
            return False
        if not (readable := channel.wait([each.process.channel for each in self._probes], timeout_s)):
            self._launcher.poll()
        for probe in self._probes:
            for message in probe.process.channel.receive():
                self._on_message(probe, message)
            if probe.process.channel.closed or probe.process.exit_code is not None:
                raise NoWorkers("a worker died as it loaded the samples that we tried")
        return bool(readable)

    def _on_message(self, probe: _Probe, message: Ready | ProbeResult | Failure | Unsupported) -> None:
        if isinstance(message, Ready):
            probe.ready, probe.made = True, list(message.states)
        elif isinstance(message, Failure):
            raise NoWorkers(f"`worker_init_fn` failed in a worker ({message.summary})")
        elif isinstance(message, Unsupported):
            raise NoWorkers(message.reason)
        elif message.effects.forbidden:
            raise NoWorkers(f"loading {message.effects.forbidden}")
        elif message.cannot_leave:
            raise NoWorkers(message.cannot_leave)
        elif probe.waiting_for is not None:
            probe.history.append((probe.waiting_for, message))
            probe.waiting_for = None

    def _conclude(self, reference: Reference | None) -> None:
        evidence, (first, second) = self._evidence, self._probes
        results = [result for _, result in (*first.history, *second.history)]
        evidence.draws |= any(result.drew_from for result in results)
        change = next(filter(None, (result.effects.changed for result in results)), None)
        if lazy := next(filter(None, (result.effects.made_generator for result in results)), None):
            evidence.found_lazy_generator(lazy)
        elif change and self._loader.num_workers:
            evidence.found_change(change)
        elif change:
            self.change = change
        elif error := (
            first.history[0][1].error if reference else all(each.error for each in results) and results[0].error
        ):
            where = "and the main process did not" if reference else "for each sample that we tried"
            evidence.obstacle = f"a worker raised {error.rstrip('.')}, {where}"
        else:
            self._compare(first, second, reference)

    def _compare(self, first: _Probe, second: _Probe, reference: Reference | None) -> None:
        evidence, from_main = self._evidence, set[str]()
        hidden = _differing([*first.history, *second.history])
        if reference is not None:
            from_main = leaves.differing(reference.digests.leaves, first.history[0][1].leaves)
            from_main = {path for path in from_main if reference.digests.whole or path.startswith("sample")}
        if (hidden | from_main) - evidence.unprovable:
            twin = self._add_probe(0)
            for number, _ in first.history:
                self._load((twin, number))
            fresh = set[str]().union(*map(_differing, zip(first.history, twin.history, strict=True)))
            if any(result.effects.changed_a_library for _, result in first.history):
                fresh -= _differing(first.history)  # Entropy could hide that state. A process id cannot.
            evidence.unprovable |= fresh
            seen = {path for number, result in first.history if number != _REFERENCE for path in result.leaves}
            evidence.unprovable_patterns |= leaves.in_any_batch(fresh, seen or first.history[0][1].leaves)
        if hidden := hidden - evidence.unprovable:
            evidence.found_hidden_state(min(hidden, key=lambda path: (path.startswith("batch"), path)))
        elif not self._loader.num_workers and (own := first.history[-1][1].datasets_own):
            evidence.obstacle = f"`{own}` is the dataset's own object, and a worker would give the loop a copy"
        elif not self._loader.num_workers and any(OPENCV in result.drew_from for _, result in first.history):
            evidence.obstacle = "it draws from OpenCV's generator, which workers cannot follow. Pass `num_workers=1`"
        else:
            evidence.keeps_a_cache |= not evidence.checked and self._keeps_a_cache(first, second)
            evidence.checked, self.differs_from_main = True, min(from_main - evidence.unprovable, default=None)
            evidence.matches_main |= reference is not None and self.differs_from_main is None

    def _keeps_a_cache(self, first: _Probe, second: _Probe) -> bool:
        """The first probe's last load repeats an early sample, after others that would have emptied a small buffer."""
        cold_s = {self._loads[number][0]: result.cpu_s for number, result in first.history[::-1] if number >= 0}
        if len(cold_s) < 4 or first.history[-1][0] != 1:
            return False
        # That the second probe too was slow for that sample shows that the cache is not outside the process.
        usual_s = min(statistics.median(cold_s.values()), cold_s[1], second.history[0][1].cpu_s)
        return usual_s > _WORTH_CACHING_S and first.history[-1][1].cpu_s < _CACHED_SHARE * usual_s


def _samples(batches: Sequence[Any], batched: bool) -> list[Any]:
    """Batches of one sample each, where the indices can be divided."""
    found: list[Any] = []
    for indices in batches:
        divides = batched and isinstance(indices, (list, tuple, range, np.ndarray, torch.Tensor))
        found += [indices[at : at + 1] for at in range(min(len(indices), 2 * _MAX_ROUNDS))] if divides else [indices]
    return found or list(batches)


def _differing(history: Iterable[tuple[int, ProbeResult]]) -> set[str]:
    """The leaves that differ between any loads of one sample with one seed."""
    first: dict[int, leaves.Leaves] = {}
    found: set[str] = set()
    for number, result in history:
        found |= leaves.differing(first.setdefault(number, result.leaves), result.leaves)
    return found
