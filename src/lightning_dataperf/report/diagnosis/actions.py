"""The actions whose result we can forecast, and the choice of one."""

import math
from typing import NamedTuple

from lightning_dataperf.measure.records import Site
from lightning_dataperf.measure.sampling.totals import DATASET_STAGES
from lightning_dataperf.report.diagnosis import forecast, hotspots, terms
from lightning_dataperf.report.diagnosis.case import LoopCase
from lightning_dataperf.util.log import count, size

_MAX_WORKERS = 64
_WORTHWHILE, _NEARLY_AS_GOOD, _ENOUGH_WORKERS = 1.15, 1.3, 1.05
_MUCH_OF_THE_WAIT, _COSTLY_HANDSHAKES = 0.33, 0.4
_HIT_S, _HIT_S_A_BYTE = 2.5e-4, 0.25e-9
"""What a sample costs when a cache serves it."""
_GATHER_S_A_ROW, _GATHER_S_A_BYTE = 3e-7, 0.3e-9
_MAX_PICTURES_IN_RAM, _MIN_DECODED_BYTES = 20_000, 256
_SHARDED_READERS = ("datasets.iterable_dataset", "litdata.", "webdataset.", "streaming.base")


class Action(NamedTuple):
    """One thing to do. Its first sentence says what, and any others why."""

    text: str
    step_s: float | None = None
    """What a step should then take, if that can be forecast."""
    later_epochs: bool = False
    """Whether the gain comes only once a cache has filled."""


def best(case: LoopCase, site: Site) -> Action | None:
    """More workers if they do nearly as well as a cache, since they need no disk and help from the first epoch."""
    found = (_gather_rows(case), _more_workers(case), cache := _cache(case, site))
    gains = [(each, case.step_s / each.step_s) for each in found if each and each.step_s]
    # Workers that wait need no core, so they come first whatever a cache would gain in later epochs.
    most = max((gain for _, gain in gains), default=0.0) if site.cpu_s >= site.blocked_s else 0.0
    # Where the wait is a small part of the step, a cache that removes much of it is still the action to take.
    cuts_wait = (
        cache and cache.step_s and case.step_s - cache.step_s > _MUCH_OF_THE_WAIT * (case.step_s - case.compute_s)
    )
    worthwhile = (each for each, gain in gains if gain >= max(_WORTHWHILE, most / _NEARLY_AS_GOOD))
    return next(worthwhile, cache if cuts_wait else None)


def freeze_objects(case: LoopCase) -> Action:
    step_s = forecast.step_s(case, without=[site for site in case.profile.sites if site.stage == "gc"])
    if case.has_tuner and case.workers:  # Our workers have frozen what they inherit.
        return Action("Call `gc.set_threshold(100_000)` before the loop, so that the collector runs rarely.", step_s)
    return Action("Call `gc.freeze()` once the dataset is built. The collector then skips what exists by then.", step_s)


def _more_workers(case: LoopCase) -> Action | None:
    cost, facts = case.batch_cost(), case.profile.loader
    if case.tuned or not terms.sets_workers(case) or not cost.own_s:
        return None
    useful = math.floor(max(case.report.cores, 1.0) * cost.own_s / max(cost.cpu_s, 1e-9))
    counts = range(
        case.workers + 1, min(useful, facts.shards or _MAX_WORKERS, facts.batches or _MAX_WORKERS, _MAX_WORKERS) + 1
    )
    if not (times := {workers: forecast.step_s(case, workers) for workers in counts}):
        return None
    wanted = next(workers for workers, step_s in times.items() if step_s <= _ENOUGH_WORKERS * min(times.values()))
    if case.placement and case.placement.fix:
        return Action(case.placement.fix, times[wanted])
    text = f"Raise {terms.workers(case)} from {case.workers} to {wanted}."
    if case.iterable and not case.workers and not _splits_itself(case):
        text = f"Split the dataset among workers with `get_worker_info()`, and set {terms.workers(case)} to {wanted}."
    elif not (case.has_tuner or case.iterable) and forecast.handshakes_s(case) > _COSTLY_HANDSHAKES * times[wanted]:
        why = f"Raising {terms.workers(case)} alone would lose much of the gain to sending each of a batch's tensors."
        return Action(
            f"{terms.add_tuner(case.report)}, which adds workers and carries batches whole. {why}", times[wanted]
        )
    if threads := forecast.threads_left(case, wanted):
        why = "The step's own threads would otherwise compete with the workers."
        return Action(f"{text[:-1]}, with `torch.set_num_threads({threads})`. {why}", times[wanted])
    if case.uses("litdata") and not case.workers:
        why = "Its loader runs a full garbage collection whenever it starts workers."
        return Action(f"{text[:-1]}, with `persistent_workers=True`. {why}", times[wanted])
    if cost.blocked_s > cost.cpu_s:
        return Action(f"{text} A worker that waits needs no core.", times[wanted])
    return Action(f"{text} Faster storage and `pin_memory` will not help.", times[wanted])


def _splits_itself(case: LoopCase) -> bool:
    paths = case.profile.flame
    return case.profile.loader.splits_itself or any(name in path for path in paths for name in _SHARDED_READERS)


