"""A report's findings: whether it waits for data, and each cause of the wait."""

import itertools
import statistics
from typing import Any

from lightning_dataperf.measure.records import Site
from lightning_dataperf.measure.sampling.totals import DATASET_STAGES
from lightning_dataperf.report.diagnosis import advice, hotspots, wording
from lightning_dataperf.report.diagnosis.advice import HEALTHY_FRACTION, LoopCase
from lightning_dataperf.report.diagnosis.comparison import block_means
from lightning_dataperf.report.diagnosis.hotspots import Hotspot
from lightning_dataperf.report.diagnosis.startup import slow_startup
from lightning_dataperf.report.schema import Finding, Report
from lightning_dataperf.util.log import count, duration, size

_MIN_SECONDARY_SHARE = 0.15
_TRANSFER_STAGES = ("transfer", "transport")
_MIN_STACKS = 5
_SLOW_SHARE = 0.4
_LISTED_SAMPLES = 10
_SLOWING_FACTOR, _SLOWING_STEPS = 1.75, 16
_JUMP_SHARE = 0.9
_QUEUED_SHARE, _SECOND_HOTSPOT_SHARE, _BUSY_SHARE = 0.2, 0.25, 0.8


def findings(report: Report) -> list[Finding]:
    """Largest loss first."""
    cases = [LoopCase(name, report) for name, loop in report.loops.items() if loop.steps]
    wait_s = sum(case.loop.data_s - case.loop.startup_wait_s for case in cases)
    wall_s = report.wall_s - report.data_s + wait_s
    found = slow_startup(report) + [finding for case in cases for finding in _worker_memory(case)]
    if wait_s >= HEALTHY_FRACTION * wall_s > 0:
        waits = sorted((finding for case in cases for finding in _causes(case)), key=lambda each: -each.lost_s)
        least_s = max(_MIN_SECONDARY_SHARE * wait_s, HEALTHY_FRACTION / 2 * wall_s)
        found += waits[:1] + [finding for finding in waits[1:] if finding.lost_s >= least_s]
    elif cases:
        share = wait_s / (wall_s or 1)
        message = f"Data is not the bottleneck: once under way, the run waits for it {share:.0%} of the time."
        step = "Speed up the model, not the loader."
        found.append(Finding("compute_bound", message, step, evidence={"wait_s": wait_s}))
    return sorted(found, key=lambda finding: -finding.lost_s)


def _causes(case: LoopCase) -> list[Finding]:
    """Why one loop waited. Each cause takes its part of the wait, and the next one explains what is left."""
    found = []
    left_s = case.loop.data_s - case.loop.startup_wait_s
    if stall := _epoch_start(case, left_s):
        found.append(stall)
        left_s = max(left_s - stall.lost_s, 0.0)
    sampled = case.profile.stacks >= _MIN_STACKS
    sites = hotspots.steady_state_sites(case.profile, left_s, _workers_are_busy(case)) if sampled else []
    if pattern := _slow_samples(case, sites) or _slowing_down(case, sites, left_s):
        found.append(pattern)
        left_s = max(left_s - pattern.lost_s, 0.0)
        sites = hotspots.scaled(sites, left_s)
    moving = [site for site in sites if site.stage in _TRANSFER_STAGES]
    loading = [site for site in sites if site.stage not in (*_TRANSFER_STAGES, "workers")]
    asleep, computing = hotspots.asleep_and_computing(loading)
    for explain, part in ((_transfer, moving), (_blocking, asleep), (_computing, computing)):
        if (top := hotspots.hotspot(part)) and top.seconds:
            found += explain(case, part, top, left_s)
    if unexplained_s := hotspots.total(site for site in sites if site.stage == "workers") if sites else left_s:
        found.append(_unexplained(case, unexplained_s, in_workers=bool(sites)))
    return found


def _workers_are_busy(case: LoopCase) -> bool:
    working_s = hotspots.total(site for site in case.profile.sites if site.in_worker and site.stage != "transport")
    return working_s > _BUSY_SHARE * case.workers * case.loop.wall_s > 0


def _finding(
    case: LoopCase, code: str, message: str, step: str, lost_s: float, site: Site | None = None, **more: Any
) -> Finding:
    named = {"where": site.where, "call": site.call, "stage": site.stage} if site else {}
    return Finding(code, message, step, loop=case.name, lost_s=lost_s, **{"max_gain_s": lost_s, **named, **more})


