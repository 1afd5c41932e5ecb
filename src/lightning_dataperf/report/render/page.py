"""A run's report as a page, with an inline SVG chart of the wait and compute in each step."""

import math
from collections import defaultdict
from collections.abc import Sequence

from lightning_dataperf.measure.records import LoopReport, Profile
from lightning_dataperf.report.render import flame, layout, sentences, tables
from lightning_dataperf.report.render.layout import text
from lightning_dataperf.report.schema import Decision, Finding, Report
from lightning_dataperf.util.log import count, duration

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
    "gc_pauses": "The garbage collector stops the loader",
    "per_sample_overhead": "Tiny samples are loaded one at a time",
    "worker_memory": "The workers' memory grows",
}
_WIDTH, _HEIGHT = 900, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 14, 30, 38
_LABEL_GAP = 24


def page(report: Report, source: str, notes: Sequence[str] = ()) -> str:
    headline = sentences.headline(report)
    title = _TITLES.get(report.findings[0].code, "The run waits for data") if report.findings else "No verdict"
    lead = f"<p>{text(headline[0].upper() + headline[1:])} {text(sentences.planned(report) or '')}</p>"
    origin = [(label, [value]) for label, value in [*sentences.origin(report), ("Report", source)]]
    body = [lead, *(_finding(report, each) for each in report.findings), _labelled(origin, "faint")]
    parts = [layout.verdict(title, body, notes), _timelines(report)]
    flames = {f"loader-{name}": _flame(name, profile) for name, profile in report.profiles.items()}
    for section in tables.details(report):
        parts += [layout.section(section), flames.get(section.key, "")]
    return layout.document(source, parts)


def _finding(report: Report, finding: Finding) -> str:
    kind = "finding fine" if finding.code == "compute_bound" else "finding"
    verdict = f"<h3><code>{text(finding.code)}</code> {layout.prose(finding.verdict or finding.message)}</h3>"
    return f'<div class="{kind}">{verdict}{_labelled(sentences.parts(report, finding))}</div>'


def _labelled(entries: Sequence[tuple[str, Sequence[str]]], kind: str = "") -> str:
    rows = (
        f'<dt>{label}</dt><dd class="{label.lower()}">{"<br>".join(map(layout.prose, lines))}</dd>'
        for label, lines in entries
    )
    return f'<dl class="{kind}">{"".join(rows)}</dl>'


def _flame(name: str, profile: Profile) -> str:
    title = f"The {name} loader's time, by call"
    if not (graph := flame.graph(profile.flame, title)):
        return ""
    note = '<p class="legend">Each function is above those that it calls. Point at one for its full name.</p>'
    return f'<section id="flame-{text(name)}"><h2>{text(title)}</h2>{note}<div class="wide">{graph}</div></section>'


def _timelines(report: Report) -> str:
    if not report.loops:
        return ""
    parts = []
    for name, loop in report.loops.items():
        if len(loop.timeline.step_s) > 1:
            # In `fit`, every loader's decisions are counted in training steps.
            decisions = [each for each in report.decisions if each.loader.partition("[")[0] == name]
            marked = decisions if name == "train" or "train" not in report.loops else []
            keys = {"wait": "waiting for data", "compute": "compute"}
            keys |= {"decision": "the tuner sets this many workers"} if marked else {}
            chart = _chart(name, loop, marked, report.first_step if name == "train" else 0)
            parts.append(f'<h2>Each {text(name)} step</h2>{layout.legend(keys)}<div class="wide">{chart}</div>')
    return f'<section id="timeline">{"".join(parts)}{layout.table(tables.loops(report))}</section>'


def _chart(name: str, loop: LoopReport, decisions: Sequence[Decision], first_step: int) -> str:
    """Each bin's mean step, with its wait drawn on top of its compute."""
    width, steps = loop.timeline.steps_per_bin, max(loop.steps, 1)
    bins = []
    for number, (data_s, step_s) in enumerate(zip(loop.timeline.data_s, loop.timeline.step_s, strict=True)):
        held = max(min(width, steps - number * width), 1)
        bins.append((number * width, held, min(data_s, step_s) / held, step_s / held))
    heights = sorted(step_s for *_, step_s in bins)
    # One slow first batch must not flatten the rest.
    ticks = _ticks(min(heights[-1], 2.5 * heights[-min(2, len(heights))]) or 1e-3)
    plot_width, plot_height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM

    def x(step: float) -> float:
        return _LEFT + plot_width * min(max(step / steps, 0), 1)

    def y(seconds: float) -> float:
        return _TOP + plot_height * (1 - min(seconds / ticks[-1], 1))

    shapes = []
    for tick in ticks:
        shapes.append(f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/>')
        shapes.append(_label(_LEFT - 8, y(tick) + 4, duration(tick) if tick else "0", "end"))
    for first, held, data_s, step_s in bins:
        left, across, top, edge = x(first), x(first + held) - x(first), y(step_s), y(step_s - data_s)
        number = first_step + first
        which = f"step {number}" if held == 1 else f"steps {number} to {number + held - 1}"
        shapes.append(
            f"<g><title>{which}: {duration(data_s)} waiting, {duration(step_s - data_s)} compute</title>"
            f'<rect class="compute" x="{left:.2f}" width="{across:.2f}" y="{edge:.2f}" height="{y(0) - edge:.2f}"/>'
            f'<rect class="wait" x="{left:.2f}" width="{across:.2f}" y="{top:.2f}" height="{edge - top:.2f}"/></g>'
        )
        if step_s > ticks[-1]:
            shapes.append(_label(left + across + 4, _TOP + 13, f"↑ {duration(step_s)}", "start"))
    for tick in _ticks(steps):
        if tick <= steps and tick == int(tick):
            shapes.append(_label(x(tick), y(0) + 16, f"{first_step + int(tick)}", "middle"))
    shapes.append(_label(_LEFT + plot_width / 2, _HEIGHT - 3, "step", "middle"))
    places: dict[int, list[Decision]] = defaultdict(list)
    for decision in decisions:
        places[round(x(decision.step - first_step))].append(decision)
    shapes += _marks(places, y(0))
    about = f"Wait and compute in each {text(name)} step"
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{about}">{"".join(shapes)}</svg>'


def _workers(decision: Decision) -> str:
    remote = f" and {decision.remote_workers} remote" if decision.remote_workers else ""
    return f"{count(decision.workers, 'worker')}{remote}"


def _marks(places: dict[int, list[Decision]], bottom: float) -> list[str]:
    marks, labelled = [], math.inf
    for left in sorted(places, reverse=True):  # Where labels would collide, the later decision keeps its own.
        tooltip = "&#10;".join(text(f"step {each.step}: {_workers(each)}; {each.reason}") for each in places[left])
        label = ""
        if labelled - left >= _LABEL_GAP:
            labelled, last = left, places[left][-1]
            number = _label(left, 18, str(last.workers + last.remote_workers), "middle")
            label = f'<circle cx="{left}" cy="14" r="11"/>{number}'
        line = f'<line x1="{left}" x2="{left}" y1="25" y2="{bottom:.1f}"/>'
        marks.append(f'<g class="decision"><title>{tooltip}</title>{line}{label}</g>')
    return marks


def _label(left: float, top: float, words: str, anchor: str) -> str:
    return f'<text x="{left:.1f}" y="{top:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _ticks(largest: float) -> list[float]:
    """Round values from 0 to `largest` or just past it."""
    largest = max(largest, 1e-6)
    power = 10.0 ** math.floor(math.log10(largest / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= largest)
    return [gap * number for number in range(math.ceil(largest / gap) + 1)]
