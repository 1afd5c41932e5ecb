"""Findings about when the wait comes: at each epoch's start, at a few samples, or more as the run goes on."""

import statistics

from lightning_dataperf.measure.records import Site
from lightning_dataperf.measure.sampling.activity import DATASET_STAGES
from lightning_dataperf.report.diagnosis import advice, hotspots, wording
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.report.diagnosis.comparison import block_means
from lightning_dataperf.report.diagnosis.statement import in_loop
from lightning_dataperf.report.schema import Finding
from lightning_dataperf.util.log import count, duration

_SLOW_SHARE, _ONCE_FACTOR = 0.4, 1.5
_LISTED_SAMPLES = 5
_SLOWING_FACTOR, _SLOWING_STEPS = 1.75, 16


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
    waits = [site for site in profile.sites if site.starts_epoch and sampled]
    imports_s = hotspots.total(site for site in profile.sites if site.in_worker and site.stage == "import")
    starting = restarts and profile.workers.start_s + imports_s / profile.workers.started > each_s / 3
    sites = hotspots.attribute_to_workers(waits, profile, each_s, starting) if waits else []
    top = hotspots.hotspot([site for site in sites if site.stage != "dataperf"])
    if each_s - (ours_s := hotspots.total(site for site in sites if site.stage == "dataperf")) <= 2 * expected_s:
        return None
    verdict = f"Each {case.name} epoch waits {duration(each_s)} for its first batch"
    detail = f"The other batches wait {duration(usual_s)} each, and there were {loop.epochs} epochs."
    site, share = (top.site, top.seconds / each_s) if top else (None, None)
    if site and starting and site.stage in ("start", "workers"):
        detail += f" A worker takes {duration(profile.workers.start_s)} to start."
    if site and site.stage != "workers":
        verdict += f": {share:.0%} of that is {wording.doing(site)}"
    evidence = {"first_batch_s": each_s, "other_batches_s": usual_s, "epochs": loop.epochs}
    lost_s = min(lost_s - ours_s * (loop.epochs - 1), wait_s)
    # A sampler, and a hook that builds a new loader, run in each epoch however long workers live.
    helps = restarts and not (site and (site.stage == "sampler" or str(site.where).endswith("_dataloader")))
    action = advice.persistent_workers(case, lost_s) if helps and starting else None
    return in_loop(case, "epoch_start", verdict, site, detail, lost_s, action, share=share, evidence=evidence)


def _start_in_each_step(case: LoopCase, wait_s: float) -> Finding:
    workers, steps = case.profile.workers, case.loop.steps
    verdict = f"Each {case.name} step starts a new pass over the loader, and new workers"
    detail = f"There were {workers.started} for {count(steps, 'step')}. What they load ahead is thrown away."
    action = advice.persistent_workers(case, wait_s)._replace(step_s=None)
    if case.profile.loader.batches != 1:
        action, detail = advice.Action(), f"{detail} The loop calls `iter(loader)` for each batch."
    evidence = {"workers": workers.started, "epochs": steps}
    return in_loop(case, "epoch_start", verdict, None, detail, wait_s, action, evidence=evidence)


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
    evidence = {"indices": [sample.index for sample in slow], "usual_sample_s": profile.sample_s}
    # Workers hide the even part of the load first, so the stalls can be more of the wait than of the load.
    lost_s = min(hotspots.total(site for site in sites if site.stage in DATASET_STAGES), profile.slow_s)
    return in_loop(case, "slow_samples", verdict, top.site, detail, lost_s, share=share, evidence=evidence)


def slowing_down(case: LoopCase, sites: list[Site], wait_s: float) -> Finding | None:
    loop, timeline = case.loop, case.loop.timeline
    whole = loop.steps // timeline.steps_per_bin
    waits = [
        (data_s - start_s) / timeline.steps_per_bin
        for data_s, start_s in zip(timeline.data_s[:whole], timeline.epoch_start_s, strict=False)
    ][1:]
    # A change of the tuner's is no trend. Its steps are those of training, whichever loader it changed.
    if changes := [
        each.step - case.report.first_step for each in case.report.decisions if each.loader.startswith(case.name)
    ]:
        waits = waits[max(*changes, 0) // timeline.steps_per_bin :] if case.name == "train" else []
    if len(waits) < _SLOWING_STEPS:
        return None
    quarters, eighth = block_means(waits, 4), len(waits) // 8
    late_s = min(quarters[3], statistics.fmean(waits[-2 * eighth : -eighth]), statistics.fmean(waits[-eighth:]))
    if late_s <= _SLOWING_FACTOR * quarters[0] or quarters[3] < 0.8 * max(quarters[1:3]):
        return None
    early_s = min(quarters[0], statistics.fmean(waits[: max(eighth, case.workers)]))
    lost_s = min((statistics.fmean(waits) - early_s) * (len(waits) + 1) * timeline.steps_per_bin, wait_s)
    verdict = f"The {case.name} wait grows as the run goes on"
    detail = f"It is {duration(quarters[0])} a step in the first quarter, and {duration(quarters[3])} in the last."
    detail += wording.competition(case.profile.competition, case.report.cores)
    top = hotspots.hotspot(sites)
    site, share = (top.site, top.seconds / hotspots.total(sites)) if top and top.seconds else (None, None)
    if site:
        verdict += f": {share:.0%} of it is {wording.doing(site)}"
    evidence = {"wait_s_by_quarter": quarters}
    return in_loop(case, "slowing_down", verdict, site, detail, lost_s, share=share, evidence=evidence)
