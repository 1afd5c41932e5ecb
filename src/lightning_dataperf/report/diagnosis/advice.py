"""The one action for each cause of a wait. `actions.py` has those that come with a forecast."""

import re
from collections.abc import Callable

from lightning_dataperf.measure.records import Site
from lightning_dataperf.report.diagnosis import actions, decoding, hotspots, terms, wording
from lightning_dataperf.report.diagnosis.actions import Action
from lightning_dataperf.report.diagnosis.case import HEALTHY_FRACTION, LoopCase
from lightning_dataperf.util.log import count

_TOO_QUICK_FOR_WORKERS_S = 0.001
_LOCKS = ("acquire", "threading.", "filelock")
_LARGE_TENSOR_BYTES = 1 << 16


def choose(case: LoopCase, site: Site, otherwise: Callable[[LoopCase, Site], str]) -> Action:
    """An action with a forecast where there is one that helps."""
    if not _for_any_cause(case, site) and not _waits_for_a_lock(site) and (action := actions.best(case, site)):
        return action
    return Action(otherwise(case, site))


def _for_any_cause(case: LoopCase, site: Site) -> str | None:
    if case.profile.datamodule == "video" and site.stage == "read":
        return "Raise `num_threads`, so that more videos are read at once."
    if case.profile.datamodule == "video":
        return (
            "Store the videos at the size that you train on, with more keyframes. Its threads decode each clip from "
            "the keyframe before it, and `num_workers` does not apply."
        )
    if case.only_first_epoch_waits and case.profile.cached:
        return "Nothing: only the first epoch waits, as the cache fills. With `files` or `key`, later runs will not."
    if site.stage == "decode" and case.profile.cached:
        return (
            "If the wait lasts past the first epoch, raise `max_bytes`. "
            "It is inside a `CachedDataset`, so later epochs skip it for the samples that fit."
        )
    if site.decoder and site.stage == "decode" and case.report.decode_cache:
        return decoding.despite_the_cache(case.report.decode_cache)
    if case.tuned and case.tuned_to and case.late_fraction < HEALTHY_FRACTION:
        return (
            f"Start with {terms.workers(case)} at {case.tuned_to}, to skip the tuner's search. "
            f"It has since cut the wait to {case.late_fraction:.0%}."
        )
    if case.only_first_epoch_waits and not case.profile.datamodule:
        return "Keep the samples for later runs, in a `CachedDataset` with `files`. Only the first epoch waits."
    if site.stage == "sampler" and site.where:
        return (
            "Work the sampler's indices out once, in `__init__`. It runs in the main process, so workers cannot help."
        )
    return None


def _waits_for_a_lock(site: Site) -> bool:
    return site.blocked_s > site.cpu_s and any(lock in (site.call or "") for lock in _LOCKS)


def for_computing(case: LoopCase, site: Site) -> str:
    if advice := _for_any_cause(case, site) or _for_known_work(case, site):
        return advice
    step = _for_less_work(case, site)
    if case.workers < case.report.cores:
        return f"{step}. Faster storage and `pin_memory` will not help."
    full = f"{count(case.workers, 'worker')} on {wording.cores(case.report.cores)}"
    return f"{step}. With {full}, more workers will not help, nor will faster storage or `pin_memory`."


def _for_known_work(case: LoopCase, site: Site) -> str | None:
    if case.profile.datamodule == "speech":
        return "Store the audio as WAV at the rate that you train on."
    if case.load_s < _TOO_QUICK_FOR_WORKERS_S:
        return "Use larger batches. One loads too quickly for workers to help, and the step is quicker still."
    if (site.where or "").startswith("datasets/formatting/"):
        return 'Call `with_format("torch")` on the dataset, so that it builds no Python objects.'
    if "tokeniz" in f"{site.where} {site.call} {site.inside}".lower() and site.stage == "transform":
        return "Tokenize the texts once, before training, as `dataset.map(tokenizer, batched=True)` does."
    if site.stage == "collate" and not site.where and not case.has_tuner:
        return f"{terms.add_tuner(case.report)}, which stacks batches straight into reused memory."
    return None


