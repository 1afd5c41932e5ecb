"""A run's report as a page."""

from collections.abc import Sequence

from lightning_dataperf.measure.records import Profile
from lightning_dataperf.report.render import charts, layout, tables
from lightning_dataperf.report.render.charts import text
from lightning_dataperf.report.render.tables import Section
from lightning_dataperf.report.schema import Finding, Report

_TITLES = {
    "compute_bound": "Data is not the bottleneck",
    "cpu_bound": "The loader is short of CPU",
    "io_bound": "The loader waits for storage",
    "transfer_bound": "Moving batches is the wait",
    "epoch_start": "Each epoch starts with a stall",
    "slow_samples": "A few samples are slow",
    "slow_rank": "One rank holds the others up",
    "slow_startup": "Start-up is slow",
    "slowing_down": "Loading slows down as the run goes on",
    "one_core": "The workers share one core",
    "thread_oversubscription": "The workers run too many threads",
    "worker_memory": "The workers' memory grows",
}


def page(report: Report, source: str, notes: Sequence[str] = ()) -> str:
    parts = [_verdict(report, source, notes), _timelines(report), _startup(report), _ranks(report)]
    parts += [_loader(name, profile) for name, profile in report.profiles.items()]
    parts.append(layout.section("decisions", tables.decisions(report)))
    return layout.document(source, parts)


def _verdict(report: Report, source: str, notes: Sequence[str]) -> str:
    headline = tables.headline(report)
    title = _TITLES.get(report.findings[0].code, "The run waits for data") if report.findings else "No verdict"
    return (
        f'<section id="verdict"><h1>{text(title)}</h1><p>{text(headline[0].upper() + headline[1:])}</p>'
        + "".join(_finding(report, finding) for finding in report.findings)
        + "".join(f'<p class="faint">{layout.prose(note)}</p>' for note in (f"Report: {source}", *notes))
        + "</section>"
    )


def _finding(report: Report, finding: Finding) -> str:
    if finding.code == "compute_bound":
        return f'<div class="finding fine"><p>{layout.prose(finding.message)} {layout.prose(finding.advice)}</p></div>'
    return (
        f'<div class="finding"><h3>{text(" · ".join(filter(None, (finding.code, finding.where))))}</h3>'
        f"<p>{layout.prose(finding.message)}</p>"
        f"<p><b>Next:</b> {layout.prose(finding.advice)} {text(tables.gain(report, finding))}</p></div>"
    )


def _timelines(report: Report) -> str:
    if not report.loops:
        return ""
    parts = []
    for name, loop in report.loops.items():
        if loop.timeline.step_s:
            # In `fit`, every loader's decisions are counted in training steps.
            decisions = [each for each in report.decisions if each.loader.partition("[")[0] == name]
            marked = decisions if name == "train" or "train" not in report.loops else []
            keys = [("wait", "waiting for data"), ("compute", "compute")]
            keys += [("decision", "the tuner sets this many workers")] * bool(marked)
            chart = charts.timeline(name, loop, marked, report.first_step if name == "train" else 0)
            parts.append(f'<h2>Each {text(name)} step</h2>{charts.legend(*keys)}<div class="wide">{chart}</div>')
    return f'<section id="timeline">{"".join(parts)}{layout.table(Section("", tables.loops(report)))}</section>'


def _startup(report: Report) -> str:
    startup, bars = report.startup, []
    longest_s = max(startup.phases.values(), default=0.0) or 1.0
    for name, seconds in startup.phases.items():
        cpu_s = min(startup.details[name].cpu_s, seconds) if name in startup.details else 0.0
        bars.append(charts.bar(("compute", cpu_s / longest_s), ("wait", (seconds - cpu_s) / longest_s)))
    hint = tables.unwatched_startup(report)
    above = charts.legend(("compute", "on the CPU"), ("wait", "waiting")) + (
        f"<p>{layout.prose(hint)}</p>" if hint else ""
    )
    return layout.section("startup", tables.startup(report), above, bars)


def _ranks(report: Report) -> str:
    shown = [report.ranks[number] for number in tables.shown_ranks(report)]
    longest_s = max((rank.wall_s for rank in shown), default=0.0) or 1.0
    bars = [
        charts.bar(("wait", rank.data_s / longest_s), ("compute", (rank.wall_s - rank.data_s) / longest_s))
        for rank in shown
    ]
    keys = charts.legend(("wait", "waiting for data"), ("compute", "compute, and waiting for other ranks"))
    return layout.section("ranks", tables.ranks(report), keys, bars)


def _loader(name: str, profile: Profile) -> str:
    lines = [site for site, _ in tables.loader_lines(profile)]
    longest_s = max((site.wall_s for site in lines), default=0.0) or 1.0
    bars = [
        charts.bar(
            ("compute", site.cpu_s / longest_s),
            ("wait", site.blocked_s / longest_s),
            ("queued", site.queued_s / longest_s),
        )
        for site in lines
    ]
    keys = charts.legend(
        ("compute", "on the CPU"), ("wait", "asleep on storage or a lock"), ("queued", "queued for a core")
    )
    slow = layout.section(f"slow-{name}", tables.slow_samples(name, profile))
    return layout.section(f"loader-{name}", tables.loader(name, profile), keys, bars) + slow
