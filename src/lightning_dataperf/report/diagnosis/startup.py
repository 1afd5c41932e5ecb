"""Whether start-up was slow, and in which function."""

from dataclasses import replace

from lightning_dataperf.measure.records import PHASES, Phase, Profile, Site, Startup
from lightning_dataperf.report.diagnosis import advice, hotspots, statement, wording
from lightning_dataperf.report.diagnosis.case import HEALTHY_FRACTION
from lightning_dataperf.report.schema import Finding, Report
from lightning_dataperf.util.log import duration, size

_SLOW_S, _SLOW_IN_LIBRARIES_S, _SLOW_IN_ANY_RUN_S = 1.0, 20.0, 30.0
_SET_UP_CALLS = (".__init__", ".from_pretrained", ".train", ".from_cfg")


def with_workers(startup: Startup, profile: Profile) -> Startup:
    """Split the wait for the first batch into worker start and loading, using the workers' own samples."""
    if not startup.total_s:
        return startup
    phases = {"worker_start": 0.0, "first_batch": 0.0, **startup.phases}
    details = {"worker_start": Phase(), "first_batch": Phase(), **startup.details}
    sites = details["first_batch"].sites
    waits = [site for site in sites if site.stage == "workers"]
    if waits and profile.workers.count:
        waited_s = min(hotspots.total(waits), phases["first_batch"])
        starting_s = min(max(profile.workers.start_s - phases["worker_start"], 0.0), waited_s)
        phases["worker_start"] += starting_s
        phases["first_batch"] -= starting_s
        inside_s = hotspots.total(site for site in profile.sites if site.in_worker and site.stage == "start")
        inside_s = min(inside_s / max(profile.workers.started, 1), starting_s)
        starting = details["worker_start"].sites + hotspots.attribute_to_workers(waits, profile, inside_s, True)
        # The rest passed before the worker could be sampled: under `spawn`, its imports.
        starting.append(Site("import", call="a new Python process", cpu_s=starting_s - inside_s, in_worker=True))
        loading = [site for site in sites if site.stage != "workers"]
        loading += hotspots.attribute_to_workers(waits, profile, waited_s - starting_s)
        for name, kept in (("worker_start", starting), ("first_batch", loading)):
            kept = sorted((site for site in kept if site.wall_s), key=lambda site: -site.wall_s)
            in_workers_s = sum(site.cpu_s for site in kept if site.in_worker)
            details[name] = replace(details[name], cpu_s=details[name].cpu_s + in_workers_s, sites=kept)
    names = [name for name in PHASES if name in phases]
    return Startup(startup.total_s, {name: phases[name] for name in names}, {name: details[name] for name in names})


def slow_startup(report: Report) -> list[Finding]:
    startup, found, usual_s = report.startup, [], 0.0
    if first := next(iter(report.loops), None):
        usual_s = report.loops[first].later_wait_s * max(report.profiles.get(first, Profile()).workers.count, 1)
    for name, phase in startup.details.items():
        seconds = startup.phases[name]
        # Every job imports torch and waits for its other ranks. A few seconds of that are no finding.
        sites = [site for site in phase.sites if site.stage not in ("dataperf", "cache")]
        own = [site for site in sites if site.where and site.stage != "import" and not _sets_up_a_library(name, site)]
        sites = own if hotspots.total(sites) - hotspots.total(own) < _SLOW_IN_LIBRARIES_S else sites
        lost_s = min(hotspots.total(sites), seconds) - (2 * usual_s if name == "first_batch" else 0.0)
        threshold_s = min(HEALTHY_FRACTION * (startup.total_s + report.wall_s), _SLOW_IN_ANY_RUN_S)
        if lost_s >= max(_SLOW_S, threshold_s) and (top := hotspots.hotspot(sites)):
            found.append(_finding(report, name, top, lost_s))
    return found


def _sets_up_a_library(phase: str, site: Site) -> bool:
    """A library's own computing that is not about the data, such as building a model or a trainer."""
    return phase == "script" and site.stage == "transform" and (site.call or "").endswith(_SET_UP_CALLS)


def _finding(report: Report, name: str, top: hotspots.Hotspot, lost_s: float) -> Finding:
    startup = report.startup
    phase, seconds, site = startup.details[name], startup.phases[name], top.site
    share = min(top.seconds / seconds, 1.0)
    asleep = site.blocked_s > site.cpu_s + site.queued_s
    doing = "asleep" if asleep else "computing" if site.stage == "transform" else wording.doing(site)
    verdict = f"Start-up takes {duration(startup.total_s)}, and {duration(seconds)} of it is {PHASES[name]}: "
    verdict += f"{share:.0%} of that is {doing}"
    detail = f"The phase used {duration(phase.cpu_s)} of CPU and read {size(phase.read_bytes)}."
    evidence = {"phase": name, "wall_s": seconds, "cpu_s": phase.cpu_s, "read_bytes": phase.read_bytes}
    step = ""
    if site.stage == "decode" and site.decoder and report.decode_cache is None:
        step = f"{advice.turn_on(report, '--cache')} Later starts then skip this decoding."
    return statement.finding("slow_startup", verdict, site, detail, step, lost_s, share=share, evidence=evidence)
