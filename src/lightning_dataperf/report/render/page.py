"""A run's report as a page."""

from collections.abc import Sequence

from lightning_dataperf.report.render import layout, tables, timeline
from lightning_dataperf.report.render.layout import text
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
    headline = tables.headline(report)
    title = _TITLES.get(report.findings[0].code, "The run waits for data") if report.findings else "No verdict"
    body = [f"<p>{text(headline[0].upper() + headline[1:])}</p>", *(_finding(report, each) for each in report.findings)]
    verdict = layout.verdict(title, body, [f"Report: {source}", *notes])
    return layout.document(source, [verdict, _timelines(report), *map(layout.section, tables.details(report))])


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
            keys = {"wait": "waiting for data", "compute": "compute"}
            keys |= {"decision": "the tuner sets this many workers"} if marked else {}
            chart = timeline.chart(name, loop, marked, report.first_step if name == "train" else 0)
            parts.append(f'<h2>Each {text(name)} step</h2>{layout.legend(keys)}<div class="wide">{chart}</div>')
    return f'<section id="timeline">{"".join(parts)}{layout.table(tables.loops(report))}</section>'
