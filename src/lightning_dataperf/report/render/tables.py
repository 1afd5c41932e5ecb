"""The tables that the terminal and the HTML page both show, as plain strings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_dataperf.measure.records import PHASES, Profile, Site
from lightning_dataperf.report.diagnosis import hotspots
from lightning_dataperf.report.render import sentences
from lightning_dataperf.report.schema import Report
from lightning_dataperf.util.log import duration, size

_MAX_LINES, _MIN_SHARE = 12, 0.005
_MAX_RANKS, _MAX_TRANSFORMS, _MAX_IN_SUMMARY = 64, 24, 5


class Section(NamedTuple):
    """A table under a title. The first row is the header, and `left` are the columns of words rather than figures."""

    key: str
    title: str
    rows: list[list[str]]
    left: tuple[int, ...] = (0,)
    legend: Mapping[str, str] = {}
    """For the page: the CSS class and the label of each part of a bar."""
    bars: Sequence[tuple[float, ...]] = ()
    """For the page: the lengths of those parts, in each row."""
    note: str | None = None


def loops(report: Report) -> Section:
    rows = [["", "steps", "step time", "data time", "p95", "max", "waiting", "samples/s"]]
    for name, loop in report.loops.items():
        data = loop.data_time
        times = map(duration, (loop.step_time.mean_s, data.mean_s, data.p95_s, data.max_s))
        rows.append([name, str(loop.steps), *times, f"{loop.data_fraction:.0%}", f"{loop.samples_per_sec:.1f}"])
        if name == "train" and report.has_no_loader:
            rows[-1][3:] = ["-"] * 5
    return Section("steps", "Steps", rows)


def details(report: Report) -> list[Section]:
    """The sections that follow the steps. Some may have only a header."""
    found = [_startup(report), _ranks(report)]
    for name, profile in report.profiles.items():
        found += [_loader(name, profile), _transforms(name, profile, report), _slow_samples(name, profile)]
    return [
        *found,
        _placements(report),
        _decisions(report),
        _kernels(report),
        _decode_cache(report),
        _sample_caches(report),
    ]


def costs(report: Report) -> Section | None:
    """For a run's last lines, if it waits: what each transform costs, or else each line when we have no advice."""
    first = next((each for each in report.findings if each.loop and each.lost_s and each.code != "data_bound"), None)
    if first is None or first.loop not in report.profiles:
        return None
    profile = report.profiles[first.loop]
    section = _transforms(first.loop, profile, report)
    if len(section.rows) == 1 and not first.advice:
        section = _loader(first.loop, profile)
    title = section.title + f" on rank {report.rank}" * (report.world_size > 1)
    return section._replace(title=title, rows=section.rows[: 1 + _MAX_IN_SUMMARY]) if len(section.rows) > 1 else None


def _startup(report: Report) -> Section:
    rows, bars = [["phase", "wall time", "CPU time", "read", "mostly in"]], []
    for name, seconds in report.startup.phases.items():
        phase = report.startup.details.get(name)
        top = hotspots.hotspot(phase.sites if phase else [])
        if not seconds and top is None:
            continue
        used = [duration(phase.cpu_s), size(phase.read_bytes)] if phase else ["-", "-"]
        rows.append([PHASES.get(name, name), duration(seconds), *used, _line(top.site) if top else ""])
        cpu_s = min(phase.cpu_s, seconds) if phase else 0.0
        bars.append((cpu_s, seconds - cpu_s))
    title = f"Start-up: {duration(report.startup.total_s)} to the first step"
    legend = {"compute": "on the CPU", "wait": "waiting"}
    return Section("startup", title, rows, (0, 4), legend, bars, sentences.unsampled_startup(report))


def _ranks(report: Report) -> Section:
    rows, bars = [["rank", "host", "steps", "data time", "waiting", "start-up", "cause"]], []
    longest = sorted(report.ranks, key=lambda rank: -rank.data_s)[:_MAX_RANKS]
    for rank in sorted(longest, key=lambda rank: rank.rank):
        waits = [duration(rank.data_s / max(rank.steps, 1)), f"{rank.data_s / (rank.wall_s or 1):.0%}"]
        cause = f"{rank.cause.code} {rank.cause.where or ''}" if rank.cause else ""
        rows.append([str(rank.rank), rank.host, str(rank.steps), *waits, duration(rank.startup_s), cause])
        bars.append((rank.data_s, rank.wall_s - rank.data_s))
    reported = len(report.ranks)
    title = "Ranks" if reported >= report.world_size else f"Ranks: {reported} of {report.world_size} reported"
    if reported > _MAX_RANKS:
        title += f" (the {_MAX_RANKS} that waited longest)"
    legend = {"wait": "waiting for data", "compute": "compute, and waiting for other ranks"}
    return Section("ranks", title, rows, (0, 1, 6), legend, bars)


