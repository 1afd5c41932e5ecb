"""Attributing a loop's wait to the lines of code that it was waiting for."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from lightning_dataperf.measure.load_cost import LoadCost
from lightning_dataperf.measure.records import Profile, Site
from lightning_dataperf.measure.sampling.activity import DATASET_STAGES

_T = TypeVar("_T")
_ONE_OFF = ("start", "import")


class Hotspot(NamedTuple):
    """A function's slowest line, and the time in all of its lines."""

    site: Site
    seconds: float


def total(sites: Iterable[Site]) -> float:
    return sum(site.wall_s for site in sites)


def scaled(sites: Iterable[Site], seconds: float) -> list[Site]:
    """The sites in the same proportions, with times that add up to `seconds`."""
    sites = [site for site in sites if site.wall_s]
    factor = seconds / total(sites) if sites else 0.0
    return [
        replace(site, cpu_s=site.cpu_s * factor, blocked_s=site.blocked_s * factor, queued_s=site.queued_s * factor)
        for site in sites
    ]


def loading_sites(profile: Profile, without: tuple[str, ...] = ()) -> list[Site]:
    """The work that every batch takes, wherever it is done. `without` names more stages to leave out."""
    return [site for site in profile.sites if site.stage not in ("workers", "start", "import", "dataperf", *without)]


def cost(sites: Iterable[Site]) -> LoadCost:
    return LoadCost(*map(sum, zip(*((site.cpu_s, site.blocked_s, site.queued_s) for site in sites), strict=True)))


def attribute_to_workers(waits: list[Site], profile: Profile, seconds: float, starting: bool = False) -> list[Site]:
    """`waits` from the main process, scaled to `seconds`. Time spent waiting for workers goes to the workers' lines."""
    waits = scaled(waits, seconds)
    in_workers = [site for site in profile.sites if site.in_worker and (site.stage in _ONE_OFF) == starting]
    waited_s = total(site for site in waits if site.stage == "workers")
    if not total(in_workers):
        return waits
    return [site for site in waits if site.stage != "workers"] + scaled(in_workers, waited_s if waits else seconds)


def steady_state_sites(profile: Profile, seconds: float, workers_busy: bool) -> list[Site]:
    """The wait outside each epoch's first step. If too few stacks show that, first steps are used too."""
    main = [site for site in profile.sites if not site.in_worker]
    if workers_busy:  # Then a quicker transport would only mean a longer wait for the next batch.
        main = [replace(site, stage="workers") if site.stage == "transport" else site for site in main]
    later = [site for site in main if not site.starts_epoch]
    if total(later) < seconds / 4:
        later += [site for site in main if site.starts_epoch and site.stage not in (*_ONE_OFF, "sampler", "dataperf")]
    return attribute_to_workers(later, profile, seconds)


def asleep_and_computing(sites: list[Site]) -> tuple[list[Site], list[Site]]:
    """Split each site's time into blocked and CPU-bound. Time queued for a core joins the larger."""
    asleep_s: dict[object, float] = defaultdict(float)
    for site in sites:
        asleep_s[site.where, site.call] += site.blocked_s - site.cpu_s
    asleep, computing = [], []
    for site in sites:
        if sleeps(site):  # Its CPU time is carried over from the lines before it, which are unknown.
            asleep.append(replace(site, stage="read" if site.stage in DATASET_STAGES else site.stage, cpu_s=0.0))
            computing.append(Site(site.stage, in_worker=site.in_worker, cpu_s=site.cpu_s))
            continue
        waking_s = site.queued_s if asleep_s[site.where, site.call] > 0 else 0.0
        stage = "read" if waking_s and site.stage in DATASET_STAGES else site.stage
        asleep.append(replace(site, stage=stage, cpu_s=0.0, queued_s=waking_s))
        computing.append(replace(site, blocked_s=0.0, queued_s=site.queued_s - waking_s))
    return asleep, computing


def sleeps(site: Site) -> bool:
    return site.call == "time.sleep"


def stays_in_main(site: Site) -> bool:
    """Whether no worker could take this work over."""
    return site.stage in ("sampler", "transfer") or (site.stage == "transport" and not site.in_worker)


def hotspot(sites: list[Site]) -> Hotspot | None:
    """The costliest line or transform. Time at a known line counts double against time with no location."""
    if not (functions := grouped(sites, _culprit).values()):
        return None

    def weight(lines: list[Site]) -> float:
        parts = grouped(lines, lambda site: site.transform or site.where).values()
        return max(map(total, parts)) * (1 + bool(lines[0].where))

    heaviest = max(functions, key=weight)
    line = max(grouped(heaviest, lambda site: (site.where, site.call, site.stage)).values(), key=total)
    line = max(grouped(line, lambda site: site.inside).values(), key=total)
    return Hotspot(max(line, key=lambda site: site.wall_s), total(heaviest))


def grouped(sites: Iterable[Site], key: Callable[[Site], _T]) -> dict[_T, list[Site]]:
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return groups


def _culprit(site: Site) -> object:
    """A script's imports are all in one function, and one library function can run all the steps of a pipeline."""
    if site.stage == "import":
        return site.stage, site.call
    if site.transform and site.stage == "transform":
        return site.transform
    return _function(site.where) if site.where else site.stage


def _function(where: str) -> tuple[str, str]:
    position, _, function = where.rpartition(" ")
    return position.rpartition(":")[0], function
