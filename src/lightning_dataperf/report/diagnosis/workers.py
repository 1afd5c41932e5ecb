"""Findings about the worker processes: their cores, their threads and their memory."""

from typing import Any

from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import wording
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.diagnosis.statement import in_loop
from lightning_dataperf.report.schema import Finding
from lightning_dataperf.util.log import count, size

_MIN_BATCHES_PER_WORKER = 8
"""Over fewer, growth is a worker's warm-up."""


def one_core(case: LoopCase, site: Site, computing_s: float) -> list[Finding]:
    workers, machine = case.profile.workers, case.report.machine_cores
    if not workers.on_one_core or machine < 2:
        return []
    verdict = f"All {case.name} workers are confined to one core, and queue for it {wording.during(site)}"
    detail = f"That is {count(workers.count, 'worker')}, on a machine with {machine} cores."
    detail += (
        " The job itself has one." if case.report.cores <= 1 else " Their CPU affinity is narrower than the job's."
    )
    lost_s = computing_s * (1 - 1 / min(max(workers.count, 2), machine))
    evidence = {"workers": workers.count, "machine_cores": machine}
    return [in_loop(case, "one_core", verdict, site, detail, lost_s, evidence=evidence)]


def thread_oversubscription(case: LoopCase, site: Site, computing_s: float) -> list[Finding]:
    workers, cores = case.profile.workers, case.report.cores
    if workers.threads < 2 or workers.count * workers.threads <= cores:
        return []
    verdict = f"Each {case.name} worker runs {workers.threads} busy threads {wording.during(site)}"
    detail = f"{workers.count * workers.threads} threads compete for {wording.cores(cores)}."
    lost_s = computing_s * (1 - cores / (workers.count * workers.threads))
    # OpenMP's threads spin as they wait for each other, so there the loss can be nearly all of the time.
    evidence = {"workers": workers.count, "threads": workers.threads, "cores": cores}
    more: dict[str, Any] = {"max_gain_s": computing_s, "evidence": evidence}
    return [in_loop(case, "thread_oversubscription", verdict, site, detail, lost_s, **more)]


def memory(case: LoopCase) -> list[Finding]:
    """Growing workers cause no wait, but they can run out of memory, and they limit the worker count."""
    workers = case.profile.workers
    if not workers.memory_growth_bytes or case.loop.steps < _MIN_BATCHES_PER_WORKER * workers.started:
        return []
    verdict = f"A {case.name} worker's own memory grew steadily, by {size(workers.memory_growth_bytes)}"
    detail = f"That is {size(workers.memory_growth_bytes * workers.count)} for {count(workers.count, 'worker')}."
    if workers.copied_bytes > workers.memory_growth_bytes / 2:
        detail += " It is pages of the main process, copied as Python objects on them are read."
    else:
        detail += " It is memory that loading allocates and keeps."
    evidence = {"growth_bytes": workers.memory_growth_bytes, "copied_bytes": workers.copied_bytes}
    return [in_loop(case, "worker_memory", verdict, None, detail, 0.0, evidence=evidence)]
