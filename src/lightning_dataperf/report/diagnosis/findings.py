"""A report's findings: whether it waits for data, and each cause of the wait."""

from typing import Any

from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import advice, hotspots, patterns, statement, wording, workers
from lightning_dataperf.report.diagnosis.case import HEALTHY_FRACTION, LoopCase
from lightning_dataperf.report.diagnosis.hotspots import Hotspot
from lightning_dataperf.report.diagnosis.startup import slow_startup
from lightning_dataperf.report.diagnosis.statement import in_loop
from lightning_dataperf.report.schema import Finding, Report
from lightning_dataperf.util.log import count, duration

MIN_STACKS = 30
_MIN_SECONDARY_SHARE = 0.15
_TRANSFER_STAGES = ("transfer", "transport")
_NO_CULPRITS = ("workers", "import", "cache")
_QUEUED_SHARE, _BUSY_SHARE = 0.2, 0.8
_TINY_SAMPLE_S, _LARGE_BATCH = 2e-4, 32
_IN_EVERY_BATCH = ("cpu_bound", "io_bound", "per_sample_overhead", "gc_pauses", "transfer_bound")


def findings(report: Report) -> list[Finding]:
    """Largest loss first, over the whole planned run."""
    cases = [LoopCase(name, report) for name, loop in report.loops.items() if loop.steps]
    causes = [_causes(case) for case in cases]
    ours_s = sum(seconds for _, seconds in causes)
    wait_s = max(sum(case.loop.data_s - case.loop.startup_wait_s for case in cases) - ours_s, 0.0)
    wall_s = report.wall_s - report.data_s + wait_s + ours_s
    found = slow_startup(report) + [finding for case in cases for finding in workers.memory(case)]
    if wait_s >= HEALTHY_FRACTION * wall_s > 0:
        waits = sorted((finding for some, _ in causes for finding in some), key=lambda each: -each.lost_s)
        least_s = max(_MIN_SECONDARY_SHARE * wait_s, HEALTHY_FRACTION / 2 * wall_s)
        found += waits[:1] + [finding for finding in waits[1:] if finding.lost_s >= least_s]
    elif cases:
        verdict = (
            f"Data is not the bottleneck: once under way, the run waits for it {wait_s / (wall_s or 1):.0%} of the time"
        )
        detail = f"Our own measuring and tuning took {duration(ours_s)} more." * (
            ours_s >= HEALTHY_FRACTION * wall_s > 0
        )
        found.append(statement.finding("compute_bound", verdict, None, detail, "", 0.0, evidence={"wait_s": wait_s}))
    return statement.ranked(found)