def _batch_costs(case: LoopCase) -> tuple[str, dict[str, Any]]:
    """What loading one batch takes, as a sentence and as evidence."""
    cpu_s, blocked_s, queued_s = case.batch_cost()
    sentence = (
        f"A batch takes {duration(cpu_s)} of CPU and {duration(blocked_s)} asleep, "
        f"with {count(case.workers, 'worker')} on {wording.cores(case.report.cores)}."
    )
    if queued_s > cpu_s / 2 > blocked_s / 2:
        sentence += f" It also queues {duration(queued_s)} for a core, behind other workers, the step or other jobs."
    times = {"cpu_s_a_batch": cpu_s, "blocked_s_a_batch": blocked_s, "queued_s_a_batch": queued_s}
    return sentence, {**times, "workers": case.workers, "cores": case.report.cores, "stacks": case.profile.stacks}


def _epoch_start(case: LoopCase, wait_s: float) -> Finding | None:
    loop, profile = case.loop, case.profile
    restarts = profile.workers.started > profile.workers.count
    if loop.epochs < 2:
        return None
    if loop.steps == loop.epochs:
        return _start_in_each_step(case, wait_s) if restarts else None
    usual_s = (loop.data_s - loop.epoch_start_s) / (loop.steps - loop.epochs)
    each_s = (loop.epoch_start_s - loop.first_batch_s) / (loop.epochs - 1)
    # N busy workers deliver their first N batches together, so the first batch is expected to take N usual waits.
    expected_s = max(usual_s, case.load_s / max(case.workers, 1) - case.compute_s)
    expected_s *= min(max(case.workers, 1), loop.steps / loop.epochs)
    lost_s = (each_s - expected_s) * (loop.epochs - 1)
    if each_s < 2 * expected_s or lost_s <= 0:
        return None
    waits = [site for site in profile.sites if site.starts_epoch]
    starting = restarts and profile.workers.start_s > each_s / 3
    sites = hotspots.attribute_to_workers(waits, profile, each_s, starting) if waits else []
    top = hotspots.hotspot(sites)
    message = (
        f"Each {case.name} epoch waits {duration(each_s)} for its first batch, and {duration(usual_s)} for each "
        f"of the others; there were {loop.epochs}."
    )
    site, share = (top.site, top.seconds / each_s) if top else (None, None)
    if site and starting and site.stage in ("start", "workers"):
        message += f" A worker takes {duration(profile.workers.start_s)} to start."
    if site and site.stage != "workers":
        message += f" {share:.0%} of that wait is {wording.doing_at(site)}."
    evidence = {"first_batch_s": each_s, "other_batches_s": usual_s, "epochs": loop.epochs}
    step = advice.for_epoch_start(case, site)
    return _finding(case, "epoch_start", message, step, min(lost_s, wait_s), site, share=share, evidence=evidence)


def _start_in_each_step(case: LoopCase, wait_s: float) -> Finding:
    workers, steps = case.profile.workers, case.loop.steps
    message = (
        f"Each {case.name} step starts a new pass over the loader, and new workers: {workers.started} for "
        f"{count(steps, 'step')}. What they load ahead is thrown away."
    )
    step = "Call `iter(loader)` once, outside the loop. If an epoch has one batch, pass `persistent_workers=True`."
    return _finding(case, "epoch_start", message, step, wait_s, evidence={"workers": workers.started, "epochs": steps})


def _slow_samples(case: LoopCase, sites: list[Site]) -> Finding | None:
    profile = case.profile
    load_s = case.load_s * case.loop.steps
    if not profile.slow_samples or profile.slow_s < _SLOW_SHARE * load_s:
        return None
    if case.only_first_epoch_waits or profile.cached or len(profile.slow_samples) > profile.length / 4 > 0:
        return None  # These are first reads, or too many to be outliers.
    share = min(profile.slow_s / load_s, 1.0)
    in_dataset = [site for site in sites if site.stage in DATASET_STAGES]
    top = hotspots.hotspot([sample.site for sample in profile.slow_samples])
    assert top is not None
    slow = profile.slow_samples
    listed = ", ".join(f"{sample.index} ({duration(sample.load_s)})" for sample in slow[:_LISTED_SAMPLES])
    more = f", and {len(slow) - _LISTED_SAMPLES} more in the report" if len(slow) > _LISTED_SAMPLES else ""
    message = (
        f"A few {case.name} samples take {share:.0%} of the loading time, {wording.doing_at(top.site)}. "
        f"Indices: {listed}{more}. The others take {duration(profile.sample_s)} each."
    )
    remedy = "move them to where the others are" if top.site.stage == "read" else "shrink or re-encode them"
    step = f"Look at what is special about `dataset[{slow[0].index}]` and the others, and {remedy}."
    evidence = {"indices": [sample.index for sample in slow], "usual_sample_s": profile.sample_s}
    # Workers hide the even part of the load first, so the stalls can be more of the wait than of the load.
    lost_s = min(hotspots.total(in_dataset), profile.slow_s)
    return _finding(case, "slow_samples", message, step, lost_s, top.site, share=share, evidence=evidence)


