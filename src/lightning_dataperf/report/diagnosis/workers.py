"""Findings about the worker processes: their cores, their threads and their memory."""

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
    step = "Give the job more cores, as with Slurm's `--cpus-per-task`."
    if case.report.cores > 1:
        step = (
            "Call `os.sched_setaffinity(0, range(os.cpu_count()))` in a `worker_init_fn`. "
            "Something narrowed the workers' affinity, often `OMP_PROC_BIND`."
        )
    lost_s = computing_s * (1 - 1 / min(max(workers.count, 2), machine))
    evidence = {"workers": workers.count, "machine_cores": machine}
    return [in_loop(case, "one_core", verdict, site, detail, step, lost_s, evidence=evidence)]


def thread_oversubscription(case: LoopCase, site: Site, computing_s: float) -> list[Finding]:
    workers, cores = case.profile.workers, case.report.cores
    if workers.threads < 2 or workers.count * workers.threads <= cores:
        return []
    verdict = f"Each {case.name} worker runs {workers.threads} busy threads {wording.during(site)}"
    detail = f"{workers.count * workers.threads} threads compete for {wording.cores(cores)}."
    place = f"{site.where} {site.call} {site.inside}".lower()
    lost_s = computing_s * (1 - cores / (workers.count * workers.threads))
    # OpenMP's threads spin as they wait for each other, so there the loss can be nearly all of the time.
    step, most_s = "start the script with `OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1`", computing_s
    if "cv2" in place or "albumentations" in place:
        step, most_s = "call `cv2.setNumThreads(0)` before the loop", lost_s
    elif "tokeniz" in place:
        step, most_s = "start the script with `TOKENIZERS_PARALLELISM=false`", lost_s
    more = {"max_gain_s": most_s, "evidence": {"workers": workers.count, "threads": workers.threads, "cores": cores}}
    step = f"Give each worker one thread: {step}."
    return [in_loop(case, "thread_oversubscription", verdict, site, detail, step, lost_s, **more)]


def memory(case: LoopCase) -> list[Finding]:
    """Growing workers cause no wait, but they can run out of memory, and they limit the worker count."""
    workers = case.profile.workers
    if not workers.memory_growth_bytes or case.loop.steps < _MIN_BATCHES_PER_WORKER * workers.started:
        return []
    verdict = f"A {case.name} worker's own memory grew steadily, by {size(workers.memory_growth_bytes)}"
    detail = f"That is {size(workers.memory_growth_bytes * workers.count)} for {count(workers.count, 'worker')}."
    if workers.copied_bytes > workers.memory_growth_bytes / 2:
        detail += " It is pages of the main process, copied as Python objects on them are read."
        step = "Keep the dataset's large lists and dicts as NumPy or Arrow arrays, which workers share."
    else:
        detail += " It is memory that loading allocates and keeps."
        step = "Look for a cache or list in the dataset that grows, and bound it: each worker fills its own."
    evidence = {"growth_bytes": workers.memory_growth_bytes, "copied_bytes": workers.copied_bytes}
    return [in_loop(case, "worker_memory", verdict, None, detail, step, 0.0, evidence=evidence)]