def _loader(name: str, profile: Profile) -> Section:
    """Each line of code with its share of the loader's time. The small ones are added up in a last row."""
    working = (site for site in profile.sites if site.stage != "workers")
    lines = hotspots.grouped(working, lambda site: (site.stage, "worker" if site.in_worker else "main", _line(site)))
    all_s = sum(map(hotspots.total, lines.values()))
    ranked = sorted(lines.items(), key=lambda line: hotspots.total(line[1]), reverse=True)
    kept = [line for line in ranked[:_MAX_LINES] if hotspots.total(line[1]) > _MIN_SHARE * all_s]
    if all_s and (rest := [site for _, sites in ranked[len(kept) :] for site in sites]):
        kept.append((("the rest", "", ""), rest))
    rows, bars = [["stage", "share", "CPU", "asleep", "queued", "process", "line"]], []
    for (stage, process, line), sites in kept:
        times = hotspots.cost(sites)
        rows.append([stage, f"{times.wall_s / all_s:.0%}", *map(duration, times), process, line])
        bars.append(times)
    title = f"Where the {name} loader's time goes ({profile.stacks} stacks)"
    legend = {"compute": "on the CPU", "wait": "asleep on storage or a lock", "queued": "queued for a core"}
    return Section(f"loader-{name}", title, rows, (0, 5, 6), legend, bars)


def _transforms(name: str, profile: Profile, report: Report) -> Section:
    rows, bars = [["transform", "a sample", "share", "random"]], []
    samples = profile.samples_in(report.loops[name]) if name in report.loops else 1
    all_s = hotspots.cost(hotspots.loading_sites(profile)).own_s or 1.0
    for each in profile.transforms[:_MAX_TRANSFORMS]:
        kind = "yes" if each.random else "no" if each.cacheable else "no, but it follows a random one"
        rows.append([each.name, duration(each.total_s / samples), f"{each.total_s / all_s:.0%}", kind])
        bars.append((0.0, each.total_s) if each.random else (each.total_s, 0.0))
    legend = {"compute": "the same every time", "wait": "random"}
    return Section(f"transforms-{name}", f"What each {name} transform costs", rows, (0, 3), legend, bars)


def _slow_samples(name: str, profile: Profile) -> Section:
    rows = [[str(sample.index), duration(sample.load_s), _line(sample.site)] for sample in profile.slow_samples]
    title = f"Slow {name} samples (the others take {duration(profile.sample_s)})"
    return Section(f"slow-{name}", title, [["index", "took", "line"], *rows], (0, 2))


def _placements(report: Report) -> Section:
    rows = [[each.loader, each.placement, each.reason] for each in report.placements]
    return Section("placements", "Where each loader loads", [["loader", "placement", "because"], *rows], (0, 1, 2))


def _decisions(report: Report) -> Section:
    rows = [["step", "loader", "workers", "prefetch", "reason"]]
    for each in report.decisions:
        workers = f"{each.workers} + {each.remote_workers} remote" if each.remote_workers else str(each.workers)
        rows.append([str(each.step), each.loader, workers, str(each.prefetch_factor), each.reason])
    return Section("decisions", "The tuner's decisions", rows, (1, 4))


def _kernels(report: Report) -> Section:
    rows = [["kernel", "state"]]
    if (kernels := report.kernels) is not None:
        states = dict.fromkeys(kernels.ran, "ran") | dict.fromkeys(kernels.turned_off, "turned off")
        rows += map(list, states.items())
    return Section("kernels", "The fast kernels", rows, (0, 1))


def _decode_cache(report: Report) -> Section:
    rows = [["hits", "misses", "size", "CPU time saved"]]
    if (cache := report.decode_cache) is not None:
        held = size(cache.bytes) + " (full)" * cache.full
        rows.append([str(cache.hits), str(cache.misses), held, duration(max(cache.saved_s, 0.0))])
    return Section("decode-cache", "The decode cache", rows, ())


def _sample_caches(report: Report) -> Section:
    rows = [["dataset", "hits", "misses", "loading time saved"]]
    for each in report.sample_caches:
        saved = duration(each.saved_s) if each.saved_s or not each.hits else "no load was timed"
        rows.append([each.dataset, str(each.hits), str(each.misses), saved])
    return Section("sample-caches", "Each CachedDataset", rows)


def _line(site: Site) -> str:
    return " > ".join(filter(None, (site.where, site.call, site.inside)))