def _slowing_down(case: LoopCase, sites: list[Site], wait_s: float) -> Finding | None:
    loop, timeline = case.loop, case.loop.timeline
    whole = loop.steps // timeline.steps_per_bin
    waits = [
        (data_s - start_s) / timeline.steps_per_bin
        for data_s, start_s in zip(timeline.data_s[:whole], timeline.epoch_start_s, strict=False)
    ][1:]
    if len(waits) < _SLOWING_STEPS:
        return None
    quarters, eighth = block_means(waits, 4), len(waits) // 8
    late_s = min(quarters[3], statistics.fmean(waits[-2 * eighth : -eighth]), statistics.fmean(waits[-eighth:]))
    if late_s <= _SLOWING_FACTOR * quarters[0] or quarters[3] < 0.8 * max(quarters[1:3]):
        return None
    early_s = min(quarters[0], statistics.fmean(waits[: max(eighth, case.workers)]))
    lost_s = min((statistics.fmean(waits) - early_s) * loop.steps, wait_s)
    message = (
        f"The {case.name} wait grows as the run goes on: {duration(quarters[0])} a step in the first quarter, "
        f"{duration(quarters[3])} in the last."
    )
    top = hotspots.hotspot(sites)
    site, share = (top.site, top.seconds / hotspots.total(sites)) if top and top.seconds else (None, None)
    if site:
        message += f" {share:.0%} of it is {wording.doing_at(site)}."
    rises = [after - before for before, after in itertools.pairwise(quarters)]
    if max(sum(rises[:2]), sum(rises[1:])) > _JUMP_SHARE * sum(rises) and min(rises) < (1 - _JUMP_SHARE) * max(rises):
        half_s = (quarters[0] + quarters[3]) / 2
        jump = (1 + sum(wait < half_s for wait in waits)) * timeline.steps_per_bin
        step = (
            f"The rise is sudden, near step {jump}. Look at what the loader reaches there, such as a heavier part of "
            "an unshuffled dataset, and at what else began on the machine."
        )
    elif site and site.blocked_s > site.cpu_s:
        step = (
            "Check whether the storage throttles or the data has outgrown the page cache; a local copy rules out both."
        )
    else:
        step = f"Look in {wording.name(site) if site else 'the dataset'} for a list, cache or search that grows."
    evidence = {"wait_s_by_quarter": quarters}
    return _finding(case, "slowing_down", message, step, lost_s, site, share=share, evidence=evidence)


