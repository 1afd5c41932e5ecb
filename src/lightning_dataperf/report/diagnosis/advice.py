"""The advice for each cause of a wait, and the most time that following it could save."""

import math

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Profile, Site
from lightning_dataperf.report.diagnosis import decoding, hotspots, wording
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import count, size

HEALTHY_FRACTION = 0.1
_MAX_WORKERS = 64
_TOO_QUICK_FOR_WORKERS_S = 0.001
_NO_HELP = "Faster storage and `pin_memory` will not help."
_LOCKS = ("acquire", "threading.", "filelock")


class LoopCase:
    """One loop of a report, with the derived figures that causes and advice share."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self.report, self.loop = name, report, report.loops[name]
        self.profile = report.profiles.get(name, Profile())
        self.load_s = self.batch_cost("sampler", "transfer").own_s
        """What one batch takes to load on a free core, as far as workers could take that over."""
        self.compute_s = max(self.loop.wall_s - self.loop.data_s, 0.0) / self.loop.steps
        self.tuned_to = next((each.workers for each in report.decisions[::-1] if each.loader == name), None)
        """The tuner's last choice, if it made one."""
        self.workers = self.profile.workers.count if self.tuned_to is None else self.tuned_to
        self.workers_needed = min(math.ceil(self.load_s / max(self.compute_s, 1e-4)), _MAX_WORKERS)
        self.tuner = "`TunedLoader`" if report.plain_loop else "`WorkerTuner`"

    def batch_cost(self, *without: str) -> LoadCost:
        """The mean cost of loading one batch, without these stages."""
        whole = hotspots.cost(hotspots.loading_sites(self.profile, without))
        return LoadCost(*(seconds / self.loop.steps for seconds in whole))

    @property
    def workers_for_computing(self) -> int:
        """The worker count to recommend for a CPU-bound loader, or 0 if more would not help."""
        wanted = max(min(self.workers_needed, math.floor(self.report.cores)), 1)
        return wanted if wanted > self.workers and not self.report.tuned else 0

    @property
    def late_fraction(self) -> float:
        """The share of time spent waiting for data in the last quarter of the steps."""
        timeline = self.loop.timeline
        late = -max(len(timeline.step_s) // 4, 1)
        return sum(timeline.data_s[late:]) / (sum(timeline.step_s[late:]) or 1.0)

    @property
    def only_first_epoch_waits(self) -> bool:
        loop, timeline = self.loop, self.loop.timeline
        later = math.ceil(loop.steps / max(loop.epochs, 1) / timeline.steps_per_bin)
        return sum(timeline.data_s[later:]) < HEALTHY_FRACTION * sum(timeline.step_s[later:])

    def more_workers(self, wanted: int) -> str:
        if self.profile.iterable and not self.workers:
            return f"Split the dataset among workers with `get_worker_info()`, then set `num_workers={wanted}`"
        automatic = "" if self.report.tuned or self.profile.iterable else f", or let {self.tuner} find the number"
        return f"Raise `num_workers` from {self.workers} to {wanted}{automatic}"


def for_any_cause(case: LoopCase, site: Site) -> str | None:
    if case.profile.datamodule == "video" and site.stage == "read":
        return "Copy the videos to a local disk, or raise `num_threads`, so that more are read at once."
    if case.profile.datamodule == "video":
        return (
            "Its threads decode each clip from the keyframe before it, and `num_workers` does not apply. Store the "
            "videos at the size that you train on, with more keyframes; or decode on a GPU."
        )
    if case.only_first_epoch_waits and case.profile.cached:
        return "Nothing: only the first epoch waits, as the cache fills. With `files` or `key`, later runs will not."
    if site.decoder and site.stage == "decode" and not case.profile.cached and case.report.decode_cache:
        return decoding.despite_the_cache(case.report.decode_cache)
    if case.tuned_to and case.late_fraction < HEALTHY_FRACTION:
        return (
            f"The tuner has since cut the wait to {case.late_fraction:.0%}. "
            f"Start with `num_workers={case.tuned_to}` to skip its search."
        )
    if case.only_first_epoch_waits and not case.profile.datamodule:
        return "Only the first epoch waits. `CachedDataset` with `files` keeps what it loads for later runs."
    if site.stage == "sampler":
        return "The sampler runs in the main process, so workers cannot help: work its indices out once, in `__init__`."
    return None


def for_computing(case: LoopCase, site: Site, lost_s: float) -> tuple[str, float]:
    """The advice, and the most time that it could save."""
    if advice := for_any_cause(case, site) or _for_known_work(case, site):
        return advice, lost_s
    if wanted := case.workers_for_computing:
        fastest_s = case.loop.steps * max(case.compute_s, case.load_s / wanted)
        return f"{case.more_workers(wanted)}. {_NO_HELP}", min(lost_s, max(case.loop.wall_s - fastest_s, 0.0))
    hook = "" if case.report.plain_loop else ", in `on_after_batch_transfer`"
    step = {
        "decode": "Decode once: store the samples at the size that you train on, or as raw arrays",
        "collate": f"Make {wording.name(site)} work on whole tensors, with no loop over samples",
        "read": "Read fewer, larger files",
        "start": "Run for longer, or keep the workers with `persistent_workers=True`: this is the cost of starting",
        "other": "Use larger batches, since the loader pays this once for each",
    }.get(site.stage, f"Precompute the result of {wording.name(site)}, or do that work on the device{hook}")
    if case.workers < case.report.cores:
        return f"{step}. {_NO_HELP}", lost_s
    full = f"{count(case.workers, 'worker')} on {wording.cores(case.report.cores)}"
    return f"{step}. With {full}, more workers will not help, nor will faster storage or `pin_memory`.", lost_s


def _for_known_work(case: LoopCase, site: Site) -> str | None:
    if case.profile.datamodule == "speech" and not case.workers_for_computing:
        return "Store the audio as WAV at the rate that you train on, or precompute features with lhotse."
    if site.stage == "decode" and not case.profile.datamodule and (site.decoder or not case.profile.iterable):
        return _for_decoding(case, site)
    if case.load_s < _TOO_QUICK_FOR_WORKERS_S:
        return "A batch loads too quickly for workers to help, and the step is quicker still. Use larger batches."
    if (site.where or "").startswith("datasets/formatting/"):
        return 'Call `with_format("torch")` on the dataset, so that it builds no Python objects.'
    if site.stage == "collate" and not site.where and not case.report.tuned:
        return f"Add {case.tuner}, which stacks batches straight into reused memory."
    return None


def _for_decoding(case: LoopCase, site: Site) -> str:
    profile, loop = case.profile, case.loop
    if profile.cached:
        return (
            "It is inside a `CachedDataset`, so later epochs skip it for the samples that fit. "
            "If the wait lasts, the cache is full: raise `max_bytes`, or resize before caching."
        )
    if site.decoder:  # The rest of the decoder's line goes too, such as the copy in Pillow's `convert`.
        lines = {each.where for each in profile.sites if each.decoder}
        saved = [each for each in profile.sites if each.where in lines and each.stage in ("decode", "transform")]
        left_s = max(case.batch_cost().own_s - hotspots.cost(saved).own_s / loop.steps, 0.0)
        step = decoding.for_a_loop(case.report, profile, site, _speed_up(case, left_s))
    else:
        if profile.decoded_bytes and profile.length:
            disk = f"about {size(profile.decoded_bytes * profile.length)} of disk for {count(profile.length, 'sample')}"
        else:
            disk = "as much disk as the decoded samples take"
        speed_up = _speed_up(case, case.batch_cost("read", "decode").own_s)
        step = (
            "Decode once: wrap the dataset in `CachedDataset(dataset, transform=..., files=...)`, with the random part "
            f"as `transform`. It needs {disk}, and should make later epochs about {speed_up:.1f}x faster. "
        )
    if wanted := case.workers_for_computing:
        return f"{step}{case.more_workers(wanted)}. {_NO_HELP}"
    more = "More workers, faster" if case.workers >= case.report.cores else "Faster"
    return f"{step}{more} storage and `pin_memory` will not help."


def _speed_up(case: LoopCase, load_s: float) -> float:
    """Of a step, if loading a batch took this long."""
    step_s = max(case.compute_s, load_s / case.workers) if case.workers else case.compute_s + load_s
    return max(case.loop.wall_s / case.loop.steps / max(step_s, 1e-4), 1.0)


def for_blocking(case: LoopCase, site: Site) -> str:
    if advice := for_any_cause(case, site):
        return advice
    if any(lock in (site.call or "") for lock in _LOCKS):
        return (
            f"It waits for a lock or another thread. Give each worker its own copy of what {wording.name(site)} uses."
        )
    if case.workers_needed > case.workers and not case.report.tuned:
        return f"{case.more_workers(case.workers_needed)}. A worker that waits needs no core."
    if case.workers and not case.report.tuned:
        return "There are enough workers on average, so raise `prefetch_factor` to 8 to absorb the slow reads."
    return "Copy the data to a local disk, or read fewer, larger files."


def for_transfer(case: LoopCase, site: Site) -> str:
    if site.stage == "transport":
        if case.report.tuned or case.profile.iterable:
            return "Send less: keep samples as `uint8` arrays rather than floats or Python objects until the device."
        return f"Add {case.tuner}, which carries batches in reused shared memory. More workers will not cut this part."
    if site.where:
        return (
            f"{wording.name(site)} runs in the main process, with nothing to overlap it. "
            "Move its work into the dataset or `collate_fn`, where workers do it ahead."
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
    if case.workers and not case.report.tuned and (site is None or site.stage in ("start", "workers")):
        return "Pass `persistent_workers=True`, so that workers start once."
    if site is not None and site.where and not case.workers:
        return f"Keep what {wording.name(site)} prepares from one epoch to the next."
    return (
        "Make epochs longer, by a sampler that goes over the data several times, so that the loader starts less often."
    )