def _causes(case: LoopCase) -> tuple[list[Finding], float]:
    """Why one loop waited, and how much of the wait was our own measuring and tuning.

    Each cause takes its part of the wait, and the next one explains what is left.
    """
    found = []
    left_s = case.loop.data_s - case.loop.startup_wait_s
    sampled = case.profile.stacks >= MIN_STACKS
    if stall := patterns.epoch_start(case, left_s, sampled):
        found.append(stall)
        left_s = max(left_s - stall.lost_s, 0.0)
    sites = hotspots.steady_state_sites(case.profile, left_s, _workers_are_busy(case)) if sampled else []
    ours = ("dataperf", "start") if case.tuned else ("dataperf",)
    ours_s = hotspots.total(site for site in sites if site.stage in ours)
    sites, left_s = [site for site in sites if site.stage not in ours], max(left_s - ours_s, 0.0)
    unexplained = [site for site in sites if site.stage in _NO_CULPRITS]
    sites = [site for site in sites if site.stage not in _NO_CULPRITS and case.loading_stacks >= MIN_STACKS]
    unexplained_s = hotspots.total(unexplained) if sites else left_s
    whole_s, left_s = left_s, left_s - unexplained_s
    if pauses_s := hotspots.total(site for site in sites if site.stage == "gc"):
        sites, left_s = [site for site in sites if site.stage != "gc"], max(left_s - pauses_s, 0.0)
        found.append(_gc_pauses(case, hotspots.hotspot(sites), pauses_s, whole_s))
    if sites and (pattern := patterns.slow_samples(case, sites) or patterns.slowing_down(case, sites, left_s)):
        found.append(pattern)
        whole_s = left_s = max(left_s - pattern.lost_s, 0.0)
        sites = hotspots.scaled(sites, left_s)
    elif not sites and (pattern := patterns.slowing_down(case, sites, unexplained_s)):
        found.append(pattern)
        unexplained_s -= pattern.lost_s
    moving = [site for site in sites if site.stage in _TRANSFER_STAGES]
    asleep, computing = hotspots.asleep_and_computing([site for site in sites if site.stage not in _TRANSFER_STAGES])
    for explain, part in ((_transfer, moving), (_blocking, asleep), (_computing, computing)):
        if (top := hotspots.hotspot(part)) and top.seconds:
            found += explain(case, part, top, whole_s)
    if unexplained_s > 0:
        found.append(_unexplained(case, unexplained_s, hotspots.hotspot(unexplained)))
    # A loop gets one action, on its largest cause. An epoch's start with no action of its own is loading like the rest.
    causes = [each for each in found if each is not stall or each.advice]
    if (largest := max(causes, key=lambda each: each.lost_s, default=None)) and largest.code in _IN_EVERY_BATCH:
        found[found.index(largest)] = statement.advised(case, largest, advice.best(case))
    return found, ours_s


def _workers_are_busy(case: LoopCase) -> bool:
    working_s = hotspots.total(site for site in case.profile.sites if site.in_worker and site.stage != "transport")
    return working_s > _BUSY_SHARE * case.workers * case.loop.wall_s > 0


def _batch_costs(case: LoopCase) -> tuple[str, dict[str, Any]]:
    """What loading one batch takes, as a sentence and as evidence."""
    cpu_s, blocked_s, queued_s = case.batch_cost()
    sentence = (
        f"A batch takes {duration(cpu_s * case.parallelism)} of CPU and {duration(blocked_s)} asleep, "
        f"with {count(case.workers, 'worker')} on {wording.cores(case.report.cores)}."
    )
    if queued_s > cpu_s / 2 > blocked_s / 2:
        sentence += f" It also queues {duration(queued_s)} for a core."
    sentence += wording.competition(case.profile.competition, case.report.cores) + _caches(case)
    times = {"cpu_s_a_batch": cpu_s, "blocked_s_a_batch": blocked_s, "queued_s_a_batch": queued_s}
    return sentence, {**times, "workers": case.workers, "cores": case.report.cores, "stacks": case.profile.stacks}


def _caches(case: LoopCase) -> str:
    """What the caches that are on have done. The finding is about what they left."""
    said = [(f"The `CachedDataset` of {each.dataset}", each.hits, each.misses) for each in case.report.sample_caches]
    said += [("The decode cache", cache.hits, cache.misses)] if (cache := case.report.decode_cache) else []
    served = (
        f" {name} served {hits / (hits + misses):.0%} of {hits + misses:,} reads."
        for name, hits, misses in said
        if hits + misses
    )
    filling = " A cache was still filling." * case.cache_is_filling
    return "".join(served) + filling + " Only the first epoch waits." * case.only_first_epoch_waits


def _gc_pauses(case: LoopCase, top: Hotspot | None, lost_s: float, whole_s: float) -> Finding:
    each_s = sum(site.cpu_s for site in case.profile.sites if site.stage == "gc") / case.loop.steps
    verdict = (
        f"Python's garbage collector stops the {case.name} loader: its pauses are {lost_s / whole_s:.0%} of the wait"
    )
    detail = f"They take {duration(each_s)} a batch. A full collection visits every Python object in the process."
    site = top.site if top and top.site.where else None
    detail += " The place is the costliest line in the rest of the loading." * bool(site)
    more: dict[str, Any] = {"share": lost_s / whole_s, "stage": "gc", "evidence": {"pause_s_a_batch": each_s}}
    return in_loop(case, "gc_pauses", verdict, site, detail, lost_s, **more)


