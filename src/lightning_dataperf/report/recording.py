"""Collecting a run's timings and stack samples into a report, for the monitor and for `dataperf run`."""

import json
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, replace

import msgspec

from lightning_dataperf.measure.records import Startup
from lightning_dataperf.measure.sampling.run_sampler import RunSampler, RunSamples, SampledLoop
from lightning_dataperf.measure.stats import LoopStats
from lightning_dataperf.process import host
from lightning_dataperf.process.rank_store import RankStore
from lightning_dataperf.report import files
from lightning_dataperf.report.diagnosis import ranks, startup
from lightning_dataperf.report.diagnosis.findings import findings
from lightning_dataperf.report.schema import Rank, Report
from lightning_dataperf.util.log import logger, warn_fallback

_FIRST_SAVE_S, _SAVE_EVERY_S = 5.0, 60.0
_OTHER_RANKS_TIMEOUT_S, _POLL_S = 3.0, 0.01


class Record:
    """A run's statistics and report file. It lasts from one call of a trainer, such as `fit`, to the next."""

    def __init__(self, trainer_token: str | None = None) -> None:
        self.trainer_token = trainer_token
        self.stats: dict[str, LoopStats] = {}
        self.evidence = RunSamples()
        self.startup = Startup()
        self.first_step = 0
        self.final = Report()
        self.path: str | None = None
        self._warned: set[str] = set()

    def claim(self, folder: str) -> str | None:
        try:
            return files.claim(folder)
        except Exception as error:
            self._warn("file", f"the report cannot be saved in {folder}; pass another `dirpath`", error)
            return None

    def save(self, report: Report) -> str | None:
        if self.path is None:
            return None
        path = files.for_rank(self.path, report.rank)
        try:
            files.save(report, path)
        except Exception as error:
            self._warn("file", f"the report cannot be saved as {path}; pass another `dirpath`", error)
            return None
        return path

    def diagnosis_failed(self, error: Exception) -> None:
        self._warn("diagnosis", "diagnosis failed, so the report has the timings but may lack their cause", error)

    def _warn(self, topic: str, consequence: str, error: Exception) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn_fallback(consequence, error)


class Recording:
    """Samples stacks while a `Record`'s loops run, and builds its report with the other ranks' summaries."""

    def __init__(
        self,
        record: Record,
        loops: dict[str, SampledLoop],
        current_loop: Callable[[], str | None],
        blank: Report,
        topic: str,
        local_ranks: int | None = None,
        sample_stacks: bool = True,
    ) -> None:
        """`blank` says whose report it is. `topic` must be the same on all ranks, and new for each recording."""
        self._record = record
        self._blank = replace(blank, cores=host.Host(local_ranks).cores(), machine_cores=host.machine_cores())
        self._watch: RunSampler | None = None
        self._gap_s, self._save_due = _FIRST_SAVE_S, time.monotonic() + _FIRST_SAVE_S
        self.rank_store: RankStore | None = None
        try:
            among_ranks = blank.world_size > 1
            if sample_stacks:
                self._watch = RunSampler(
                    record.evidence, loops, current_loop, self._blank.cores, among_ranks, record.diagnosis_failed
                )
            if among_ranks and host.rank_and_world_size()[1] > 1:
                self.rank_store = RankStore(topic)
        except Exception as error:
            record.diagnosis_failed(error)

    def save_is_due(self) -> bool:
        """Saving now and then leaves a report even if the run is killed."""
        if (now := time.monotonic()) < self._save_due:
            return False
        self._gap_s = min(2 * self._gap_s, _SAVE_EVERY_S)
        self._save_due = now + self._gap_s
        return True

    def stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()

    def report(self, **fields: object) -> Report:
        """This rank's, with `fields` of `Report` set."""
        record = self._record
        loops = {name: stats.report() for name, stats in record.stats.items() if stats.steps}
        report = replace(self._blank, loops=loops, startup=record.startup, first_step=record.first_step, **fields)  # type: ignore[arg-type]
        try:
            if self._watch is not None:
                report = replace(
                    report, profiles=self._watch.profiles({name: loop.steps for name, loop in loops.items()})
                )
            if first := next(iter(report.profiles.values()), None):
                report = replace(report, startup=startup.with_workers(report.startup, first))
            report = replace(report, findings=findings(report))
            if report.world_size > 1:
                steps, syncing = record.evidence.steps.copy(), record.evidence.syncing
                report = replace(report, ranks=[ranks.summarise(report, socket.gethostname(), steps, syncing)])
        except Exception as error:
            record.diagnosis_failed(error)
        return report

    def among_ranks(self, report: Report) -> Report:
        """Post this rank's summary. Rank 0 collects the others', and at a clean end waits briefly for them."""
        # After a failure the rank that hosts the store may be gone. Each rank's own file has the same figures.
        if self.rank_store is None or not report.ranks or report.status not in ("running", "finished"):
            return report
        try:
            if report.rank:
                self.rank_store.post(str(report.rank), json.dumps([report.status, asdict(report.ranks[0])]))
                return report
            return ranks.across(report, [*report.ranks, *self._read_other_ranks(self.rank_store, report)])
        except Exception as error:
            logger.debug("the ranks could not compare their figures", exc_info=error)
            return report

    def _read_other_ranks(self, rank_store: RankStore, report: Report) -> list[Rank]:
        names, deadline = list(map(str, range(1, report.world_size))), time.monotonic() + _OTHER_RANKS_TIMEOUT_S
        while True:
            posted = [json.loads(text) for text in rank_store.read(names).values()]
            done = sum(status == "finished" for status, _ in posted) == len(names)
            if done or report.status == "running" or time.monotonic() > deadline:
                return [msgspec.convert(rank, Rank) for _, rank in posted]
            time.sleep(_POLL_S)
