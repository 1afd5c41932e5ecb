"""Collecting a run's timings and stack samples into a report, for the monitor and for `dataperf run`."""

import json
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import msgspec

from lightning_dataperf.measure.clock import StepClock
from lightning_dataperf.measure.records import DecodeCacheStats, KernelStats, SampleCacheStats, Startup
from lightning_dataperf.measure.sampling.run_sampler import RunSampler, RunSamples
from lightning_dataperf.measure.sampling.sampler import can_sample
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.process import host
from lightning_dataperf.process.rank_store import RankStore
from lightning_dataperf.report import files, origin
from lightning_dataperf.report.diagnosis import ranks, startup
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.render import text
from lightning_dataperf.report.schema import Origin, Rank, Report
from lightning_dataperf.util.log import logger, printable, say, warn_fallback

_FIRST_SAVE_S, _SAVE_EVERY_S = 5.0, 60.0
_TELL_AFTER_S = 10.0  # The first save comes too soon to tell a lasting wait from warming up.
_OTHER_RANKS_TIMEOUT_S, _POLL_S = 3.0, 0.01


class RunHistory:
    """A run's statistics, stack samples and report file. It lasts over all the calls of one trainer, such as `fit`."""

    def __init__(self, trainer_token: str | None = None) -> None:
        self.trainer_token = trainer_token
        self.stats: dict[str, LoopStats] = {}
        self.samples = RunSamples()
        self.startup = Startup()
        self.first_step = self.planned_steps = 0
        self.framework = ""
        self.between_passes_s = 0.0
        self.origin: Origin | None = None
        self.final = Report()
        self.path: str | None = None
        self.counters: dict[str, Callable[[Any], int]] = {}
        """What counts the samples in a batch, by loop."""
        self.has_told_of_wait = False
        self._printed_steps: dict[str, int] = {}
        self._warned: set[str] = set()

    def summary(self, report: Report, path: str | None) -> str:
        """What to print as a call ends. One that only evaluates, as `test` after `fit`, adds a line for its loop."""
        before, self._printed_steps = self._printed_steps, {name: loop.steps for name, loop in report.loops.items()}
        new = [name for name, steps in self._printed_steps.items() if steps != before.get(name)]
        if before and new and "train" not in new and report.status == "finished":
            return "\n".join(f"[dataperf] {printable(_in_one_line(report, name, path))}" for name in new)
        return text.summary(report, path, {name: stats.recent_fraction() for name, stats in self.stats.items()})

    def claim(self, folder: str) -> str | None:
        try:
            return files.claim(folder)
        except Exception as error:
            self.warn_once("file", f"the report cannot be saved in {folder}; pass another `dirpath`", error)
            return None

    def diagnosis_failed(self, error: Exception) -> None:
        self.warn_once("diagnosis", "diagnosis failed, so the report has the timings but may lack their cause", error)

    def warn_once(self, topic: str, consequence: str, error: Exception) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn_fallback(consequence, error)


