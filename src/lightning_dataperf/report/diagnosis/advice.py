"""What we prescribe: our own flags and classes where they apply, a worker count, and `persistent_workers`.

Each action is forecast from the time that this run spent in what the action removes. Any other cause gets no advice.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_dataperf.measure.records import Site
from lightning_dataperf.measure.sampling import covered
from lightning_dataperf.measure.sampling.activity import DATASET_STAGES
from lightning_dataperf.report.diagnosis import forecast, hotspots
from lightning_dataperf.report.diagnosis.case import HEALTHY_FRACTION, LoopCase
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import count, size

_MAX_WORKERS = 64
_WORTHWHILE, _NEARLY_AS_GOOD, _ENOUGH_WORKERS = 1.15, 1.3, 1.05
_MULTITHREADED_CORES = 1.4
_SHORT_EPOCH_S = 10.0
# What is left of the work that we replace, in round figures from docs/performance.md.
_LEFT_BY_FAST, _LEFT_BY_GATHERING, _LEFT_BY_A_CACHE, _QUICKEST_HIT_S = 0.25, 0.1, 0.1, 2e-4
_STALE_COPIES = "Persistent workers do not see edits that you make to the dataset between epochs."
_CALLBACKS = {"--tune": "WorkerTuner", "--fast": "FastLoading", "--cache": "DecodeCache"}
_WORKER_OPTIONS = {
    "transformers": "dataloader_num_workers",
    "mmengine": "{loop}_dataloader.num_workers",
    "ultralytics": "workers=",
    "basicsr": "num_worker_per_gpu",
}


class Action(NamedTuple):
    """One thing to do. Its first sentence says what, and any others why."""

    text: str = ""
    step_s: float | None = None
    """What a step should then take, if that can be forecast."""
    later_epochs: bool = False
    """Whether the gain comes only once a cache has filled."""


def best(case: LoopCase) -> Action:
    """The action with the largest gain. One that needs no disk and no edit wins if it does nearly as well."""
    if case.tuned and case.tuned_to and case.late_fraction < HEALTHY_FRACTION:
        why = f"It has since cut the wait to {case.late_fraction:.0%}."
        return Action(f"Start with {workers_option(case)} at {case.tuned_to}, to skip the tuner's search. {why}")
    cache = case.report.decode_cache
    if cache and cache.full and (top := hotspots.hotspot(case.sites)) and top.site.decoder:
        return Action(f"Raise the decode cache's `max_bytes` or `--cache-size`. It is full at {size(cache.bytes)}.")
    if case.only_first_epoch_waits or case.cache_is_filling or case.profile.datamodule == "video":
        return Action()
    found = (_gather_rows(case), _more_workers(case), *_flags(case), _cached_dataset(case))
    gains = [(each, case.step_s / each.step_s) for each in found if each and each.step_s]
    # Workers that wait need no core and help in the first epoch, so they come first whatever a cache would gain.
    cost = case.batch_cost()
    most = max((gain for _, gain in gains), default=0.0) if cost.cpu_s >= cost.blocked_s else 0.0
    return next((each for each, gain in gains if gain >= max(_WORTHWHILE, most / _NEARLY_AS_GOOD)), Action())


def persistent_workers(case: LoopCase, saved_s: float) -> Action:
    """`saved_s` is the time that the run spent starting workers again."""
    if not (case.workers and (option := _persistent_option(case))):
        return Action()
    text = f"Pass {option}, so that workers start once. {_STALE_COPIES}"
    return Action(text, case.step_s - saved_s / case.loop.steps)


def turn_on(report: Report, *flags: str) -> str:
    """As flags of the command, with those that are on already, or as callbacks."""
    if not (report.by_command or report.plain_loop):
        return f"Add {' and '.join(f'`{_CALLBACKS[flag]}()`' for flag in flags)} to the Trainer's callbacks."
    is_on = {"--tune": report.tuned, "--fast": report.kernels, "--cache": report.decode_cache}
    return f"Run with `dataperf run {' '.join(flag for flag in _CALLBACKS if flag in flags or is_on[flag])}`."


def workers_option(case: LoopCase) -> str:
    names = (option for library, option in _WORKER_OPTIONS.items() if case.uses(library))
    return f"`{next(names, 'num_workers').format(loop=case.name)}`"


def _persistent_option(case: LoopCase) -> str | None:
    """`None` if the workers persist already, or would miss an edit, or if that is not for the user to choose."""
    if case.tuned or case.profile.loader.persistent or case.profile.loader.edited or case.profile.datamodule:
        return None
    return f"`{'dataloader_' * (case.report.framework == 'transformers')}persistent_workers=True`"


def _more_workers(case: LoopCase) -> Action | None:
    """More workers can corrupt a dataset that holds a file or a generator, and only the tuner's check rules that out.

    So a count is prescribed only for a stream whose library splits it among workers.
    """
    cost, facts, cores = case.batch_cost(), case.profile.loader, case.free_cores
    keeps_the_cores = case.report.framework == "ultralytics" and case.report.clock != "cuda" and not case.workers
    if case.tuned or keeps_the_cores or (case.iterable and not facts.splits_itself):
        return None
    if case.report.clock == "host" and case.profile.step_cores >= _MULTITHREADED_CORES:
        cores -= case.profile.step_cores  # A thread of the step that shares its core holds up all the others.
    useful = round(cores * cost.own_s / max(cost.cpu_s * case.parallelism, 1e-9))
    most = min(useful, facts.shards or _MAX_WORKERS, facts.batches or _MAX_WORKERS, _MAX_WORKERS)
    if not (times := {workers: forecast.step_s(case, workers) for workers in range(case.workers + 1, most + 1)}):
        return None
    wanted = next(workers for workers, step_s in times.items() if step_s <= _ENOUGH_WORKERS * min(times.values()))
    if case.placement and case.placement.fix:
        return Action(case.placement.fix, times[wanted])
    why = " A worker that waits needs no core." * (cost.blocked_s > cost.cpu_s)
    if not case.iterable:
        adds = f"It first checks that workers load the same data. It needs about {count(wanted, 'worker')}."
        return None if case.has_tuner else Action(f"{turn_on(case.report, '--tune')} {adds}{why}", times[wanted])
    text = f"Raise {workers_option(case)} from {case.workers} to {wanted}"
    # A run with no workers cannot show what starting them costs, and over short epochs that can outweigh their gain.
    short = case.loop.epochs > 1 and times[wanted] * case.epoch_steps < _SHORT_EPOCH_S
    if case.workers or not short:
        return Action(f"{text}.{why}", times[wanted])
    if not (option := _persistent_option(case)):
        return None
    return Action(f"{text}, and pass {option}.{why} {_STALE_COPIES}", forecast.step_s(case, wanted, persistent=True))


def _gather_rows(case: LoopCase) -> Action | None:
    by_row = (*DATASET_STAGES, "collate", "gc")
    if case.has_tuner or case.profile.loader.dataset != "torch.utils.data.dataset.TensorDataset":
        return None
    if any(site.where for site in case.sites if site.stage in by_row):  # A `collate_fn` or a wrapper of the user's.
        return None
    sites = _reduced(case.sites, lambda site: site.stage in by_row, _LEFT_BY_GATHERING)
    text = f"{turn_on(case.report, '--tune')} It indexes each tensor once for a whole batch."
    return Action(text, forecast.step_s(case, case.workers, sites))


def _flags(case: LoopCase) -> Iterator[Action]:
    """`--fast`, `--cache`, and then both."""
    report, lines = case.report, {site.where for site in case.sites if str(site.decoder).startswith("PIL")}
    composes = case.profile.loader.dataset == covered.COMPOSED_DATASET
    composes &= any(str(site.transform).startswith("LoadImage") and not site.random for site in case.sites)

    def is_fast(site: Site) -> bool:
        carries = site.stage == "transport" or (site.stage == "collate" and site.in_worker and not site.where)
        return report.kernels is None and (bool(site.kernel) or (carries and not case.has_tuner))

    def is_cached(site: Site) -> bool:
        """The rest of Pillow's line goes too, such as the copy in `convert`, and so does a first fixed resize."""
        if report.decode_cache or site.stage not in ("decode", "transform"):
            return False
        in_pillow, fixed = str(site.call).startswith("PIL."), bool(site.transform) and not site.random
        resizes = bool(lines) and site.transform == "Resize" and fixed and not site.late_or_enlarging
        return bool(site.decoder) or (composes and fixed) or (in_pillow and (site.where in lines or resizes))

    fast = f"`--fast` speeds up {_share(case, is_fast)} of the loading, with the same results."
    fast += " Its kernels need Numba." * any(site.kernel for site in case.sites)
    cache = f"`--cache` skips {_share(case, is_cached)} of the loading, if {_decoded(case)} fit on a local disk."
    if not (report.by_command or report.plain_loop):
        fast, cache = fast.replace("--fast", _CALLBACKS["--fast"]), cache.replace("--cache", _CALLBACKS["--cache"])
    cached = _with_hits(case, is_cached)
    versions = (_reduced(case.sites, is_fast, _LEFT_BY_FAST), cached, _reduced(cached, is_fast, _LEFT_BY_FAST))
    fast_s, cache_s, both_s = (forecast.step_s(case, case.workers, sites) for sites in versions)
    yield Action(f"{turn_on(report, '--fast')} {fast}", fast_s)
    if min(fast_s, cache_s) >= _WORTHWHILE * both_s:
        yield Action(f"{turn_on(report, '--fast', '--cache')} {fast} {cache}", both_s, later_epochs=True)
    yield Action(f"{turn_on(report, '--cache')} {cache}", cache_s, later_epochs=True)


