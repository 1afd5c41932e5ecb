"""The chart of wait and compute in each step, as inline SVG."""

import math
from collections import defaultdict
from collections.abc import Sequence

from lightning_dataperf.measure.records import LoopReport
from lightning_dataperf.report.render.layout import text
from lightning_dataperf.report.schema import Decision
from lightning_dataperf.util.log import count, duration

_WIDTH, _HEIGHT = 900, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 14, 30, 38
_LABEL_GAP = 24


def chart(name: str, loop: LoopReport, decisions: Sequence[Decision], first_step: int) -> str:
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


def _marks(places: dict[int, list[Decision]], bottom: float) -> list[str]:
    marks, labelled = [], math.inf
    for left in sorted(places, reverse=True):  # Where labels would collide, the later decision keeps its own.
        tooltip = "&#10;".join(
            text(f"step {each.step}: {count(each.workers, 'worker')}; {each.reason}") for each in places[left]
        )
        label = ""
        if labelled - left >= _LABEL_GAP:
            labelled = left
            label = f'<circle cx="{left}" cy="14" r="11"/>{_label(left, 18, str(places[left][-1].workers), "middle")}'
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
