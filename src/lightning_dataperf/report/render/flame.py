"""A loader's time as a flame graph: callers above, and what they call beneath, as wide as the time that it took."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from lightning_dataperf.report.render.layout import text
from lightning_dataperf.util.log import duration

_WIDTH, _ROW, _CHARACTER = 900, 20, 6.7
_MIN_SHARE, _MAX_DEPTH = 0.003, 26
_COLOURS = 6

_Path = tuple[list[str], float]


def graph(flame: Mapping[str, float], about: str) -> str:
    """Empty if nothing was sampled."""
    all_s = sum(flame.values())
    if not all_s:
        return ""
    boxes = list(_boxes([(path.split(";"), seconds) for path, seconds in flame.items()], 0.0, 0, all_s))
    packages = list(dict.fromkeys(name.partition(".")[0] for name, _, depth, _ in boxes if depth))
    shapes = []
    for name, left_s, depth, seconds in boxes:
        left, width, top = _WIDTH * left_s / all_s, _WIDTH * seconds / all_s, depth * _ROW
        colour = f"c{packages.index(name.partition('.')[0]) % _COLOURS}" if depth else "root"
        shapes.append(
            f"<g><title>{text(name)}: {seconds / all_s:.1%}, {duration(seconds)}</title>"
            f'<rect class="{colour}" x="{left:.1f}" y="{top}" width="{max(width - 1, 0.5):.1f}" height="{_ROW - 1}"/>'
            f'<text x="{left + 4:.1f}" y="{top + 14}">{text(_label(name, seconds / all_s, width))}</text></g>'
        )
    height = _ROW * (1 + max((depth for _, _, depth, _ in boxes), default=0))
    opening = f'<svg class="flame" viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{text(about)}">'
    return f"{opening}{''.join(shapes)}</svg>"


def _boxes(paths: list[_Path], left_s: float, depth: int, all_s: float) -> Iterator[tuple[str, float, int, float]]:
    """Each function's name, left edge, depth and time. The heaviest goes first."""
    callees: dict[str, list[_Path]] = defaultdict(list)
    for names, seconds in paths:
        if depth < min(len(names), _MAX_DEPTH):
            callees[names[depth]].append((names, seconds))
    totals = {name: sum(seconds for _, seconds in below) for name, below in callees.items()}
    for name, seconds in sorted(totals.items(), key=lambda item: -item[1]):
        if seconds >= _MIN_SHARE * all_s:
            yield name, left_s, depth, seconds
            yield from _boxes(callees[name], left_s, depth + 1, all_s)
        left_s += seconds


def _label(name: str, share: float, width: float) -> str:
    """As much of the name's end as fits."""
    room, parts = int((width - 8) / _CHARACTER), name.split(".")
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    choices = [f"{ending} {share:.0%}" for ending in endings[:-1] or endings] + endings[-2:]
    return next((choice for choice in choices if len(choice) <= room), f"{parts[-1][: room - 1]}…" if room > 3 else "")