def _gather_rows(case: LoopCase) -> Action | None:
    profile = case.profile
    if case.has_tuner or profile.loader.dataset != "torch.utils.data.dataset.TensorDataset":
        return None
    by_row = [site for site in hotspots.loading_sites(profile) if site.stage in (*DATASET_STAGES, "collate", "gc")]
    if any(site.where for site in by_row):  # A `collate_fn` or a wrapper of the user's.
        return None
    added_s = _GATHER_S_A_ROW * profile.batch_size + _GATHER_S_A_BYTE * profile.batch.bytes
    text = f"{terms.add_tuner(case.report)}, which indexes each tensor once for a whole batch."
    return Action(text, forecast.step_s(case, 0, by_row, added_s))


def _cache(case: LoopCase, site: Site) -> Action | None:
    profile = case.profile
    if profile.datamodule or profile.cached or site.stage not in DATASET_STAGES or hotspots.sleeps(site):
        return None
    if case.uses("ultralytics") and (action := _ultralytics_cache(case)):
        return action
    decoding = next((each for each in profile.sites if each.decoder), None) if _is_fixed_resize(site) else site
    if decoding and decoding.decoder and not case.uses("monai"):
        return None if case.report.decode_cache else _decode_cache(case, decoding)
    repeatable = [each for each in profile.sites if _is_repeatable(each)]
    if case.iterable or not _is_repeatable(site):
        return None
    step_s = forecast.step_s(case, without=repeatable, added_s=_hits_s(case))
    if profile.loader.dataset == "monai.data.dataset.Dataset":
        text = (
            "Use MONAI's `CacheDataset` in place of `Dataset`. "
            "It keeps in memory what comes before the first random transform."
        )
        return Action(text, step_s)
    if case.uses("monai") and "Cache" in profile.loader.dataset:
        return None
    lead = "Decode once" if site.stage == "decode" else "Load each sample once"
    text = (
        f"{lead}: wrap the dataset in `CachedDataset(dataset, transform=..., files=...)`, with the random part as "
        f"`transform`. It needs {_disk(case, 'about', 1.0) or 'as much disk as the samples take'}."
    )
    return Action(text + _no_help(case, site), step_s, later_epochs=True)


def _is_repeatable(site: Site) -> bool:
    """Reading and decoding come before any random step. Other work counts only in a pipeline that shows its order."""
    return site.stage in ("read", "decode") or (site.stage == "transform" and bool(site.transform) and not site.random)


def _is_fixed_resize(site: Site) -> bool:
    """The decode cache keeps such a resize of a Pillow picture too."""
    in_pillow = (site.call or "").startswith("PIL.")
    return site.transform == "Resize" and in_pillow and not (site.random or site.late_or_enlarging)


def _ultralytics_cache(case: LoopCase) -> Action | None:
    """It keeps what `load_image` returns, which is decoded and resized."""
    flame = case.profile.flame
    saved_s = sum(seconds for path, seconds in flame.items() if "load_image" in path)
    if not any(site.decoder for site in case.profile.sites) or not saved_s or case.report.decode_cache:
        return None
    if case.profile.length > _MAX_PICTURES_IN_RAM:
        decoding = [site for site in case.profile.sites if site.decoder]
        step_s = forecast.step_s(case, without=decoding, added_s=2 * _hits_s(case))
        return Action('Pass `cache="disk"`. It saves each decoded picture as a `.npy` file beside it.', step_s)
    step_s = forecast.step_s(case, without=[Site("decode", cpu_s=saved_s)])
    return Action('Pass `cache="ram"`. It decodes and resizes each picture once, as the run starts.', step_s)


def _decode_cache(case: LoopCase, site: Site) -> Action:
    sites, in_pillow = case.profile.sites, (site.decoder or "").startswith("PIL")
    # The rest of Pillow's line goes too, such as the copy in `convert`, and so does a fixed resize that comes first.
    lines = {each.where for each in sites if each.decoder and in_pillow}
    resizes = [each for each in sites if in_pillow and _is_fixed_resize(each)]
    saved = [each for each in sites if each.stage != "read" and (each.decoder or each.where in lines)]
    saved += [each for each in resizes if each not in saved]
    # Pillow keeps three channels in four bytes.
    disk = _disk(case, "up to about", 4 / 3 if in_pillow else 1.0) or "3 to 4 MB of disk a megapixel"
    text = f"Decode once: {terms.add_decode_cache(case.report)}. It needs no edit to the dataset, and {disk}."
    added_s = _HIT_S * case.profile.batch_size if resizes else _hits_s(case)
    return Action(text + _no_help(case, site), forecast.step_s(case, None, saved, added_s), later_epochs=True)


def _hits_s(case: LoopCase) -> float:
    batch_size = case.profile.batch_size or case.loop.samples / case.loop.steps
    return batch_size * (_HIT_S + _HIT_S_A_BYTE * case.profile.decoded_bytes)


def _disk(case: LoopCase, about: str, factor: float) -> str | None:
    length, known = case.profile.length, case.profile.decoded_bytes > _MIN_DECODED_BYTES
    all_bytes = case.profile.decoded_bytes * factor * length
    return f"{about} {size(all_bytes)} of disk for {count(length, 'sample')}" if known and length else None


def _no_help(case: LoopCase, site: Site) -> str:
    if site.stage == "read":
        return ""
    more = "More workers, faster" if case.workers >= case.report.cores else "Faster"
    return f" {more} storage and `pin_memory` will not help."