def _transfer(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    site, lost_s = top.site, hotspots.total(sites)
    message = (
        f"Loading is not what the {case.name} loop waits for: {top.seconds / whole_s:.0%} of the wait is "
        if lost_s > 0.8 * whole_s
        else f"{top.seconds / whole_s:.0%} of the {case.name} wait is "
    )
    each_s = top.seconds / case.loop.steps
    message += f"{wording.doing_at(site)}, {duration(each_s)} a step."
    more = {"share": top.seconds / whole_s, "evidence": {"wait_s_a_step": each_s, "stacks": case.profile.stacks}}
    return [_finding(case, "transfer_bound", message, advice.for_transfer(case, site), lost_s, site, **more)]


def _blocking(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    share, (costs, evidence) = top.seconds / whole_s, _batch_costs(case)
    message = (
        f"The {case.name} loader waits for storage or the network: {share:.0%} of the wait is asleep, "
        f"{wording.doing_at(top.site)}. {costs}"
    )
    step = advice.for_blocking(case, top.site)
    return [_finding(case, "io_bound", message, step, hotspots.total(sites), top.site, share=share, evidence=evidence)]


def _computing(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    """The `cpu_bound` finding, with CPU affinity or thread oversubscription if they make it worse."""
    site, share, all_s = top.site, top.seconds / whole_s, hotspots.total(sites)
    contended = sum(each.queued_s for each in sites) > _QUEUED_SHARE * all_s
    confined = _one_core(case, site, all_s) if contended else []
    oversubscribed = _thread_oversubscription(case, site, all_s) if contended and not confined else []
    costs, evidence = _batch_costs(case)
    message = (
        f"The {case.name} loader is short of CPU: {share:.0%} of the wait is {wording.doing_at(site)}. "
        f"{_second_hotspot(sites, site, whole_s)}{costs}"
    )
    step, gain_s = advice.for_computing(case, site, all_s)
    lost_s = all_s - sum(finding.lost_s for finding in confined + oversubscribed)
    more = {"share": share, "max_gain_s": gain_s, "evidence": evidence}
    return [*confined, _finding(case, "cpu_bound", message, step, lost_s, site, **more), *oversubscribed]


def _second_hotspot(sites: list[Site], first: Site, whole_s: float) -> str:
    second = hotspots.hotspot([site for site in sites if site.where and not hotspots.same_function(site, first)])
    if second is None or second.seconds < _SECOND_HOTSPOT_SHARE * whole_s:
        return ""
    return f"Another {second.seconds / whole_s:.0%} is {wording.doing_at(second.site)}. "


def _one_core(case: LoopCase, site: Site, computing_s: float) -> list[Finding]:
    workers, machine = case.profile.workers, case.report.machine_cores
    if not workers.on_one_core or machine < 2:
        return []
    message = (
        f"All {case.name} workers ({workers.count}) are confined to one of the machine's {machine} cores, and queue "
        f"for it while {wording.doing_at(site)}."
    )
    step = (
        "Give the job more cores (`--cpus-per-task`, `taskset`). If it has them, something narrowed the affinity, "
        "often `OMP_PROC_BIND`: call `os.sched_setaffinity(0, range(os.cpu_count()))` in a `worker_init_fn`."
    )
    lost_s = computing_s * (1 - 1 / min(max(workers.count, 2), machine))
    evidence = {"workers": workers.count, "machine_cores": machine}
    return [_finding(case, "one_core", message, step, lost_s, site, evidence=evidence)]


def _thread_oversubscription(case: LoopCase, site: Site, computing_s: float) -> list[Finding]:
    workers, cores = case.profile.workers, case.report.cores
    if workers.threads < 2 or workers.count * workers.threads <= cores:
        return []
    message = (
        f"Each {case.name} worker runs {workers.threads} busy threads while {wording.doing_at(site)}: "
        f"{workers.count * workers.threads} threads compete for {wording.cores(cores)}."
    )
    step = (
        "Give each worker one thread: start with `OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1`, "
        "and for OpenCV call `cv2.setNumThreads(0)`."
    )
    lost_s = computing_s * (1 - cores / (workers.count * workers.threads))
    evidence = {"workers": workers.count, "threads": workers.threads, "cores": cores}
    code = "thread_oversubscription"
    return [_finding(case, code, message, step, lost_s, site, max_gain_s=computing_s, evidence=evidence)]


def _unexplained(case: LoopCase, lost_s: float, in_workers: bool) -> Finding:
    if in_workers:
        what, step = "workers that could not be sampled", "Run a few steps with `num_workers=0` to see the line."
    elif case.name not in case.report.profiles:
        what = "data, and stack sampling was off, so the cause is unknown"
        step = "Run with `sample_stacks=True` to see the line."
    else:
        what, step = "data, but too few stacks were sampled to say why", "Let it run for a second or more."
    return _finding(case, "data_bound", f"The {case.name} loop waits for {what}.", step, lost_s)


def _worker_memory(case: LoopCase) -> list[Finding]:
    """Growing workers cause no wait, but they can run out of memory, and they limit the worker count."""
    workers = case.profile.workers
    if not workers.memory_growth_bytes:
        return []
    message = (
        f"A {case.name} worker's own memory grew steadily, by {size(workers.memory_growth_bytes)}; that is "
        f"{size(workers.memory_growth_bytes * workers.count)} for {count(workers.count, 'worker')}."
    )
    if workers.copied_bytes > workers.memory_growth_bytes / 2:
        message += " It is pages of the main process, copied as Python objects on them are read."
        step = "Keep the dataset's large lists and dicts as NumPy or Arrow arrays, which workers share."
    else:
        message += " It is memory that loading allocates and keeps."
        step = "Look for a cache or list in the dataset that grows, and bound it: each worker fills its own."
    evidence = {"growth_bytes": workers.memory_growth_bytes, "copied_bytes": workers.copied_bytes}
    return [_finding(case, "worker_memory", message, step, 0.0, evidence=evidence)]