def _transfer(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    site, lost_s, share, each_s = top.site, hotspots.total(sites), top.seconds / whole_s, top.seconds / case.loop.steps
    verdict = f"{share:.0%} of the {case.name} wait is {wording.doing(site)}"
    detail = f"That is {duration(each_s)} a step. More workers will not cut this part."
    more: dict[str, Any] = {"share": share, "evidence": {"wait_s_a_step": each_s, "stacks": case.profile.stacks}}
    return [in_loop(case, "transfer_bound", verdict, site, detail, lost_s, **more)]


def _blocking(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    site, share, (costs, evidence) = top.site, top.seconds / whole_s, _batch_costs(case)
    if hotspots.sleeps(site):
        verdict = f"The {case.name} loader waits, and uses no CPU: {share:.0%} of the wait is a sleep"
    else:
        verdict = f"The {case.name} loader waits for storage or the network: {share:.0%} of the wait is asleep, "
        verdict += wording.doing(site)
    return [in_loop(case, "io_bound", verdict, site, costs, hotspots.total(sites), share=share, evidence=evidence)]


def _computing(case: LoopCase, sites: list[Site], top: Hotspot, whole_s: float) -> list[Finding]:
    """The `cpu_bound` finding, with CPU affinity or thread oversubscription if they make it worse."""
    site, share, all_s = top.site, top.seconds / whole_s, hotspots.total(sites)
    contended = sum(each.queued_s for each in sites) > _QUEUED_SHARE * all_s
    confined = workers.one_core(case, site, all_s) if contended else []
    oversubscribed = workers.thread_oversubscription(case, site, all_s) if contended and not confined else []
    costs, evidence = _batch_costs(case)
    lost_s = all_s - sum(finding.lost_s for finding in confined + oversubscribed)
    size, sample_s = case.profile.batch_size, case.batch_cost("gc").cpu_s / max(case.profile.batch_size, 1)
    if size >= _LARGE_BATCH and sample_s < _TINY_SAMPLE_S and site.stage != "start" and not site.decoder:
        code = "per_sample_overhead"
        verdict = f"The {case.name} loader handles tiny samples one at a time: {share:.0%} of the wait is "
        detail = f"Each of a batch's {size} samples takes {sample_s * 1e6:.0f} µs. {costs}"
        evidence |= {"batch_size": size, "sample_s": sample_s}
    else:
        code, detail = "cpu_bound", costs
        verdict = f"The {case.name} loader is short of CPU: {share:.0%} of the wait is "
    indexes = code == "per_sample_overhead" and site.stage == "transform" and not site.transform
    verdict += "fetching them" if indexes else wording.doing(site)
    return [
        *confined,
        in_loop(case, code, verdict, site, detail, lost_s, share=share, evidence=evidence),
        *oversubscribed,
    ]


def _unexplained(case: LoopCase, lost_s: float, top: Hotspot | None) -> Finding:
    detail = ""
    if top and top.site.stage == "workers" and not any(site.in_worker for site in case.profile.sites):
        what = "workers that could not be sampled"
        step = f"Run a few steps with {advice.workers_option(case)} at 0, to see the line."
    elif top and top.site.stage == "cache":
        what, step, detail = "data that a cache is storing or serving", "", _caches(case).strip()
    elif top and top.site.stage != "workers":
        what, step = "one-off work, and the run was too short to show a lasting cause", "Let it run for longer."
        detail = "That is the first imports."
    elif case.name not in case.report.profiles:
        what = "data, and stack sampling was off, so the cause is unknown"
        step = "Run with `sample_stacks=True` to see the line."
    else:
        what, step = "data, but too few stacks were sampled to say why", "Let it run for longer."
        detail = f"The loading was seen in {count(case.loading_stacks, 'stack')}, and a verdict needs {MIN_STACKS}."
    return in_loop(
        case, "data_bound", f"The {case.name} loop waits for {what}", None, detail, lost_s, advice.Action(step)
    )