class Recording:
    """Samples stacks while a run's loops go on, and builds and saves its report with the other ranks' summaries."""

    def __init__(
        self,
        history: RunHistory,
        clocks: dict[str, StepClock],
        current_loop: Callable[[], str],
        base: Report,
        run_id: str,
        local_ranks: int | None = None,
        sample_stacks: bool = True,
    ) -> None:
        """`base` has the rank and the kind of clock. `run_id` is the same on all ranks, and new for each recording."""
        self.tuners: list[Any] = []
        """Each `WorkerTuner`, `TunedLoader` or the like whose decisions and placements go in the report."""
        self.decode_cache: Callable[[], DecodeCacheStats] | None = None
        self.kernels: Callable[[], KernelStats] | None = None
        self.sample_caches: Callable[[], list[SampleCacheStats]] = list
        self.rank_store: RankStore | None = None
        self._history, cores = history, host.Host(local_ranks).cores()
        self._base = replace(base, cores=cores, machine_cores=host.machine_cores())
        self._sampler: RunSampler | None = None
        self._gap_s, self._save_due = _FIRST_SAVE_S, time.monotonic() + _FIRST_SAVE_S
        self._tell_from = time.monotonic() + _TELL_AFTER_S
        has_ranks, fail = base.world_size > 1, history.diagnosis_failed
        try:
            history.origin = history.origin or origin.of_this_process()
            if sample_stacks and not can_sample():
                say("this Python has no GIL, so no stacks are sampled. To see the line, set PYTHON_GIL=1.", base.rank)
            elif sample_stacks:
                self._sampler = RunSampler(history.samples, clocks, history.stats, current_loop, cores, has_ranks, fail)
            if has_ranks and host.rank_and_world_size()[1] > 1:
                self.rank_store = RankStore(run_id)
        except Exception as error:
            fail(error)

    def stop(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()

    def use_device_clock(self) -> None:
        self._base = replace(self._base, clock="cuda")

    def save_is_due(self) -> bool:
        """Saving now and then leaves a report even if the run is killed."""
        if (now := time.monotonic()) < self._save_due:
            return False
        self._gap_s = min(2 * self._gap_s, _SAVE_EVERY_S)
        self._save_due = now + self._gap_s
        return True

    def save(self, status: str) -> tuple[Report, str | None]:
        """The report, with what the other ranks have posted, and its path if it could be saved."""
        report = self._history.final = self._with_other_ranks(self.report(status))
        if path := self._history.path and files.for_rank(self._history.path, report.rank):
            try:
                files.save(report, path)
            except Exception as error:
                self._history.warn_once("file", f"the report cannot be saved as {path}; pass another `dirpath`", error)
                path = None
        if status == "running" and not (report.rank or self._history.has_told_of_wait):
            self._tell_of_wait(report, path)
        return report, path

    def _tell_of_wait(self, report: Report, path: str | None) -> None:
        """Not of a wait that is fading, as when the tuner has just added workers."""
        loop, codes = report.main_loop, [finding.code for finding in report.findings]
        if time.monotonic() < self._tell_from or loop is None or "compute_bound" in codes:
            return
        lasts = self._history.stats[loop].recent_fraction() > report.loops[loop].data_fraction / 2
        if lasts and any(finding.loop == loop for finding in report.findings):
            self._history.has_told_of_wait = True
            say(_in_one_line(report, loop, path))

    def report(self, status: str) -> Report:
        """This rank's report so far."""
        history = self._history
        loops = {name: stats.report() for name, stats in history.stats.items() if stats.steps}
        decisions = [_renamed(decision) for tuner in self.tuners for decision in tuner.decisions]
        placements = [_renamed(placement) for tuner in self.tuners for placement in tuner._placements]
        report = replace(self._base, status=status, loops=loops, tuned=bool(self.tuners), decisions=decisions)
        report = replace(report, startup=history.startup, first_step=history.first_step, placements=placements)
        report = replace(report, planned_steps=history.planned_steps, framework=history.framework)
        report = replace(report, origin=history.origin or Origin(), between_passes_s=history.between_passes_s)
        try:
            report = replace(report, decode_cache=self.decode_cache() if self.decode_cache else None)
            report = replace(report, kernels=self.kernels() if self.kernels else None)
            report = replace(report, sample_caches=self.sample_caches())
            if self._sampler is not None:
                report = replace(report, profiles=self._sampler.profiles(loops))
            if first := next(iter(report.profiles.values()), None):
                report = replace(report, startup=startup.with_workers(report.startup, first))
            found = [each for each in findings(report) if each.code != "compute_bound" or not report.has_no_loader]
            report = replace(report, findings=found)
            if report.world_size > 1:
                summary = ranks.summarise(report, socket.gethostname(), history.samples.steps.copy())
                report = replace(report, ranks=[summary])
        except Exception as error:
            history.diagnosis_failed(error)
        return report

    def _with_other_ranks(self, report: Report) -> Report:
        """Post this rank's summary. Rank 0 collects the others', and at a clean end waits briefly for them."""
        # After a failure the rank that hosts the store may be gone. Each rank's own file has the same figures.
        if self.rank_store is None or not report.ranks or report.status not in ("running", "finished"):
            return report
        try:
            if report.rank:
                self.rank_store.post(str(report.rank), json.dumps([report.status, asdict(report.ranks[0])]))
                return report
            names, deadline = list(map(str, range(1, report.world_size))), time.monotonic() + _OTHER_RANKS_TIMEOUT_S
            while True:
                posted = [json.loads(each) for each in self.rank_store.read(names).values()]
                done = sum(status == "finished" for status, _ in posted) == len(names)
                if done or report.status == "running" or time.monotonic() > deadline:
                    return ranks.across(report, [*report.ranks, *(msgspec.convert(rank, Rank) for _, rank in posted)])
                time.sleep(_POLL_S)
        except Exception as error:
            logger.debug("the ranks could not compare their figures", exc_info=error)
            return report


def _in_one_line(report: Report, loop: str, path: str | None) -> str:
    parts = [f"So far, {loop} spends {report.loops[loop].data_fraction:.0%} of its time waiting for data."]
    if finding := next((each for each in report.findings if each.loop == loop), None):
        parts.append(f"Cause: {finding.code}" + (f", at {finding.where}." if finding.where else "."))
    return " ".join([*parts, f"For more, run `dataperf report {path}`."] if path else parts)


def _renamed(entry: Any) -> Any:
    """A `TunedLoader` calls itself "loader". In a script's report it is the one that trains."""
    return replace(entry, loader=entry.loader.replace("loader", "train", 1))