def _for_less_work(case: LoopCase, site: Site) -> str:
    """For when neither more workers nor a cache would help."""
    name = f"`{site.transform}`" if site.transform else wording.name(site)
    if site.stage == "transform" and (site.transform or not hotspots.in_library(site)):
        if not any(each.random for each in case.profile.sites):
            return f"Compute {name} once for each sample, ahead of training, if it gives the same result every time"
        if not site.random and not site.transform:  # That line prepares the sample, and a later step is random.
            name = next((f"`{each.name}`" for each in case.profile.transforms if each.random), name)
        hook = "" if case.report.plain_loop else ", in `on_after_batch_transfer`"
        how = ""
        if site.transform and not re.search("Crop|Resize", site.transform):
            how = " Kornia has most transforms for batches. If a crop follows this one, cropping first is simpler."
        return f"Run {name} on the device{hook}.{how} The loading is random, so a cache cannot keep it"
    if site.stage == "collate" and site.where and not hotspots.in_library(site):
        return f"Make {name} work on whole tensors, with no loop over samples"
    return {
        "decode": "Store the samples uncompressed, at the size that you train on",
        "read": "Read fewer, larger files",
        "start": f"Pass {terms.loader_option(case, 'persistent_workers=True')}: this is the cost of starting workers",
        "other": "Use larger batches, since the loader pays this once for each",
    }.get(site.stage, f"Give the job more than {wording.cores(case.report.cores)}")


def for_per_sample_overhead(case: LoopCase, site: Site) -> str:
    if advice := _for_any_cause(case, site) or _for_known_work(case, site):
        return advice
    if hotspots.in_library(site):
        return f"{_for_less_work(case, site)}."
    return (
        "Load a whole batch at once: give the dataset a `__getitems__` that indexes its arrays by the list of indices."
    )


def for_blocking(case: LoopCase, site: Site) -> str:
    if advice := _for_any_cause(case, site):
        return advice
    if _waits_for_a_lock(site):
        return (
            f"Give each worker its own copy of what {wording.name(site)} uses. It waits for a lock or another thread."
        )
    if hotspots.sleeps(site) and (case.tuned or not case.workers):
        return f"Shorten the sleep in {wording.name(site)}, as in a retry or a rate limit."
    if case.workers and not case.tuned:
        option = terms.loader_option(case, "prefetch_factor=8")
        return f"Pass {option}, to absorb the slow reads. There are enough workers on average."
    return "Copy the data to a local disk."


def for_transfer(case: LoopCase, site: Site) -> str:
    batch = case.profile.batch
    if site.stage == "transport":
        if not case.has_tuner:
            return f"{terms.add_tuner(case.report)}, which carries batches in reused shared memory."
        if batch.dtype.startswith("float") and batch.bytes > _LARGE_TENSOR_BYTES * batch.tensors:
            return (
                f"Convert samples to `{batch.dtype}` on the device: as `uint8`, pictures are a fraction of the bytes."
            )
        if batch.bytes > _LARGE_TENSOR_BYTES * batch.tensors:
            return f"Crop or resize the samples before they leave the dataset. They are `{batch.dtype}` already."
        return "Put a few large tensors in a batch, in place of many small ones or Python objects."
    if site.where:
        return (
            f"Move the work of {wording.name(site)} into the dataset or `collate_fn`, where workers do it ahead. "
            "It runs in the main process, with nothing to overlap it."
        )
    if case.report.clock == "cuda":
        return "Add `AutoPinMemory`, which pins batches and overlaps their copy with the step."
    return "Put fewer, larger tensors in a batch: each object in it is visited on its way to the device."


def for_epoch_start(case: LoopCase, site: Site | None) -> str:
    if case.profile.datamodule and case.name != "train":
        return "Evaluate less often, by `check_val_every_n_epoch`, so that the loader starts less often."
    if case.profile.datamodule:
        longer = "clips_per_video" if case.profile.datamodule == "video" else "batches_per_epoch"
        return f"Make epochs longer, by `{longer}`, so that the loader starts less often."
    if site is not None and site.stage == "sampler":
        return f"Take the slow work out of the sampler's {wording.name(site)}: do it once, in `__init__`."
    if site is not None and site.where and site.where.endswith("_dataloader"):
        return f"Build the dataset once, in `setup`, and have {wording.name(site)} only wrap it."
    if case.workers and not case.tuned and case.profile.workers.started > case.profile.workers.count:
        return f"Pass {terms.loader_option(case, 'persistent_workers=True')}, so that workers start once."
    later = (each for each in case.profile.sites if not each.starts_epoch)
    if (
        site
        and site.where
        and not hotspots.sleeps(site)
        and not any(hotspots.same_function(site, each) for each in later)
    ):
        return f"Keep what {wording.name(site)} prepares from one epoch to the next."
    return (
        "Make epochs longer, by a sampler that goes over the data several times, so that the loader starts less often."
    )
