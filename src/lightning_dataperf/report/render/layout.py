"""The building blocks of the HTML pages. A page needs no other file, no network and no script."""

import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from lightning_dataperf.report.render.tables import Section
from lightning_dataperf.util.log import printable

_ALARMS = ("WORSE", "DRIFTS", "better, DRIFTS")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def document(title: str, parts: Sequence[str]) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>dataperf: {text(title)}</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(filter(None, parts))
        + "\n</body></html>\n"
    )


def verdict(title: str, body: Sequence[str], notes: Sequence[str]) -> str:
    """The top of a page. `body` is HTML already."""
    faint = (f'<p class="faint">{prose(note)}</p>' for note in notes)
    return f'<section id="verdict"><h1>{text(title)}</h1>{"".join([*body, *faint])}</section>'


def section(content: Section) -> str:
    if len(content.rows) < 2:
        return ""
    above = legend(content.legend) + (f"<p>{prose(content.note)}</p>" if content.note else "")
    return f'<section id="{text(content.key)}"><h2>{text(content.title)}</h2>{above}{table(content)}</section>'


def legend(colours: Mapping[str, str]) -> str:
    keys = "".join(f'<span><i class="{colour}"></i>{text(label)}</span>' for colour, label in colours.items())
    return f'<p class="legend">{keys}</p>' if keys else ""


def table(content: Section) -> str:
    bars = _bars(content)
    lines, last = [], len(content.rows[0]) - 1
    for number, row in enumerate(content.rows):
        tag = "td" if number else "th"
        kinds = [
            ("words last" if column == last else "words") if column in content.left else ""
            for column in range(len(row))
        ]
        if last in content.left and row[last].startswith(_ALARMS):
            kinds[last] += " alarm"
        cells = [f'<{tag} class="{kind}">{text(cell)}</{tag}>' for kind, cell in zip(kinds, row, strict=True)]
        if bars:
            cells.insert(1, f"<{tag}>{bars[number - 1] if number else ''}</{tag}>")
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return f'<div class="wide"><table>{"".join(lines)}</table></div>'


def _bars(content: Section) -> list[str]:
    """One for each row, scaled so that the longest fills its cell."""
    longest, bars = max(map(sum, content.bars), default=0.0) or 1.0, []
    for parts in content.bars:
        shares = zip(content.legend, (min(max(part / longest, 0), 1) for part in parts), strict=False)
        pieces = "".join(f'<i class="{colour}" style="width:{share:.2%}"></i>' for colour, share in shares)
        bars.append(f'<span class="bar">{pieces}</span>' if pieces else "")
    return bars


def text(value: object) -> str:
    return escape(printable(str(value)))


def prose(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", text(words))
