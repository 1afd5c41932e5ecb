"""The sentences and tables that the terminal and the HTML page both show, as plain strings."""

from collections import defaultdict
from typing import NamedTuple

from lightning_dataperf.measure.records import Phase, Profile, Site
from lightning_dataperf.report.diagnosis import blame
from lightning_dataperf.report.diagnosis.findings import main_loop
from lightning_dataperf.report.diagnosis.startup import PHASE_NAMES
from lightning_dataperf.report.schema import Finding, Report
from lightning_dataperf.util.log import duration, size

_MOST_LINES, _LEAST_SHARE = 12, 0.005
_MOST_RANKS = 64
_LONG_UNWATCHED_S = 15.0

Rows = list[list[str]]


class Section(NamedTuple):
    title: str
    rows: Rows
    """The first is the header."""
    left: tuple[int, ...] = (0,)
    """The columns that hold words rather than figures."""


def headline(report: Report) -> str:
    ending = "" if report.status == "finished" else f" ({report.status})"
    worst = main_loop(report.loops)
    if worst is None:
        return f"no step was completed{ending}."
    loop, whose = report.loops[worst], f" on rank {report.rank}" if report.world_size > 1 else ""
    return (
        f"{worst} waited for data {loop.data_fraction:.0%} of the time{whose}, "
        f"{duration(loop.data_s)} of {duration(loop.wall_s)}{ending}."
    )


def gain(report: Report, finding: Finding) -> str:
    """The most that a finding's next step could gain."""
    if finding.code == "worker_memory":
        return "That frees memory, not time."
    if not finding.max_gain_s:
        return ""
    if finding.code == "slow_startup":
        return f"That saves at most {duration(finding.max_gain_s)} of each start."
    saves = f"That saves at most {duration(finding.max_gain_s)} of this run"
    left_s = report.wall_s - finding.max_gain_s
    return f"{saves} ({report.wall_s / left_s:.1f}x)." if left_s > report.wall_s / 1000 else f"{saves}."


def unwatched_startup(report: Report) -> str | None:
    startup = report.startup
    early = [name for name in ("imports", "script") if name in startup.details and not startup.details[name].sites]
    if (seconds := sum(startup.phases.get(name, 0.0) for name in early)) < _LONG_UNWATCHED_S:
        return None
    return f"{duration(seconds)} passed before the Trainer began. `dataperf run SCRIPT` shows in which functions."


def sections(report: Report) -> list[Section]:
    found = [Section("Steps", loops(report)), startup(report), ranks(report)]
    for name, profile in report.profiles.items():
        found += [loader(name, profile), slow_samples(name, profile)]
    return [section for section in [*found, decisions(report)] if len(section.rows) > 1]


def loops(report: Report) -> Rows:
    rows = [["", "steps", "step time", "data time", "p95", "max", "waiting", "samples/s"]]
    for name, loop in report.loops.items():
        times = map(
            duration, (loop.step_time.mean_s, loop.data_time.mean_s, loop.data_time.p95_s, loop.data_time.max_s)
        )
        rows.append([name, str(loop.steps), *times, f"{loop.data_fraction:.0%}", f"{loop.samples_per_sec:.1f}"])
    return rows


def startup(report: Report) -> Section:
    rows = [["phase", "wall time", "CPU time", "read", "mostly in"]]
    for name, seconds in report.startup.phases.items():
        phase = report.startup.details.get(name)
        top = blame.culprit((phase or Phase()).sites)
        used = [duration(phase.cpu_s), size(phase.read_bytes)] if phase else ["-", "-"]
        rows.append([PHASE_NAMES.get(name, name), duration(seconds), *used, _line(top.site) if top else ""])
    return Section(f"Start-up: {duration(report.startup.total_s)} to the first step", rows, (0, 4))


def shown_ranks(report: Report) -> list[int]:
    """Positions in `report.ranks`: all, or the ones that waited longest."""
    longest = sorted(range(len(report.ranks)), key=lambda number: -report.ranks[number].data_s)
    return sorted(longest[:_MOST_RANKS])


def ranks(report: Report) -> Section:
    rows = [["rank", "host", "steps", "data time", "waiting", "start-up", "cause"]]
    for rank in (report.ranks[number] for number in shown_ranks(report)):
        waits = [duration(rank.data_s / max(rank.steps, 1)), f"{rank.data_s / (rank.wall_s or 1):.0%}"]
        cause = f"{rank.cause.code} {rank.cause.where or ''}" if rank.cause else ""
        rows.append([str(rank.rank), rank.host, str(rank.steps), *waits, duration(rank.startup_s), cause])
    title = (
        "Ranks"
        if len(report.ranks) >= report.world_size
        else f"Ranks: {len(report.ranks)} of {report.world_size} reported"
    )
    if len(report.ranks) > _MOST_RANKS:
        title += f" (the {_MOST_RANKS} that waited longest)"
    return Section(title, rows, (0, 1, 6))


def loader_lines(profile: Profile) -> list[tuple[Site, float]]:
    """Each line with its share of the loader's time. The small ones are added up in a last row."""
    lines: dict[tuple[object, ...], list[Site]] = defaultdict(list)
    for site in profile.sites:
        if site.stage != "workers":
            lines[site.stage, site.where, site.call, site.in_worker].append(site)
    all_s = sum(map(blame.total, lines.values()))
    ranked = sorted(lines.values(), key=blame.total, reverse=True)
    kept = [same for same in ranked[:_MOST_LINES] if blame.total(same) > _LEAST_SHARE * all_s]
    rows = [_added_up(same[0], same) for same in kept]
    if rest := [site for same in ranked[len(kept) :] for site in same]:
        rows.append(_added_up(Site("the rest"), rest))
    return [(site, site.wall_s / all_s) for site in rows if all_s]


def loader(name: str, profile: Profile) -> Section:
    rows = [["stage", "share", "CPU", "asleep", "queued", "process", "line"]]
    for site, share in loader_lines(profile):
        times = map(duration, (site.cpu_s, site.blocked_s, site.queued_s))
        process = "" if site.stage == "the rest" else "worker" if site.in_worker else "main"
        rows.append([site.stage, f"{share:.0%}", *times, process, _line(site)])
    return Section(f"Where the {name} loader's time goes ({profile.stacks} stacks)", rows, (0, 5, 6))


def slow_samples(name: str, profile: Profile) -> Section:
    rows = [[str(sample.index), duration(sample.load_s), _line(sample.site)] for sample in profile.slow_samples]
    title = f"Slow {name} samples (the others take {duration(profile.sample_s)})"
    return Section(title, [["index", "took", "line"], *rows], (0, 2))


def decisions(report: Report) -> Section:
    rows = [
        [str(each.step), each.loader, str(each.workers), str(each.prefetch_factor), each.reason]
        for each in report.decisions
    ]
    return Section("The tuner's decisions", [["step", "loader", "workers", "prefetch", "reason"], *rows], (1, 4))


def _added_up(like: Site, sites: list[Site]) -> Site:
    times = (
        sum(site.cpu_s for site in sites),
        sum(site.blocked_s for site in sites),
        sum(site.queued_s for site in sites),
    )
    return Site(like.stage, like.where, like.call, like.caller, like.in_worker, False, *times)


def _line(site: Site) -> str:
    return " > ".join(filter(None, (site.where, site.call)))
