"""Findings about when the wait comes: at each epoch's start, at a few samples, or more as the run goes on."""

import itertools
import statistics

from lightning_dataperf.measure.records import Site
from lightning_dataperf.measure.sampling.totals import DATASET_STAGES
from lightning_dataperf.report.diagnosis import advice, hotspots, wording
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.diagnosis.comparison import block_means
from lightning_dataperf.report.diagnosis.statement import in_loop
from lightning_dataperf.report.schema import Finding
from lightning_dataperf.util.log import count, duration

_SLOW_SHARE, _ONCE_FACTOR = 0.4, 1.5
_LISTED_SAMPLES = 5
_SLOWING_FACTOR, _SLOWING_STEPS = 1.75, 16
_JUMP_SHARE = 0.9


def epoch_start(case: LoopCase, wait_s: float, sampled: bool) -> Finding | None:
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
    waits = [site for site in profile.sites if site.starts_epoch and sampled]
    imports_s = hotspots.total(site for site in profile.sites if site.in_worker and site.stage == "import")
    starting = restarts and profile.workers.start_s + imports_s / profile.workers.started > each_s / 3
    sites = hotspots.attribute_to_workers(waits, profile, each_s, starting) if waits else []
    top = hotspots.hotspot([site for site in sites if site.stage != "dataperf"])
    verdict = f"Each {case.name} epoch waits {duration(each_s)} for its first batch"
    detail = f"The other batches wait {duration(usual_s)} each, and there were {loop.epochs} epochs."
    site, share = (top.site, top.seconds / each_s) if top else (None, None)
    if site and starting and site.stage in ("start", "workers"):
        detail += f" A worker takes {duration(profile.workers.start_s)} to start."
    if site and site.stage != "workers":
        verdict += f": {share:.0%} of that is {wording.doing(site)}"
    evidence = {"first_batch_s": each_s, "other_batches_s": usual_s, "epochs": loop.epochs}
    step, lost_s = advice.for_epoch_start(case, site), min(lost_s, wait_s)
    return in_loop(case, "epoch_start", verdict, site, detail, step, lost_s, share=share, evidence=evidence)


def _start_in_each_step(case: LoopCase, wait_s: float) -> Finding:
    workers, steps = case.profile.workers, case.loop.steps
    verdict = f"Each {case.name} step starts a new pass over the loader, and new workers"
    detail = f"There were {workers.started} for {count(steps, 'step')}. What they load ahead is thrown away."
    step = "Call `iter(loader)` once, outside the loop."
    if case.profile.loader.batches == 1:
        step = advice.for_epoch_start(case, None)
    evidence = {"workers": workers.started, "epochs": steps}
    return in_loop(case, "epoch_start", verdict, None, detail, step, wait_s, evidence=evidence)


def slow_samples(case: LoopCase, sites: list[Site]) -> Finding | None:
    profile, slow = case.profile, case.profile.slow_samples
    load_s = case.load_s * case.loop.steps
    if not slow or profile.slow_s < _SLOW_SHARE * load_s:
        return None
    if case.only_first_epoch_waits or profile.cached or len(slow) > profile.length / 4 > 0:
        return None  # These are first reads, or too many to be outliers.
    if case.loop.epochs > 1 and len(slow) == 1 and profile.slow_s < _ONCE_FACTOR * slow[0].load_s:
        return None  # It was slow once and never again, as when a library warms up.
    share = min(profile.slow_s / load_s, 1.0)
    top = hotspots.hotspot([sample.site for sample in slow])
    assert top is not None
    listed = ", ".join(f"{sample.index} ({duration(sample.load_s)})" for sample in slow[:_LISTED_SAMPLES])
    more = f", and {len(slow) - _LISTED_SAMPLES} more in the report" if len(slow) > _LISTED_SAMPLES else ""
    verdict = f"A few {case.name} samples take {share:.0%} of the loading time, {wording.doing(top.site)}"
    detail = f"Indices: {listed}{more}. The others take {duration(profile.sample_s)} each."
    remedy = {"read": ", and move them to where the others are", "decode": ", and shrink or re-encode them"}
    step = f"Look at what is special about `dataset[{slow[0].index}]` and the others"
    step += "." if hotspots.sleeps(top.site) else f"{remedy.get(top.site.stage, '')}."
    evidence = {"indices": [sample.index for sample in slow], "usual_sample_s": profile.sample_s}
    # Workers hide the even part of the load first, so the stalls can be more of the wait than of the load.
    lost_s = min(hotspots.total(site for site in sites if site.stage in DATASET_STAGES), profile.slow_s)
    return in_loop(case, "slow_samples", verdict, top.site, detail, step, lost_s, share=share, evidence=evidence)


def slowing_down(case: LoopCase, sites: list[Site], wait_s: float) -> Finding | None:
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
    verdict = f"The {case.name} wait grows as the run goes on"
    detail = f"It is {duration(quarters[0])} a step in the first quarter, and {duration(quarters[3])} in the last."
    top = hotspots.hotspot(sites)
    site, share = (top.site, top.seconds / hotspots.total(sites)) if top and top.seconds else (None, None)
    if site:
        verdict += f": {share:.0%} of it is {wording.doing(site)}"
    rises = [after - before for before, after in itertools.pairwise(quarters)]
    if max(sum(rises[:2]), sum(rises[1:])) > _JUMP_SHARE * sum(rises) and min(rises) < (1 - _JUMP_SHARE) * max(rises):
        half_s = (quarters[0] + quarters[3]) / 2
        jump = (1 + sum(wait < half_s for wait in waits)) * timeline.steps_per_bin
        step = (
            f"Look at what the loader reaches near step {jump}, such as a heavier part of an unshuffled dataset. "
            "The rise is sudden, so another job on the machine could also explain it."
        )
    elif site and site.blocked_s > site.cpu_s:
        step = "Try a local copy of the data. That shows whether the storage throttles, or the page cache is full."
    else:
        step = f"Look in {wording.name(site) if site else 'the dataset'} for a list, cache or search that grows."
    evidence = {"wait_s_by_quarter": quarters}
    return in_loop(case, "slowing_down", verdict, site, detail, step, lost_s, share=share, evidence=evidence)