def _cached_dataset(case: LoopCase) -> Action | None:
    profile = case.profile
    if (
        not profile.loader.repeatable
        or profile.loader.edited
        or profile.cached
        or any(site.random or hotspots.sleeps(site) for site in case.sites)
    ):
        return None
    disk = size(profile.batch.bytes * case.loop.steps / profile.samples_in(case.loop) * profile.length)
    text = (
        f"Wrap the dataset in `CachedDataset(dataset)`. It needs {disk} of disk for {count(profile.length, 'sample')}."
    )
    sites = _with_hits(case, lambda site: site.stage in DATASET_STAGES)
    return Action(text, forecast.step_s(case, case.workers, sites), later_epochs=True)


def _with_hits(case: LoopCase, is_cached: Callable[[Site], bool]) -> list[Site]:
    """The loading, with a cache's hits in place of these sites."""
    if not (cached_s := hotspots.cost(filter(is_cached, case.sites)).own_s):
        return case.sites
    hits_s = max(_LEFT_BY_A_CACHE * cached_s, _QUICKEST_HIT_S * case.profile.samples_in(case.loop))
    return [site for site in case.sites if not is_cached(site)] + [Site("cache", cpu_s=hits_s)]


def _reduced(sites: list[Site], which: Callable[[Site], bool], left: float) -> list[Site]:
    return [
        replace(each, cpu_s=each.cpu_s * left, blocked_s=each.blocked_s * left) if which(each) else each
        for each in sites
    ]


def _share(case: LoopCase, which: Callable[[Site], bool]) -> str:
    return f"{hotspots.cost(filter(which, case.sites)).own_s / (hotspots.cost(case.sites).own_s or 1.0):.0%}"


def _decoded(case: LoopCase) -> str:
    """Only pictures are weighed. Pillow keeps three channels in four bytes."""
    profile, decoder = case.profile, next((site.decoder for site in case.sites if site.decoder), "")
    if not (profile.decoded_bytes and profile.length and decoder.startswith(("PIL", "cv2"))):
        return "the decoded samples"
    return f"up to {size(profile.decoded_bytes * profile.length * (4 / 3 if decoder.startswith('PIL') else 1))}"
